"""Check every float32 input of each function and derivative, on each backend of this CPU.

python -m tools.sweep [NAME ...] [--restart]

The reference is the float64 kernel, which the tests check against mpmath. Progress is saved in
build/, so an interrupted run resumes; a kernel that has changed restarts. Final results go
to tests/worst_inputs.json, with each kernel's fingerprint. The tests and docs/accuracy.md read it.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fastact
from tools.ulp import (
    Array,
    compute_derivative_scale,
    compute_fingerprint,
    compute_ulp_error,
    compute_value_error,
    get_default_parameters,
    get_error_bound,
    get_float64_reference,
    use_backend,
)

ROOT = Path(__file__).parents[1]
RESULTS_PATH = ROOT / "tests" / "worst_inputs.json"
PROGRESS_PATH = ROOT / "build" / "sweep.jsonl"
SLICE_COUNT, CHUNK_SIZE = 16, 2**15
ISAS: list[str] = fastact.info()["available_isas"]
MaxErrors = dict[str, tuple[float, str]]  # backend -> (error in ULP, hexadecimal input)


def find_max_error(qualified_name: str, x: Array) -> MaxErrors:
    """Returns each backend's maximum error over `x`, and the input that produces it.

    A result equal to the rounded reference has an error of at most 0.5 ULP, and is skipped.
    """
    name, function = qualified_name.partition(".")[0], attrgetter(qualified_name)(fastact)
    parameters, reference = get_default_parameters(name, np.float32), get_float64_reference(name)
    max_errors = {}
    with np.errstate(all="ignore"):
        expected = (reference if qualified_name == name else reference.grad)(
            x.astype(np.float64), *parameters
        )
        rounded_expected = expected.astype(np.float32)
        for isa in ISAS:
            with use_backend(isa):
                actual = function(x, *parameters)
            mismatch_mask = (actual != rounded_expected) & ~(
                np.isnan(actual) & np.isnan(rounded_expected)
            )
            if not mismatch_mask.any():
                continue
            indices = np.flatnonzero(mismatch_mask)
            inputs = x[indices].astype(np.float64)
            if qualified_name == name:
                errors = compute_value_error(name, inputs, actual[indices], expected[indices])
            else:
                scale = compute_derivative_scale(
                    name, inputs, reference(inputs, *parameters), expected[indices]
                )
                errors = compute_ulp_error(actual[indices], expected[indices], scale=scale)
            max_errors[isa] = float(errors.max()), float(inputs[errors.argmax()]).hex()
    return max_errors


def merge_max_errors(first: MaxErrors, second: MaxErrors) -> MaxErrors:
    zero_error = (0.0, "0x0p+0")
    return {
        isa: max(first.get(isa, zero_error), second.get(isa, zero_error), key=lambda item: item[0])
        for isa in ISAS
    }


def sweep_slice(task: tuple[str, str, int]) -> MaxErrors:
    qualified_name, _, slice_index = task
    fastact.set_num_threads(1)
    np.empty(2**21)  # freeing this stops glibc from returning every temporary to the OS
    offsets, max_errors = np.arange(CHUNK_SIZE, dtype=np.uint32), merge_max_errors({}, {})
    for start in range(
        slice_index * 2**32 // SLICE_COUNT, (slice_index + 1) * 2**32 // SLICE_COUNT, CHUNK_SIZE
    ):
        max_errors = merge_max_errors(
            max_errors, find_max_error(qualified_name, (offsets + start).view(np.float32))
        )
    return max_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(fastact.activations))
    parser.add_argument("--restart", action="store_true", help="ignore saved progress")
    arguments = parser.parse_args()
    qualified_names = [name + suffix for name in arguments.names for suffix in ("", ".grad")]
    fingerprints = {
        qualified_name: {isa: compute_fingerprint(qualified_name, isa) for isa in ISAS}
        for qualified_name in qualified_names
    }
    joined_fingerprints = {
        qualified_name: " ".join(fingerprints[qualified_name].values())
        for qualified_name in qualified_names
    }
    tasks = [
        (qualified_name, joined_fingerprints[qualified_name], slice_index)
        for qualified_name in qualified_names
        for slice_index in range(SLICE_COUNT)
    ]

    PROGRESS_PATH.parent.mkdir(exist_ok=True)
    PROGRESS_PATH.touch()
    saved = [] if arguments.restart else map(json.loads, PROGRESS_PATH.read_text().splitlines())
    completed = {tuple(task): max_errors for task, max_errors in saved}
    pending = [task for task in tasks if task not in completed]
    with ProcessPoolExecutor() as pool, PROGRESS_PATH.open("a", buffering=1) as log:
        task_results = zip(pending, pool.map(sweep_slice, pending), strict=True)
        for task, max_errors in tqdm(
            task_results, initial=len(tasks) - len(pending), total=len(tasks)
        ):
            completed[task] = max_errors
            log.write(json.dumps([task, max_errors]) + "\n")

    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    failures = []
    for qualified_name in qualified_names:
        max_errors = merge_max_errors({}, {})
        for slice_index in range(SLICE_COUNT):
            max_errors = merge_max_errors(
                max_errors,
                completed[qualified_name, joined_fingerprints[qualified_name], slice_index],
            )
        results[qualified_name] = results.get(qualified_name, {}) | {
            isa: [round(error, 3), x, fingerprints[qualified_name][isa]]
            for isa, (error, x) in max_errors.items()
        }
        error_bound = get_error_bound(
            qualified_name.partition(".")[0], "." in qualified_name, np.float32
        )
        failures += [
            f"{qualified_name} on {isa}: error of {error} ULP at x = {x} exceeds {error_bound}"
            for isa, (error, x) in max_errors.items()
            if error > error_bound
        ]
    lines = (
        f" {json.dumps(qualified_name)}: {json.dumps(max_errors)}"
        for qualified_name, max_errors in results.items()
    )
    RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
