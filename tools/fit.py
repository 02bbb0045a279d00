"""Fit every coefficient that the kernels use.

python tools/fit.py           rewrite the headers in src_c/generated
python tools/fit.py --check   fail if a committed header differs
"""

import argparse
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mpmath import mp, mpf

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src_c" / "generated"
PIECE_WIDTH = 3 / 16
CUBIC_TABLE_SCALE = 2**-8  # keeps the coefficients of the last pieces normal
Function = Callable[[mpf], mpf]
mp.dps = 120


@dataclass(frozen=True)
class Precision:
    bits: int
    significand_bits: int
    suffix: str
    struct_format: str

    def round(self, value: mpf, significand_bits: int = 0) -> mpf:
        with mp.workprec(significand_bits or self.significand_bits):
            return +value

    def format_literal(self, value: mpf) -> str:
        mantissa, exponent = float(self.round(mpf(value))).hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{self.suffix}"

    def select(self, float32: int, float64: int) -> int:
        return float32 if self.bits == 32 else float64

    def format_initializer(self, values: Sequence[mpf], indent: str = "") -> str:
        values_per_line = self.select(4, 3)
        literals = [self.format_literal(value) for value in values]
        lines = (
            literals[i : i + values_per_line] for i in range(0, len(literals), values_per_line)
        )
        body = "".join(f"{indent}    {', '.join(line)},\n" for line in lines)
        return f"{{\n{body}{indent}}}"

    def format_array(self, name: str, comment: str, values: Sequence[mpf]) -> str:
        return f"/* {comment} */\nstatic const real {name}[] = {self.format_initializer(values)};"

    def format_error(self, error: mpf) -> str:
        return f"error {float(error * 2**self.significand_bits):.2f} * 2^-{self.significand_bits}"


FLOAT32, FLOAT64 = Precision(32, 24, "f", "f"), Precision(64, 53, "", "d")


def compute_chebyshev_nodes(low: mpf, high: mpf, node_count: int) -> list[mpf]:
    angles = (mp.pi * (2 * i + 1) / (2 * node_count) for i in range(node_count))
    return [(low + high) / 2 - (high - low) / 2 * mp.cos(angle) for angle in angles]


def solve_least_squares(
    rows: list[list[mpf]], targets: list[mpf], rounding: Function = mpf
) -> list[mpf]:
    """Round the unknowns one at a time, so that later ones absorb the error of earlier ones."""
    columns = list(zip(*rows, strict=True))
    system = [[mp.fdot(a, b) for b in (*columns, targets)] for a in columns]
    for pivot in reversed(range(len(columns))):
        for row in system[:pivot]:
            ratio = row[pivot] / system[pivot][pivot]
            row[:] = [a - ratio * b for a, b in zip(row, system[pivot], strict=True)]
    solution: list[mpf] = []
    for i, row in enumerate(system):
        solution.append(rounding((row[-1] - mp.fdot(row[:i], solution)) / row[i]))
    return solution


def evaluate_polynomial(coefficients: Sequence[mpf], x: mpf) -> mpf:
    return mp.fsum(c * x**i for i, c in enumerate(coefficients))


def fit_polynomial(
    precision: Precision, f: Function, weight: Function, low: mpf, high: mpf, degree: int
) -> tuple[list[mpf], mpf]:
    """Return a near-minimax fit (least squares on Chebyshev nodes) and its weighted error."""
    samples = [(x, f(x), weight(x)) for x in compute_chebyshev_nodes(low, high, 4 * degree + 16)]
    rows = [[w * x**i for i in range(degree + 1)] for x, _, w in samples]
    fitted = solve_least_squares(rows, [w * y for _, y, w in samples], precision.round)
    return fitted, max(abs(w * (evaluate_polynomial(fitted, x) - y)) for x, y, w in samples)


def format_polynomial(
    precision: Precision,
    name: str,
    description: str,
    f: Function,
    weight: Function,
    interval: tuple[mpf, mpf],
    degree: int,
) -> str:
    fitted, error = fit_polynomial(precision, f, weight, mpf(interval[0]), mpf(interval[1]), degree)
    interval_text = f"[{float(interval[0]):.4g}, {float(interval[1]):.4g}]"
    return precision.format_array(
        name, f"{description} on {interval_text}; {precision.format_error(error)}", fitted
    )


