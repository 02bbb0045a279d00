"""Runs one random call and checks it.

The results must match the reference, and be bitwise equal to those of a single-threaded call on
the operands as drawn, without random layouts. No memory outside `out` may change.
"""

import inspect
import random
import warnings
from operator import attrgetter

import numpy as np
import pytest

import fastact
from tests.fuzz.calls import draw_call
from tests.fuzz.memory import Memory
from tests.support import FLOAT_DTYPES, ISAS, assert_bitwise_equal, cast
from tools.ulp import get_compute_dtype, use_backend


def format_argument(value):
    if isinstance(value, tuple) and any(isinstance(part, np.ndarray) for part in value):
        return f"({', '.join(map(format_argument, value))})"
    if not isinstance(value, np.ndarray):
        return f"{value!r:.200}"
    values = np.array2string(value.flat[:8], separator=", ", max_line_width=200)
    return (
        f"{value.dtype}{value.shape}, strides {value.strides}, at {value.ctypes.data:x}: {values}"
    )


def assert_within_tolerance(result, expected, dtype, write_mask):
    """Rounding is monotonic, so the interval's bounds can be rounded the same way as `result`."""

    def round_like_result(values):
        for target_dtype in (get_compute_dtype(dtype), dtype, result.dtype.type, np.float64):
            values = cast(values, target_dtype)
        return values

    actual = cast(result, np.float64)
    low = round_like_result(expected.value - expected.tolerance)
    high = round_like_result(expected.value + expected.tolerance)
    is_match = (low <= actual) & (actual <= high) | np.isnan(expected.value) & np.isnan(actual)
    is_mismatch = write_mask & ~is_match & (expected.tolerance != np.inf)
    if is_mismatch.any():
        index = tuple(np.argwhere(is_mismatch)[0].tolist())
        low, high = (np.broadcast_to(bound, actual.shape)[index] for bound in (low, high))
        raise AssertionError(
            f"{is_mismatch.sum()} mismatched elements; "
            f"{actual[index]} at index {index} is not in [{low}, {high}]"
        )


