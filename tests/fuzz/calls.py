"""Draws a function, its operand values and its options. memory.py draws the layouts later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastact._specs import ACTIVATIONS, REQUIRED, SPECS
from tests.fuzz import reference
from tests.support import BFLOAT16, FLOAT_DTYPES, cast
from tools.ulp import get_compute_dtype, get_default_parameters

INTEGER_DTYPES = list(map(np.dtype, "?bBhHiIqQ"))
BOUNDARY_VALUES = [0.0, -0.0, 0.5, -0.5, 1, -1, -1.5, 2.4, 3, -3, 6, -7, 16, -88, -100, 300, -720]
# Lengths near a vector, block, tile or panel boundary, or near a threshold between code paths.
SHORT_LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 14, 16, 17, 31, 33, 63, 64, 65]
LONG_LENGTHS = [128, 255, 256, 257, 511, 513, 1023, 1025]
LONG_LENGTHS += [2047, 2049, 4097, 8192, 8193, 16385, 32769]
PARALLEL_SIZE, WORKER_WAKEUP_SIZE, NONTEMPORAL_SIZE = 70_000, 600_000, 6_400_000
DOMAIN_PREDICATES = {
    "finite": lambda value, previous: np.isfinite(value),
    "finite and nonzero": lambda value, previous: np.isfinite(value) & (value != 0),
    "finite and not negative": lambda value, previous: np.isfinite(value) & (value >= 0),
    "a number": lambda value, previous: ~np.isnan(value),
    "at least": lambda value, previous: value >= previous,
}


@dataclass
class Call:
    qualified_name: str  # relative to the fastact package
    operands: dict  # arrays and Python numbers, by name
    dtype: np.dtype  # of the results
    compute_expected: Callable[[], list[reference.Expected]]
    options: dict = field(default_factory=dict)
    error_pattern: str | None = None  # matches the expected ValueError, if there is one
    out_may_broadcast: bool = False
    has_sum_out: bool = False  # sum_out receives the second result
    sums_in_memory_order: bool = False  # if so, rounding may depend on the layout


def draw_shape(rng):
    size = rng.choices(
        [0, 1, PARALLEL_SIZE, WORKER_WAKEUP_SIZE, NONTEMPORAL_SIZE], [1500, 450, 45, 4, 0.5]
    )[0]
    shape = rng.choices(SHORT_LENGTHS[:14], k=rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]))
    if size == 0 and shape:
        shape[rng.randrange(len(shape))] = rng.choice(SHORT_LENGTHS)
    elif size == 1:
        shape = [*shape[: rng.randrange(3)], rng.choice(LONG_LENGTHS)]
        shape = shape if np.prod(shape) < PARALLEL_SIZE else [2, shape[-1]]
    elif size:
        shape = [max(n, 1) for n in shape[:1]] + rng.choices(
            SHORT_LENGTHS[1:] + LONG_LENGTHS, k=rng.randrange(2)
        )
        shape.append(size // int(np.prod(shape)) + 1)
    rng.shuffle(shape)
    return tuple(shape)


def draw_broadcastable_shape(rng, shape):
    """Draw a shape that broadcasts to `shape`."""
    if rng.random() < 0.5:
        return shape
    return tuple(rng.choice([1, n]) for n in shape[rng.randint(0, len(shape)) :])


def draw_value_pool(rng, dtype, count):
    """Draw `count` values of one distribution: typical, wide, offset, or near the dtype limits."""
    limits = np.finfo(get_compute_dtype(dtype))
    largest, tiny = float(limits.max), float(limits.tiny)
    std = rng.choice([0.01, 1, 1, 3, 3, 20, 200, largest**0.5, largest / 4, tiny * 1e3, tiny])
    center = rng.choice([0] * 8 + [-260, 1e4])
    value_pool = [rng.gauss(center, std) for _ in range(count)]
    extremes = [4e4, largest, -largest, 0.97 * largest, 1e-3, tiny, -tiny / 100]
    for probability, special_values in (
        (0.4, BOUNDARY_VALUES),
        (0.15, extremes),
        (0.15, [np.inf, -np.inf, np.nan]),
    ):
        while rng.random() < probability:
            value_pool[rng.randrange(count)] = rng.choice(special_values)
    return value_pool


def draw_array(rng, value_pool, shape):
    """Sample value_pool with skewed weights, so that many rows and blocks lack some values."""
    weights = np.array([rng.random() ** 6 + 1e-9 for _ in value_pool])
    generator = np.random.default_rng(rng.getrandbits(64))
    return np.asarray(generator.choice(np.asarray(value_pool), shape, p=weights / weights.sum()))


def draw_operand(rng, shape, preferred_dtype, pool_size=12, value_pool=None):
    """Draw an array or, if `shape` is (), possibly a Python number."""
    dtype = preferred_dtype if rng.random() < 0.7 else rng.choice(FLOAT_DTYPES * 2 + INTEGER_DTYPES)
    value_pool = value_pool or draw_value_pool(rng, dtype, pool_size)
    values = draw_array(rng, value_pool, shape).astype(float)
    if dtype in INTEGER_DTYPES:
        values = np.clip(np.nan_to_num(np.abs(values) if dtype.kind == "u" else values), -120, 120)
    values = cast(values, dtype)
    if not shape and dtype.kind != "b" and rng.random() < 0.5:
        return (int if dtype in INTEGER_DTYPES else float)(values)
    return values


def draw_dy(rng, shape, preferred_dtype):
    sparse_pool = [0, 0, 0, 0, rng.choice([1, -1, 0.37])] if rng.random() < 0.3 else None
    return draw_operand(
        rng, draw_broadcastable_shape(rng, shape), preferred_dtype, value_pool=sparse_pool
    )


def get_result_dtype(operands):
    dtypes = [a.dtype for a in operands if isinstance(a, np.ndarray)]
    dtype = np.result_type(
        bool,
        *(np.float16 if operand_dtype == BFLOAT16 else operand_dtype for operand_dtype in dtypes),
    )
    if dtype == np.float16 and BFLOAT16 in dtypes:
        return np.dtype(np.float32) if np.dtype(np.float16) in dtypes else BFLOAT16
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def to_compute_dtype(operand, dtype):
    return cast(float(operand) if type(operand) is int else operand, get_compute_dtype(dtype))


def cast_data_operands(operands, dtype):
    """Data operands determine the result dtype, and are cast to it before the compute dtype."""
    return {
        name: to_compute_dtype(cast(operand, dtype), dtype) for name, operand in operands.items()
    }


def draw_parameters(rng, name, shape, dtype, may_fail):
    """Return the parameters, and the expected error pattern if any is outside its domain."""
    while True:
        parameters, previous, invalid_names = {}, None, []
        domains = ACTIVATIONS[name]["domains"].items()
        for (key, domain), default in zip(domains, get_default_parameters(name), strict=True):
            value_pool = rng.choice([[default], [default, 0, 0.3, -1.7, 2], None])
            operand_shape = rng.choice([(), draw_broadcastable_shape(rng, shape)])
            parameters[key] = draw_operand(
                rng, operand_shape, rng.choice(FLOAT_DTYPES), 2, value_pool
            )
            value = to_compute_dtype(parameters[key], dtype)
            is_valid = DOMAIN_PREDICATES.get(domain, DOMAIN_PREDICATES["at least"])
            if not is_valid(value, previous).all():
                invalid_names.append(key)
            previous = value
        if not invalid_names or (may_fail and 0 not in shape and rng.random() < 0.05):
            return parameters, f"({'|'.join(invalid_names)}) must be" if invalid_names else None


def draw_variant(rng, name):
    """Return the name of the kernel to run, and the options that select it."""
    variants = SPECS[name].get_variants()
    if not variants or rng.random() < 0.3:
        return SPECS[name].kernel, {}
    option = rng.choice(list(variants))
    return variants[option], {"approximate": option}


def draw_activation_call(rng, name, method, shape, preferred_dtype):
    is_ufunc = rng.random() < 0.15
    data = {
        "x": draw_operand(
            rng, rng.choice([shape, draw_broadcastable_shape(rng, shape)]), preferred_dtype
        )
    }
    if method == "backward":
        data["dy"] = draw_dy(rng, shape, preferred_dtype)
    dtype = get_result_dtype(data.values())
    kernel_name, options = (name, {}) if is_ufunc else draw_variant(rng, name)
    if rng.random() < 0.05:
        dtype = options["dtype"] = rng.choice(FLOAT_DTYPES[:2])
    parameters, error_pattern = draw_parameters(rng, name, shape, dtype, may_fail=not is_ufunc)
    operands = data | parameters
    if not is_ufunc and rng.random() < 0.3:
        operands["bias"] = draw_operand(
            rng, draw_broadcastable_shape(rng, shape), preferred_dtype, 3
        )

    def compute_expected():
        x, *factors = cast_data_operands(data, dtype).values()
        if "bias" in operands:
            x = np.asarray(x + to_compute_dtype(operands["bias"], dtype))
        values = [to_compute_dtype(parameter, dtype) for parameter in parameters.values()]
        return reference.compute_activation(kernel_name, bool(method), x, values, factors)

    if rng.random() < 0.2:
        broadcast_shape = np.broadcast_shapes(*map(np.shape, operands.values()))
        operands["where"] = draw_array(
            rng, [True, False], draw_broadcastable_shape(rng, broadcast_shape)
        )
    qualified_name = (
        f"ufuncs.{name}_{method}".rstrip("_") if is_ufunc else f"{name}.{method}".rstrip(".")
    )
    return Call(
        qualified_name,
        operands,
        dtype,
        compute_expected,
        options,
        error_pattern,
        out_may_broadcast=True,
    )


def draw_gated_call(rng, name, method, shape, preferred_dtype):
    data = {
        key: draw_operand(rng, draw_broadcastable_shape(rng, shape), preferred_dtype)
        for key in ["gate", "up", "dy"][: 2 + bool(method)]
    }
    dtype = get_result_dtype(data.values())
    kernel_name, options = draw_variant(rng, name)
    parameters, error_pattern = draw_parameters(rng, kernel_name, shape, dtype, may_fail=True)
    values = [to_compute_dtype(parameter, dtype) for parameter in parameters.values()]
    compute_expected = partial(
        reference.compute_gated_unit,
        kernel_name,
        parameters=values,
        **cast_data_operands(data, dtype),
    )
    qualified_name = f"{name}.{method}".rstrip(".")
    return Call(
        qualified_name,
        data | parameters,
        dtype,
        compute_expected,
        options,
        error_pattern,
        out_may_broadcast=True,
    )


def draw_commutative_call(rng, name, method, shape, preferred_dtype):
    data = {
        key: draw_operand(rng, draw_broadcastable_shape(rng, shape), preferred_dtype)
        for key in ["x1", "x2", "dy"][: 2 + bool(method)]
    }
    dtype = get_result_dtype(data.values())
    compute_expected = partial(getattr(reference, name), **cast_data_operands(data, dtype))
    qualified_name = f"{name}.{method}" if method else rng.choice([name, name, f"ufuncs.{name}"])
    if not method and rng.random() < 0.2:
        broadcast_shape = np.broadcast_shapes(*map(np.shape, data.values()))
        data["where"] = draw_array(
            rng, [True, False], draw_broadcastable_shape(rng, broadcast_shape)
        )
    return Call(qualified_name, data, dtype, compute_expected, out_may_broadcast=True)


def draw_axes(rng, ndim):
    """Return an `axis` argument and its normalized tuple of axes."""
    if rng.random() < 0.15:
        return None, tuple(range(ndim))
    if rng.random() < 0.7:
        axis = rng.choice([-1, rng.randrange(-ndim, ndim) if ndim else 0])
        return rng.choice([axis, axis, np.int64(axis), (axis,)]), (axis % ndim,) if ndim else ()
    axes = tuple(rng.sample(range(ndim), rng.randint(0, ndim)))
    return tuple(axis - rng.choice([0, ndim]) for axis in axes), axes


def draw_mask(rng, shape):
    operand_shape = draw_broadcastable_shape(rng, shape)
    if rng.random() < 0.5:
        value_pool = [1, 1, 0, 2] + [-1] * (rng.random() < 0.05)
        return draw_operand(
            rng, operand_shape, rng.choice(INTEGER_DTYPES[:1] * 8 + INTEGER_DTYPES), 0, value_pool
        )
    mask_value = rng.choice([-np.inf, -100, -1e4, -1e9, float(np.finfo(np.float32).min)])
    value_pool = rng.choice([[0, 0, mask_value], [0, 0.25, mask_value], None])
    return draw_operand(rng, operand_shape, rng.choice(FLOAT_DTYPES), value_pool=value_pool)


def draw_axis_options(rng, spec, ndim):
    """Return the axis-related options and the normalized tuple of axes."""
    options, axes = {}, ()
    for argument in spec.get_arguments("axis"):
        options[argument.name] = rng.randrange(-ndim, ndim)
        axes = (options[argument.name] % ndim,)
    for argument in spec.get_arguments("axes"):
        options[argument.name], axes = draw_axes(rng, ndim)
    for argument in spec.get_arguments("keepdims", "sign"):
        options[argument.name] = rng.random() < 0.5
    for argument in spec.get_arguments("causal"):
        if axes == tuple(range(ndim))[-1:] and rng.random() < 0.3:
            options[argument.name] = True
    return options, axes


def draw_scale(rng, shape, dtype):
    huge = float(np.finfo(get_compute_dtype(dtype)).max) / 3
    value_pool = [0.125, 0.3, -1, 1, 2, 7.7, np.float32(0.1), 0]
    value_pool += [10**30, huge, 1 / huge, 0.01 / huge]
    if rng.random() < 0.6:
        scale = rng.choice(value_pool)
        return np.asarray(scale) if isinstance(scale, np.generic) else scale
    scales = draw_array(
        rng, list(map(float, rng.sample(value_pool, 3))), draw_broadcastable_shape(rng, shape)
    )
    return scales.astype(rng.choice([np.float64, get_compute_dtype(dtype)]))


def draw_eps(rng, dtype):
    limits = np.finfo(get_compute_dtype(dtype))
    return rng.choice(
        [0, 0, 1e-12, np.float32(0.1), 3, float(limits.max) / 3, float(limits.tiny) / 99]
    )


def draw_row_call(rng, name, method, shape, preferred_dtype):
    """Draw a call of a rows.def function from its spec. Its reference is named after its kernel."""
    spec = SPECS[f"{name}.{method}".rstrip(".")]
    shape = shape or (1,) * len(spec.get_arguments("axis"))
    options, axes = draw_axis_options(rng, spec, len(shape))

    def resize_axes(map_extent):
        return tuple(map_extent(n) if i in axes else n for i, n in enumerate(shape))

    if "halved" in [spec.result_shape, *(argument.shape for argument in spec.arguments)]:
        shape = resize_axes(lambda n: 2 * n)
    keepdims_shape = resize_axes(lambda n: 1)
    shapes = {
        "per_row": keepdims_shape,
        "halved": resize_axes(lambda n: n // 2),
        "doubled": resize_axes(lambda n: 2 * n),
    }
    shapes["reduced"] = (
        keepdims_shape if options.get("keepdims") else tuple(np.delete(shape, axes).astype(int))
    )
    first_argument, *other_arguments = spec.get_operands().values()
    operands = {
        first_argument.name: draw_operand(rng, shape, preferred_dtype, rng.choice([2, 12, 300]))
    }
    for argument in other_arguments:
        operand_shape = shapes.get(argument.shape, shape)
        if argument.role == "data":
            operands[argument.name] = draw_dy(rng, operand_shape, preferred_dtype)
        elif argument.role == "mask" and rng.random() < 0.4:
            operands[argument.name] = draw_mask(rng, operand_shape)
        elif argument.role == "extra_data" and rng.random() < 0.4:
            value_pool = rng.choice([None, None, [1], [0, 1, 0.3, 2.5], [0, 1, -1, 1e-20]])
            operands[argument.name] = draw_operand(
                rng,
                draw_broadcastable_shape(rng, operand_shape),
                preferred_dtype,
                value_pool=value_pool,
            )
        elif argument.default is REQUIRED or (
            (argument.role, argument.default) == ("parameter", None) and rng.random() < 0.4
        ):
            operands[argument.name] = draw_operand(
                rng, draw_broadcastable_shape(rng, operand_shape), preferred_dtype
            )
    data = {
        argument.name: operands[argument.name]
        for argument in spec.get_arguments("data", "extra_data")
        if argument.name in operands
    }
    dtype = get_result_dtype(data.values())
    for argument in spec.get_arguments("weight"):
        weight_dtype = getattr(operands[argument.name], "dtype", None)
        if dtype.itemsize == 2 and weight_dtype in (np.float32, np.float64):
            dtype = np.dtype(np.float32)
    if rng.random() < 0.1:
        dtype = options["dtype"] = rng.choice(FLOAT_DTYPES)
    if "scale" in spec.get_operands() and rng.random() < 0.4:
        operands["scale"] = draw_scale(rng, keepdims_shape, dtype)
    options |= {
        argument.name: draw_eps(rng, dtype)
        for argument in spec.get_arguments("number")
        if rng.random() < 0.5
    }
    has_sum_out = bool(spec.get_arguments("sum_out")) and rng.random() < 0.4
    masks = [operands[arg.name] for arg in spec.get_arguments("mask") if arg.name in operands]
    is_boolean_mask = any(np.asarray(mask).dtype in INTEGER_DTYPES for mask in masks)

    def compute_expected():
        arguments = {key: to_compute_dtype(value, dtype) for key, value in operands.items()}
        arguments |= cast_data_operands(data, dtype)
        for argument in spec.arguments:
            key, value = argument.name, options.get(argument.name, argument.default)
            if argument.role in ("causal", "sign"):
                arguments[key] = value
            elif argument.role == "number" or (key == "scale" and key not in arguments):
                arguments[key] = to_compute_dtype(float(value), dtype)
            elif argument.role == "mask" and is_boolean_mask:
                arguments[key] = arguments[key] != 0
            elif argument.shape == "reduced":
                arguments[key] = np.broadcast_to(arguments[key], shapes["reduced"]).reshape(
                    keepdims_shape
                )
        total = arguments["x"]
        if "residual" in arguments:
            unrounded_sum = np.asarray(total + arguments.pop("residual"))
            total = to_compute_dtype(cast(unrounded_sum, dtype), dtype)
            arguments["x"] = np.where(
                np.isinf(total).any(axes, keepdims=True), unrounded_sum, total
            )
        expected_results = getattr(reference, spec.kernel)(**arguments, axes=axes)
        if spec.result_shape == "reduced":
            expected_results = [
                reference.Expected(*(part.reshape(shapes["reduced"]) for part in expected))
                for expected in expected_results
            ]
        return (
            expected_results
            + [reference.Expected(total.astype(float), np.zeros(shape))] * has_sum_out
        )

    error_pattern = (
        "additive mask must be floating" if is_boolean_mask and np.any(masks[0] < 0) else None
    )
    sums_in_memory_order = len(axes) > 1 or spec.result_shape == "weight"
    return Call(
        spec.qualified_name,
        operands,
        dtype,
        compute_expected,
        options,
        error_pattern,
        has_sum_out=has_sum_out,
        sums_in_memory_order=sums_in_memory_order,
    )


FUNCTIONS_BY_GENERATOR = {
    draw_activation_call: [],
    draw_gated_call: [],
    draw_commutative_call: [],
    draw_row_call: [],
}
for _qualified_name, _spec in SPECS.items():
    _generator = (
        draw_row_call
        if _spec.result_shape != "broadcast"
        else draw_commutative_call
        if _spec.kernel not in ACTIVATIONS
        else draw_activation_call
        if _spec.ufunc_keywords
        else draw_gated_call
    )
    FUNCTIONS_BY_GENERATOR[_generator].append(_qualified_name.partition(".")[::2])


def draw_call(rng):
    generator = rng.choices(list(FUNCTIONS_BY_GENERATOR), [4, 1, 0.4, 7])[0]
    preferred_dtype = rng.choice(FLOAT_DTYPES + FLOAT_DTYPES[:2] * 2)
    return generator(
        rng, *rng.choice(FUNCTIONS_BY_GENERATOR[generator]), draw_shape(rng), preferred_dtype
    )