def generate_exp_constants(precision: Precision) -> Iterator[str]:
    rates = {
        "EXP_NATURAL": mpf(1),
        "EXP_GELU_SIGMOID": mpf("1.702"),
        "EXP_INVERSE_LN2": 1 / mp.ln2,
        "EXP_GELU_TANH": 2 * mp.sqrt(2 / mp.pi) * mpf("0.044715"),
    }
    for name, rate in rates.items():
        step = mp.ln2 / rate
        high = precision.round(step, precision.select(9, 32))
        fields = ", ".join(map(precision.format_literal, [rate, 1 / step, high, step - high]))
        yield f"static const exp_constants {name} = {{\n    {fields}}};"
    offset = 1 / mpf("0.044715")
    high = precision.round(offset, precision.significand_bits - 5)
    yield f"#define GELU_TANH_OFFSET_HI {precision.format_literal(high)}"
    yield f"#define GELU_TANH_OFFSET_LO {precision.format_literal(offset - high)}"
    grad_coefficients = [rates["EXP_GELU_TANH"] * offset, 3 * rates["EXP_GELU_TANH"]]
    yield precision.format_array(
        "GELU_TANH_CUBIC_GRAD_POLY",
        "the derivative of gelu_tanh's cubic, in x^2",
        grad_coefficients,
    )


def format_exp_table(precision: Precision, name: str, description: str, powers: list[mpf]) -> str:
    integer_format = precision.struct_format.replace("f", "I").replace("d", "Q")
    entries = []
    for i, power in enumerate(powers):
        (raw_bits,) = struct.unpack(
            integer_format, struct.pack(precision.struct_format, float(precision.round(power)))
        )
        raw_bits -= i * 2 ** (precision.significand_bits - 1) // len(powers)
        entries.append(
            struct.unpack(precision.struct_format, struct.pack(integer_format, raw_bits))[0]
        )
    return precision.format_array(
        name, f"{description}, minus the bits that i adds to the mantissa", entries
    )


def find_exp_factor_base(
    precision: Precision, powers: list[mpf], upper_bound: mpf
) -> tuple[mpf, float]:
    """Search the 100,000 numbers just below upper_bound for the divisor of the powers that has the
    smallest maximum rounding error. Return it and that error. Uses integers for speed."""
    guard_bits = 64
    numerators = [
        int(power * 2 ** (2 * precision.significand_bits - 1 + guard_bits)) for power in powers
    ]
    max_base, best_base, min_error = int(upper_bound * 2**precision.significand_bits), 0, 1.0
    for base in range(max_base, max_base - 100_000, -1):
        max_error = 0.0
        for numerator in numerators:
            quotient = numerator // base
            ulp = 1 << (quotient.bit_length() - precision.significand_bits)
            max_error = max(max_error, min(quotient % ulp, -quotient % ulp) / quotient)
            if max_error >= min_error:
                break
        else:
            best_base, min_error = base, max_error
    return mpf(best_base) / 2**precision.significand_bits, min_error


def generate_exp_tables(precision: Precision) -> Iterator[str]:
    for bits in (3, 4, 5) if precision.bits == 32 else (4,):
        size = 2**bits
        powers = [2 ** (mpf(i) / size) for i in range(size)]
        radius = mp.ln2 / (2 * size) * mpf("1.01")
        base, error = find_exp_factor_base(precision, powers, mp.exp(-radius))
        yield f"#if LOOKUP_BITS == {bits}"
        yield format_exp_table(precision, "EXP_TABLE", f"2^(i/{size})", powers)
        yield (
            f"#define EXP_FACTOR_BASE {precision.format_literal(base)} "
            f"/* {precision.format_error(error)} in EXP_FACTOR_TABLE */"
        )
        yield format_exp_table(
            precision,
            "EXP_FACTOR_TABLE",
            f"2^(i/{size}) / EXP_FACTOR_BASE",
            [p / base for p in powers],
        )
        degree = precision.select(2, 5)
        for name, table_degree in (
            ("EXP_TABLE_POLY", degree),
            ("EXP_FACTOR_POLY", degree - (bits == 5)),
        ):
            yield format_polynomial(
                precision,
                name,
                "(e^r - 1) / r",
                lambda r: mp.expm1(r) / r,
                abs,
                (-radius, radius),
                table_degree,
            )
        yield "#endif"


