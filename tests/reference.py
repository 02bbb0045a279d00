"""Reference definitions of each activation and its derivative in mpmath, independent of fastact."""

import numpy as np
from mpmath import mp, mpf

PRECISION = 128
INFINITY_PROXY = (
    mpf(2) ** 5000
)  # replaces inf: large enough that every function has reached its limit


def exp(z):
    """Clamps z far outside the range of float64, because mpmath is slow on huge exponents."""
    return mp.exp(max(min(z, 100_000), -100_000))


def expm1(z):
    return mp.expm1(z) if abs(z) < 1 else exp(z) - 1


def sigmoid(z):
    return 1 / (1 + exp(-z))


def softplus(z):
    return z if z > 100_000 else mp.log1p(exp(z))


def normal_cdf(x):
    return mp.ncdf(x) if abs(x) < 100 else sigmoid(x**3)


def sech2(x):
    return 4 / (exp(x) + exp(-x)) ** 2


def clip(x, low, high):
    return min(max(x, low), high)


def add_guard_bits(function):
    """Raise the precision for a function whose cancellation loses up to 3 * |log2(x)| bits."""

    def evaluate_with_guard_bits(x, *parameters):
        with mp.extraprec(3 * min(abs(mp.mag(x)), 6000) + 1100 * bool(parameters) if x else 0):
            return function(x, *parameters)

    return evaluate_with_guard_bits


def define_sigmoid_gate(inner, inner_derivative):
    """Return the functions x * sigmoid(inner(x)) and its derivative."""

    def derivative(x, *parameters):
        z = inner(x, *parameters)
        return sigmoid(z) * (1 + x * inner_derivative(x, *parameters) * sigmoid(-z))

    return lambda x, *parameters: x * sigmoid(inner(x, *parameters)), derivative


def softplus_approx(x):
    return x / -expm1(-x / mp.ln2) if x else mp.ln2


def softplus_approx_derivative(x):
    denominator = -expm1(-x / mp.ln2)
    return 1 / denominator - x / mp.ln2 * exp(-x / mp.ln2) / denominator**2 if x else 0.5


def restrict_domain(low, high, function):
    return lambda x: function(x) if low <= x <= high else mp.nan


def divide_or_inf(numerator, denominator):
    return numerator / denominator if denominator else mp.inf


def log1mexp(x):
    return mp.log(-expm1(-x)) if x < 1 else mp.log1p(-exp(-x))


def xielu(x, alpha_p, alpha_n, beta):
    """Combines the coefficients of x first, because they may cancel."""
    return x * (alpha_p * x + beta) if x > 0 else (beta - alpha_n) * x + alpha_n * expm1(x)


with mp.workprec(PRECISION):
    SELU_SCALE, SELU_ALPHA = mpf("1.0507009873554804934"), mpf("1.6732632423543772848")
    GELU_CUBIC, GELU_SIGMOID_SCALE, GELU_TANH_SCALE = (
        mpf("0.044715"),
        mpf("1.702"),
        mp.sqrt(8 / mp.pi),
    )

LEAKY_RELU = (
    lambda x, negative_slope: x if x > 0 else negative_slope * x,
    lambda x, negative_slope: 1 if x > 0 else negative_slope,
)