class Case:
    """One test case, determined by `seed` and `case_index`. Drawing it does not call fastact."""

    @np.errstate(all="ignore")
    def __init__(self, seed, case_index):
        self.rng = rng = random.Random(f"{seed} {case_index}")
        self.call = call = draw_call(rng)
        self.is_ufunc = call.qualified_name.startswith("ufuncs.")
        self.isa, self.thread_count = rng.choice(ISAS), rng.choice([1, 2, 2, 3, 8])
        self.memory = Memory(rng)
        self.arguments = {
            name: self.memory.draw_representation(v) for name, v in call.operands.items()
        }
        self.arguments |= call.options
        self.expected_results = [] if call.error_pattern else call.compute_expected()
        self.expected_exception = (ValueError, call.error_pattern) if call.error_pattern else None
        self.aliased_operands = set()  # operands that an `out` already overlaps
        self.draw_outs()

    def draw_outs(self):
        call, rng = self.call, self.rng
        if call.error_pattern and call.out_may_broadcast:  # the reference needs valid parameters
            shapes = [np.broadcast_shapes(*map(np.shape, call.operands.values()))]
            shapes *= 1 + ("up" in call.operands and "dy" in call.operands)
        else:
            shapes = [
                expected.value.shape
                for expected in self.expected_results or call.compute_expected()
            ]
        self.shape = shapes[0]
        if call.out_may_broadcast and np.prod(self.shape) < 1000 and rng.random() < 0.05:
            self.shape = (2, *self.shape)
            self.outs = [self.draw_out() for _ in shapes]
        else:
            self.outs = [self.draw_out() if rng.random() < 0.6 else None for _ in shapes]
        if call.has_sum_out:
            self.outs[1] = self.draw_out() if self.outs[1] is None else self.outs[1]
            self.arguments["out"], self.arguments["sum_out"] = self.outs
        elif len(shapes) > 1 or rng.random() < 0.1:
            self.arguments["out"] = tuple(self.outs)
        elif self.outs[0] is not None or self.is_ufunc:
            self.arguments["out"] = self.outs[0]

    def draw_out(self):
        rng, dtype = self.rng, self.call.dtype
        if rng.random() < 0.3:
            dtype = rng.choice(FLOAT_DTYPES * 5 + [np.dtype(np.int32)])
        name = rng.choice(list(self.call.operands))
        values = self.call.operands[name]
        # With `where` and a cast, NumPy clobbers the unselected elements of an overlapping `out`
        # before the ufunc's loop runs.
        is_clobbered_by_numpy = (
            self.is_ufunc and "where" in self.arguments and dtype != self.call.dtype
        )
        if (
            is_clobbered_by_numpy
            or name in self.aliased_operands
            or not isinstance(values, np.ndarray)
            or rng.random() < 0.4
        ):
            out = self.memory.allocate_array(self.shape, dtype)
        elif values.shape == self.shape and values.dtype in FLOAT_DTYPES and rng.random() < 0.6:
            out = self.arguments[name] = self.memory.copy_array(values)
        else:
            self.arguments[name], out = self.memory.allocate_overlapping(values, self.shape, dtype)
        self.aliased_operands.add(name)
        if not np.can_cast(self.call.dtype, out.dtype, "same_kind"):
            self.expected_exception = (
                ((TypeError, ValueError), None) if self.expected_exception else (TypeError, "cast")
            )
        return out

    def __str__(self):
        lines = [f"    {name} = {format_argument(value)}" for name, value in self.arguments.items()]
        return "\n".join(
            [f"{self.call.qualified_name} on {self.isa}, {self.thread_count} threads", *lines]
        )

    def call_function(self, arguments, thread_count):
        function, keyword_arguments = attrgetter(self.call.qualified_name)(fastact), dict(arguments)
        if self.is_ufunc:
            positional_names = list(keyword_arguments)[: function.nin]
        else:
            positional_names = list(inspect.signature(function).parameters)[: self.rng.randrange(3)]
            positional_names = (
                positional_names if set(positional_names) <= set(self.call.operands) else []
            )
        fastact.set_num_threads(thread_count)
        # NumPy's casts before and after a ufunc's loop may overflow.
        error_state = np.errstate(all="ignore" if self.is_ufunc else "raise")
        with use_backend(self.isa), warnings.catch_warnings(action="error"), error_state:
            results = function(
                *[keyword_arguments.pop(name) for name in positional_names], **keyword_arguments
            )
        return (results, keyword_arguments["sum_out"]) if self.call.has_sum_out else results

    def check(self):
        snapshots = [buffer.copy() for buffer in self.memory.buffers]
        if self.expected_exception:
            with pytest.raises(self.expected_exception[0], match=self.expected_exception[1]):
                self.call_function(self.arguments, self.thread_count)
        else:
            self.check_results()
        for buffer, original in zip(self.memory.buffers, snapshots, strict=True):
            assert np.array_equal(buffer, original), "memory outside `out` changed"

    @np.errstate(all="ignore")
    def check_results(self):
        """Also restores the written elements of `out`, so `check` can compare entire buffers."""
        original_outs = [None if out is None else out.copy() for out in self.outs]
        baseline_operands = {name: v for name, v in self.call.operands.items() if name != "where"}
        if self.call.has_sum_out:
            baseline_operands["sum_out"] = np.empty(self.shape, self.call.dtype)
        baselines = self.call_function(baseline_operands | self.call.options, 1)
        results = self.call_function(self.arguments, self.thread_count)
        baselines, results = (
            returned if len(self.outs) > 1 else [returned] for returned in (baselines, results)
        )
        write_mask = np.broadcast_to(self.call.operands.get("where", True), self.shape)
        for result, baseline, expected, out in zip(
            results, baselines, self.expected_results, self.outs, strict=True
        ):
            if out is None:
                assert type(result) is (np.ndarray if self.shape else self.call.dtype.type)
                assert (result.dtype, result.shape) == (self.call.dtype, self.shape)
                assert not any(np.may_share_memory(result, b) for b in self.memory.buffers)
            else:
                assert result is out
            assert_within_tolerance(np.asarray(result), expected, self.call.dtype, write_mask)
            if not self.call.sums_in_memory_order:
                baseline = np.broadcast_to(cast(baseline, result.dtype), self.shape)
                assert_bitwise_equal(np.asarray(result)[write_mask], baseline[write_mask])
        for out, original in zip(self.outs, original_outs, strict=True):
            if out is not None:
                raw_dtype = f"V{out.itemsize}"
                out.view(raw_dtype)[write_mask] = original.view(raw_dtype)[write_mask]