def generate_polynomials(precision: Precision) -> Iterator[str]:
    """Each weight turns the polynomial's error into the relative error of its caller's result."""

    def softplus_approx(x: mpf) -> mpf:
        return x / -mp.expm1(-x / mp.ln2)

    def compose_with_sqrt(f: Function) -> Function:
        return lambda square: f(mp.sqrt(square))

    yield format_polynomial(
        precision,
        "EXP_POLY",
        "(e^r - 1 - r) / r^2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r * r / mp.expm1(r),
        (-0.3467, 0.3467),
        precision.select(4, 9),
    )
    yield format_polynomial(
        precision,
        "EXP_REMAINDER_POLY",
        "(e^x - 1 - x - x^2/2) / x^3",
        lambda x: (mp.expm1(x) - x - x * x / 2) / x**3,
        lambda x: x**3 / (mp.expm1(x) - x),
        (-1, 0),
        precision.select(5, 10),
    )
    for name, end, degrees in (("ATANH_POLY", 1 / 9, (3, 9)), ("ATANH_SMALL_POLY", 1 / 25, (2, 6))):
        yield format_polynomial(
            precision,
            name,
            "(2 atanh s - 2s) / s^3, in s^2",
            compose_with_sqrt(lambda s: 2 * (mp.atanh(s) - s) / s**3),
            lambda square: square / 2,
            (0, end),
            precision.select(*degrees),
        )
    yield format_polynomial(
        precision,
        "TANHSHRINK_POLY",
        "(a^3 / (a - tanh a) - 3) / a^2, in a^2",
        compose_with_sqrt(lambda a: (a**3 / (a - mp.tanh(a)) - 3) / a**2),
        lambda square: square / 3,
        (0, 1),
        precision.select(3, 7),
    )
    yield format_polynomial(
        precision,
        "SOFTPLUS_APPROX_POLY",
        "(softplus_approx(x) - x/2 - ln 2) / x^2, in x^2",
        compose_with_sqrt(lambda x: (softplus_approx(x) - x / 2 - mp.ln2) / x**2),
        compose_with_sqrt(lambda x: x * x / softplus_approx(-x)),
        (0, 2.25),
        precision.select(4, 10),
    )
    yield format_polynomial(
        precision,
        "SOFTPLUS_APPROX_GRAD_POLY",
        "(softplus_approx'(x) - 1/2) / x, in x^2",
        compose_with_sqrt(lambda x: (mp.diff(softplus_approx, x) - 0.5) / x),
        compose_with_sqrt(lambda x: x / mp.diff(softplus_approx, -x)),
        (0, 2.25),
        precision.select(5, 10),
    )


def generate_gaussian_rational(precision: Precision) -> Iterator[str]:
    """Fit P/Q by solving P - V Q = 0 repeatedly, each time weighted by the previous 1/Q."""
    sqrt_2pi = precision.round(mp.sqrt(2 * mp.pi))
    degree, end = 9, mpf(38)
    samples = []
    # The nodes are denser near zero, where V changes fastest.
    for node in compute_chebyshev_nodes(mpf(0), end / (end + 4), 120):
        a = 4 * node / (1 - node)
        divisor = mp.exp(-a * a / 2) / mp.ncdf(-a)
        samples.append((a, (2 + sqrt_2pi * a - divisor) / a, a / divisor))
    denominator = [mpf(1)]
    for rounding in [mpf] * 5 + [precision.round]:
        scaled = [(a, v, w / evaluate_polynomial(denominator, a)) for a, v, w in samples]
        rows = [
            [w * a**i * factor for i in range(degree) for factor in (1, -v)] for a, v, w in scaled
        ]
        fitted = solve_least_squares(rows, [w * v * a**degree for a, v, w in scaled], rounding)
        numerator, denominator = fitted[::2], [*fitted[1::2], mpf(1)]
    error = max(
        abs(w * (evaluate_polynomial(numerator, a) / evaluate_polynomial(denominator, a) - v))
        for a, v, w in samples
    )
    yield f"#define SQRT_2PI {precision.format_literal(sqrt_2pi)}"
    yield f"#define INVERSE_SQRT_2PI {precision.format_literal(1 / mp.sqrt(2 * mp.pi))}"
    comment = f"V(a) of gaussian.h on [0, {int(end)}]; {precision.format_error(error)}"
    yield precision.format_array("GAUSSIAN_NUMERATOR", comment, numerator)
    yield precision.format_array("GAUSSIAN_DENOMINATOR", "monic", denominator)