DEFINITIONS = {
    "identity": (lambda x: x, lambda x: 1),
    "relu": (lambda x: max(x, 0), lambda x: int(x > 0)),
    "relu2": (lambda x: max(x, 0) ** 2, lambda x: 2 * max(x, 0)),
    "relu6": (lambda x: clip(x, 0, 6), lambda x: int(0 < x < 6)),
    "leaky_relu": LEAKY_RELU,
    "prelu": LEAKY_RELU,
    "shifted_relu": (lambda x, alpha: max(-alpha, x), lambda x, alpha: int(x > -alpha)),
    "threshold": (
        lambda x, threshold, value: x if x > threshold else value,
        lambda x, threshold, value: int(x > threshold),
    ),
    "hardtanh": (clip, lambda x, low, high: int(low < x < high)),
    "hardsigmoid": (lambda x: clip(x + 3, mpf(0), mpf(6)) / 6, lambda x: mpf(-3 < x < 3) / 6),
    "hardswish": (
        lambda x: x * clip(x + 3, 0, 6) / 6,
        lambda x: 0 if x <= -3 else 1 if x >= 3 else (2 * x + 3) / 6,
    ),
    "hardmish": (lambda x: x / 2 * clip(x + 2, 0, 2), lambda x: 0 if x <= -2 else min(x + 1, 1)),
    "sparse_sigmoid": (lambda x: clip((x + 1) / 2, 0, 1), lambda x: mpf(-1 < x < 1) / 2),
    "sparse_plus": (
        lambda x: 0 if x <= -1 else x if x >= 1 else (x + 1) ** 2 / 4,
        lambda x: clip((x + 1) / 2, 0, 1),
    ),
    "hardshrink": (lambda x, lambd: x * (abs(x) > lambd), lambda x, lambd: int(abs(x) > lambd)),
    "softshrink": (
        lambda x, lambd: mp.sign(x) * max(abs(x) - lambd, 0),
        lambda x, lambd: int(abs(x) > lambd),
    ),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "logsigmoid": (lambda x: -softplus(-x), lambda x: sigmoid(-x)),
    "tanh": (mp.tanh, sech2),
    "tanhshrink": (add_guard_bits(lambda x: x - mp.tanh(x)), lambda x: mp.tanh(x) ** 2),
    "softcap": (lambda x, cap: cap * mp.tanh(x / cap), lambda x, cap: sech2(x / cap)),
    "softsign": (lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
    "silu": define_sigmoid_gate(lambda x: x, lambda x: 1),
    "swish": define_sigmoid_gate(lambda x, beta: beta * x, lambda x, beta: beta),
    "mish": (
        lambda x: x * mp.tanh(softplus(x)),
        lambda x: mp.tanh(softplus(x)) + x * sech2(softplus(x)) * sigmoid(x),
    ),
    "softplus": (lambda x, beta: softplus(beta * x) / beta, lambda x, beta: sigmoid(beta * x)),
    "softplus_approx": (softplus_approx, add_guard_bits(softplus_approx_derivative)),
    "sqrtsoftplus": (
        lambda x: mp.sqrt(softplus(x)),
        lambda x: sigmoid(x) / 2 / mp.sqrt(softplus(x)),
    ),
    "squareplus": (
        add_guard_bits(lambda x, b: (x + mp.sqrt(x * x + b)) / 2),
        add_guard_bits(lambda x, b: (1 + x / mp.sqrt(x * x + b)) / 2 if x else 0.5),
    ),
    "exp": (exp, exp),
    "xielu": (
        add_guard_bits(xielu),
        lambda x, alpha_p, alpha_n, beta: beta + (2 * alpha_p * x if x > 0 else alpha_n * expm1(x)),
    ),
    "logit": (
        restrict_domain(0, 1, lambda x: mp.log(divide_or_inf(x, 1 - x))),
        restrict_domain(0, 1, lambda x: divide_or_inf(1, x * (1 - x))),
    ),
    "log1mexp": (
        restrict_domain(0, INFINITY_PROXY, log1mexp),
        restrict_domain(0, INFINITY_PROXY, lambda x: divide_or_inf(1, expm1(x))),
    ),
    "elu": (
        lambda x, alpha: x if x > 0 else alpha * expm1(x),
        lambda x, alpha: 1 if x > 0 else alpha * exp(x),
    ),
    "celu": (
        lambda x, alpha: x if x > 0 else alpha * expm1(x / alpha),
        lambda x, alpha: 1 if x > 0 else exp(x / alpha),
    ),
    "selu": (
        lambda x: SELU_SCALE * (x if x > 0 else SELU_ALPHA * expm1(x)),
        lambda x: SELU_SCALE * (1 if x > 0 else SELU_ALPHA * exp(x)),
    ),
    "delu": (
        lambda x, a, b, x_c: x if x > x_c else expm1(a * x) / b,
        lambda x, a, b, x_c: 1 if x > x_c else a * exp(a * x) / b,
    ),
    "gelu": (
        lambda x: x * normal_cdf(x),
        lambda x: normal_cdf(x) + x * exp(-x * x / 2) / mp.sqrt(2 * mp.pi),
    ),
    # (1 + tanh u) / 2 = sigmoid(2u)
    "gelu_tanh": define_sigmoid_gate(
        lambda x: GELU_TANH_SCALE * (x + GELU_CUBIC * x**3),
        lambda x: GELU_TANH_SCALE * (1 + 3 * GELU_CUBIC * x**2),
    ),
    "gelu_sigmoid": define_sigmoid_gate(
        lambda x: GELU_SIGMOID_SCALE * x, lambda x: GELU_SIGMOID_SCALE
    ),
}
DEFINITIONS["gelu_poly"] = DEFINITIONS["gelu"]
# Parameter sets to test in addition to the defaults. An activation need not have any.
EXTRA_PARAMETERS = {
    "leaky_relu": [(0.2,), (-3.0,), (0.0,)],
    "prelu": [(-0.7,), (0.0,)],
    "shifted_relu": [(0.3,), (-2.0,)],
    "threshold": [(-1.0, 20.0), (-np.inf, 1.0), (np.inf, 1.0), (0.0, -np.inf)],
    "hardtanh": [(-2.0, 0.3), (-np.inf, 0.0), (0.0, np.inf), (1.0, 1.0)],
    "hardshrink": [(0.0,), (1.7,)],
    "softshrink": [(0.0,), (1.7,)],
    "swish": [(1.702,), (0.3,), (-2.1,), (0.0,), (900.0,)],
    "softplus": [(3.3,), (0.3,), (-1.7,), (2.0,), (0.001,), (1000.0,)],
    "squareplus": [(0.0,), (1.5238,)],
    "softcap": [(50.0,), (-1.3,), (0.01,)],
    "xielu": [(0.3, 1.9, 0.0), (-0.7, 1.1, 0.21), (0.0, 0.5, 0.5), (166.0, 40.5, 0.5), (1, 0, 0)],
    "elu": [(0.3,), (1.9,), (-5.0,), (0.0,)],
    "celu": [(0.3,), (1.9,), (-0.7,), (0.001,), (1000.0,)],
    "delu": [
        (0.7, 3.0, 0.1),
        (-1.3, -0.9, 200.0),
        (0.0, 1.0, 1.0),
        (3.0, 1.1, 1000.0),
        (0.001, 0.001, 9.0),
        (1000.0, -1000.0, 0.07),
    ],
}


def round_with_remainder(value):
    """Return the nearest float64, and the remainder relative to it."""
    if abs(value) > np.finfo(np.float64).max:
        return np.inf if value > 0 else -np.inf, 0.0
    nearest = float(value)
    return nearest, float((value - nearest) / nearest) if nearest else 0.0


def evaluate_reference(name, points, parameters):
    """Return four rows: the value, its remainder, the derivative and its remainder."""
    table = np.full((len(points), 4), np.nan)
    with mp.workprec(PRECISION):
        parameters = [mpf(float(parameter)) for parameter in parameters]
        value, derivative = DEFINITIONS[name]
        for i, point in enumerate(points.tolist()):
            if point == point:
                x = clip(mpf(point), -INFINITY_PROXY, INFINITY_PROXY)
                table[i] = round_with_remainder(value(x, *parameters)) + round_with_remainder(
                    derivative(x, *parameters)
                )
    return table.T
