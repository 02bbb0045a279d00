"""References for the activations and the functions composed of them."""

from functools import lru_cache

import numpy as np
from mpmath import mp, mpf

from fastact._specs import ACTIVATIONS, ELEMENTWISE
from tests import reference
from tests.fuzz.reference.tolerance import (
    LONG_DOUBLE,
    UNSPECIFIED,
    Expected,
    make_expected,
    ulp,
)
from tools.ulp import ABSOLUTE_UNIT, get_error_bound, get_linear_term

MAX_MAGNITUDE = mpf(2) ** 8000  # its product with any two float64s fits in a long double


def to_long_double(number):
    if not mp.isfinite(number):
        return LONG_DOUBLE(float(number))
    mantissa, exponent = mp.frexp(reference.clip(mpf(number), -MAX_MAGNITUDE, MAX_MAGNITUDE))
    high = float(mantissa)
    return np.ldexp(LONG_DOUBLE(high) + LONG_DOUBLE(float(mantissa - high)), max(exponent, -8000))


@lru_cache(2**16)
def evaluate_point(name, point, *parameters):
    """Return f(x), f'(x), f(x)/x, and whether f is constant on at least one side of x."""
    if np.isnan(point):
        return np.nan, np.nan, np.nan, False
    value, derivative = reference.DEFINITIONS[name]
    with mp.workprec(reference.PRECISION):
        x = reference.clip(mpf(point), -reference.INFINITY_PROXY, reference.INFINITY_PROXY)
        parameters = [mpf(parameter) for parameter in parameters]
        y, grad = value(x, *parameters), derivative(x, *parameters)
        step = abs(x) * mpf(2) ** -80 or mpf(2) ** -1200
        is_zero_grad = not grad and not all(derivative(x + h, *parameters) for h in (step, -step))
        numbers = [to_long_double(number) for number in (y, grad, y / x if x else 0)]
    if np.isinf(point):
        numbers = [n * np.inf if abs(n) > LONG_DOUBLE(2) ** 2500 else n for n in numbers]
    return *numbers, is_zero_grad


def evaluate_points(name, *operands):
    """Evaluates each unique combination once. Operands come from small pools, so there are few."""
    unique_values, codes = zip(*(np.unique(a, return_inverse=True) for a in operands), strict=True)
    counts = [max(len(values), 1) for values in unique_values]
    combination_codes = np.ravel_multi_index(np.broadcast_arrays(*codes), counts)
    unique_codes, inverse_indices = np.unique(combination_codes, return_inverse=True)
    columns = [
        a[i].tolist()
        for a, i in zip(unique_values, np.unravel_index(unique_codes, counts), strict=True)
    ]
    table = np.array(
        [evaluate_point(name, *point) for point in zip(*columns, strict=True)], LONG_DOUBLE
    )
    return [column[inverse_indices] for column in table.reshape(-1, 4).T]


def compute_activation(name, is_derivative, x, parameters, factors=()):
    """Return the activation or its derivative, multiplied by `factors`."""
    compute_dtype = x.dtype
    value, grad, ratio, is_zero_grad = evaluate_points(name, x, *parameters)
    value_or_grad = grad if is_derivative else value
    error_scale = np.abs(value_or_grad)
    if is_derivative and ACTIVATIONS[name]["grad_crosses_zero"]:
        error_scale = np.maximum(error_scale, np.abs(ratio))
    if ACTIVATIONS[name]["linear_term"]:
        error_scale = np.fmax(
            error_scale,
            LONG_DOUBLE(get_linear_term(name, parameters)) * (1 if is_derivative else np.abs(x)),
        )
    error_unit = ulp(error_scale, compute_dtype)
    if not is_derivative and ACTIVATIONS[name]["value_tolerance"]:
        error_unit = ABSOLUTE_UNIT * np.where(np.isfinite(x), np.abs(LONG_DOUBLE(x)), 0)
    expected = make_expected(
        value_or_grad,
        get_error_bound(name, is_derivative, compute_dtype) * error_unit,
        compute_dtype,
    )
    return [
        multiply_expected(expected, factors, (is_zero_grad != 0) & is_derivative, compute_dtype)
        if factors
        else expected
    ]


def multiply_expected(expected, factors, is_zero, compute_dtype):
    value, error = expected
    factor = np.prod(np.array(np.broadcast_arrays(*factors), LONG_DOUBLE), 0)
    product = value * factor
    rounding_error = len(factors) * ulp(product, compute_dtype)
    product, tolerance = make_expected(
        product, error * np.abs(factor) + rounding_error, compute_dtype
    )
    # Unspecified: inf times a value that may round to 0, and NaN times one that is 0 by convention.
    is_unspecified = np.isinf(factor) & (np.abs(value) <= error) | np.isnan(factor) & (value == 0)
    tolerance = np.where(is_unspecified, UNSPECIFIED, tolerance)
    return Expected(np.where(is_zero, 0, product), np.where(is_zero, 0, tolerance))


def compute_gated_unit(name, gate, up, parameters, dy=None):
    if dy is None:
        return compute_activation(name, False, gate, parameters, [up])
    (dgate,) = compute_activation(name, True, gate, parameters, [up, dy])
    (dup,) = compute_activation(name, False, gate, parameters, [dy])
    return [dgate, Expected(*(np.broadcast_to(part, dgate.value.shape) for part in dup))]


def concatenate_expected(expected_results, axis):
    return [
        Expected(*(np.concatenate(parts, axis) for parts in zip(*expected_results, strict=True)))
    ]


def glu(x, axes, dy=None):
    (axis,) = axes
    up, gate = np.split(x, 2, axis)
    return concatenate_expected(compute_gated_unit("sigmoid", gate, up, [], dy)[::-1], axis)


def crelu(x, axes, dy=None):
    (axis,) = axes
    if dy is None:
        value = np.maximum(np.concatenate([x, -x], axis), 0)
    else:
        shape = np.concatenate([x, x], axis).shape
        dy_positive, dy_negative = np.split(np.broadcast_to(dy, shape), 2, axis)
        value = np.where(x > 0, dy_positive, np.where(x < 0, -dy_negative, x))
    return [Expected(value.astype(LONG_DOUBLE), np.zeros(value.shape))]


glu_backward, crelu_backward = glu, crelu


def logaddexp(x1, x2, dy=None):
    compute_dtype, registry_entry = x1.dtype, ELEMENTWISE["logaddexp"]
    x1, x2 = LONG_DOUBLE(x1), LONG_DOUBLE(x2)
    difference = np.where(x1 == x2, 0, x1 - x2)
    if dy is None:
        larger = np.maximum(x1, x2)
        value = larger + np.log1p(np.exp(-np.abs(difference)))
        error_scale = np.maximum(np.abs(value), np.abs(larger))
        return [
            make_expected(
                value, registry_entry["value_ulp"] * ulp(error_scale, compute_dtype), compute_dtype
            )
        ]
    grads = [1 / (1 + np.exp(sign * difference)) for sign in (-1, 1)]
    are_both_neg_inf = (x1 == -np.inf) & (x2 == -np.inf)
    return [
        multiply_expected(
            make_expected(
                grad, registry_entry["grad_ulp"] * ulp(grad, compute_dtype), compute_dtype
            ),
            [dy],
            are_both_neg_inf,
            compute_dtype,
        )
        for grad in grads
    ]