def format_piecewise(precision: Precision, name: str, description: str, f: Function) -> str:
    """Fit 32 pieces of degree 6. Errors are relative to max(|f|, the Gaussian tail)."""

    def fit_piece(center: mpf) -> tuple[list[mpf], mpf]:
        radius = mpf(PIECE_WIDTH) / 2
        return fit_polynomial(
            precision,
            lambda offset: f(center + offset),
            lambda offset: 1 / max(abs(f(center + offset)), mp.ncdf(-center - offset)),
            -radius,
            radius,
            6,
        )

    fits, errors = zip(*(fit_piece(mpf(PIECE_WIDTH) * i) for i in range(32)), strict=True)
    body = "".join(
        f"    {precision.format_initializer(row, '    ')},\n" for row in zip(*fits, strict=True)
    )
    comment = f"/* {description}; {precision.format_error(max(errors))} */"
    return f"{comment}\nstatic const _Alignas(64) real {name}[][32] = {{\n{body}}};"


def generate_tanh_table(precision: Precision) -> Iterator[str]:
    """TANH_POINTS[i] is the atanh of the rounded TANH_TABLE[i]. The last value is 1."""
    step = mpf(19) / 64
    values = [precision.round(mp.tanh(i * step)) for i in range(32)]
    points = [*map(mp.atanh, values[:-1]), 31 * step]
    yield f"#define TANH_STEP {precision.format_literal(step)}"
    yield precision.format_array("TANH_TABLE", "tanh(i * TANH_STEP)", values)
    yield precision.format_array("TANH_POINTS", "atanh(TANH_TABLE[i])", points)
    yield format_polynomial(
        precision,
        "COTH_POLY",
        "r coth r, in r^2",
        lambda square: mp.sqrt(square) * mp.coth(mp.sqrt(square)),
        lambda square: 1,
        (0, step**2 / 4),
        2,
    )


def generate_ccdf_approx() -> Iterator[str]:
    """Fit the 4th root of Q, which is much smoother than Q. Both precisions use the result."""
    end, degree = mpf("5.25"), 8
    samples = [(a, mp.root(mp.ncdf(-a), 4)) for a in compute_chebyshev_nodes(mpf(0), end, 100)]
    weights = [root**3 for _, root in samples]
    for _ in range(30):  # Lawson's iteration toward the minimax
        rows = [
            [w * a**i for i in range(degree + 1)]
            for (a, _), w in zip(samples, weights, strict=True)
        ]
        targets = [w * root for (_, root), w in zip(samples, weights, strict=True)]
        fitted = solve_least_squares(rows, targets, FLOAT32.round)
        errors = [abs(evaluate_polynomial(fitted, a) ** 4 - root**4) for a, root in samples]
        weights = [w * mp.root(error, 4) for w, error in zip(weights, errors, strict=True)]
    yield f"#define CCDF_APPROX_BOUND {FLOAT32.format_literal(end)}"
    comment = f"Q(a)^(1/4); absolute error {float(max(errors)):.1e} in Q"
    yield FLOAT32.format_array("CCDF_FOURTH_ROOT_POLY", comment, fitted)


def generate_coefficients() -> Iterator[str]:
    yield "/* Errors include coefficient rounding, and are relative unless they say otherwise. */\n"
    yield "/* For e^(rate x): log2e = rate / ln 2, and ln2_hi + ln2_lo = ln 2 / rate. */"
    yield "typedef struct {\n    real rate, log2e, ln2_hi, ln2_lo;\n} exp_constants;"
    for precision in (FLOAT32, FLOAT64):
        yield f"\n#if FA_BITS == {precision.bits}"
        for section in (generate_exp_constants, generate_exp_tables, generate_polynomials):
            yield from section(precision)
        if precision is FLOAT64:
            yield from generate_gaussian_rational(precision)
        else:
            yield from generate_tanh_table(precision)
            yield f"#define PIECE_WIDTH {precision.format_literal(PIECE_WIDTH)}"
            yield format_piecewise(precision, "CCDF_PIECES", "Q(a)", lambda a: mp.ncdf(-a))
            yield format_piecewise(precision, "X_CCDF_GRAD_PIECES", "Q(a) - a phi(a)", x_ccdf_grad)
        yield "#endif"
    yield ""
    yield from generate_ccdf_approx()


def generate_cubic_table(name: str, description: str, f: Function, width: float) -> Iterator[str]:
    """Piece i is a cubic that interpolates f around i * width. The first piece is exact at 0. The
    last is 0, and covers the range where f is subnormal."""
    radius, rows = mpf(width) / 2, []
    centered_nodes, first_piece_nodes = (
        compute_chebyshev_nodes(-radius, radius, 4),
        [radius * k / 3 for k in range(4)],
    )
    inverses = [
        mp.inverse([[t**i for i in range(4)] for t in nodes]).tolist()
        for nodes in (first_piece_nodes, centered_nodes)
    ]
    with mp.workdps(30):
        for i in count():
            if i * width > 1 and abs(f(i * width - radius)) < mpf(2) ** -126:
                break
            values = [
                f(i * width + t) / CUBIC_TABLE_SCALE
                for t in (centered_nodes if i else first_piece_nodes)
            ]
            rows.append([FLOAT32.format_literal(mp.fdot(row, values)) for row in inverses[i > 0]])
    body = "".join(f"{{{', '.join(row)}}},\n" for row in [*rows, ["0"] * 4])
    yield f"#define {name}_WIDTH {FLOAT32.format_literal(width)}"
    yield f"/* {description} */\nstatic const _Alignas(64) real {name}[][4] = {{\n{body}}};"


def x_ccdf_grad(a: mpf) -> mpf:
    return mp.ncdf(-a) - a * mp.npdf(a)


def generate_cubic_tables() -> Iterator[str]:
    """The error is (width * f'/f)^4 / 3072, so the end of each tail determines its width."""

    def gelu_tanh_correction(a: mpf) -> mpf:
        return a / (1 + mp.exp(2 * mp.sqrt(2 / mp.pi) * (a + mpf("0.044715") * a**3)))

    yield (
        f"#define CUBIC_TABLE_SCALE {FLOAT32.format_literal(CUBIC_TABLE_SCALE)} "
        "/* multiplies every table below */"
    )
    yield from generate_cubic_table("X_CCDF_TABLE", "a Q(a)", lambda a: a * mp.ncdf(-a), 1 / 128)
    yield from generate_cubic_table("X_CCDF_GRAD_TABLE", "Q(a) - a phi(a)", x_ccdf_grad, 1 / 128)
    yield from generate_cubic_table(
        "GELU_TANH_TABLE", "-gelu_tanh(-a)", gelu_tanh_correction, 1 / 256
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    preamble = "/* Generated by tools/fit.py. */\n/* clang-format off */\n#pragma once\n"
    for name, generate_lines in (
        ("coefficients.h", generate_coefficients),
        ("cubic_tables.h", generate_cubic_tables),
    ):
        header = OUTPUT_DIRECTORY / name
        text = "\n".join([preamble, *generate_lines()]) + "\n"
        if not check:
            header.write_text(text)
        elif header.read_text() != text:
            sys.exit(f"{header.name} is stale: run python tools/fit.py")


if __name__ == "__main__":
    main()
