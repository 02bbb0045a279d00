"""Regenerate the tables and the figure of docs/functions.md and docs/accuracy.md.

python -m tools.docs           rewrite them; requires matplotlib
python -m tools.docs --check   fail if a table differs from the registry or the sweep results
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np

import fastact
from fastact._specs import ACTIVATIONS, ELEMENTWISE
from tools.markdown import format_table, render_sections, write_sections
from tools.ulp import (
    HALF_PRECISION_ULP,
    LAYER_NORM_ULP,
    NORM_GRADIENT_ULP,
    RMS_NORM_ULP,
    ROW_BACKWARD_ULP,
    ROW_ULP,
    SPARSEMAX_ULP,
    WEIGHT_GRAD_ULP,
    get_default_parameters,
)

ROOT = Path(__file__).parents[1]
FUNCTIONS_PAGE, ACCURACY_PAGE = ROOT / "docs" / "functions.md", ROOT / "docs" / "accuracy.md"
ABSOLUTE_BOUND_TEMPLATE = (
    "Absolute error of {} · |x|, plus the rounding to a 16-bit dtype; never the wrong sign"
)


def format_function_table() -> str:
    rows = []
    for name, activation in ACTIVATIONS.items():
        parameters = [
            f"`{key}{'' if default is None else f'={default}'}` ({activation['domains'][key]})"
            for key, default in activation["parameters"].items()
        ]
        rows.append(
            [f"`{name}`", activation["formula"], ", ".join(parameters), activation["subgradient"]]
        )
    return format_table(
        ["Name", "Value", "Parameters", "Derivative at non-differentiable points"], rows
    )


def format_bound_table() -> str:
    rows = []
    ulp_bounded = {
        name: activation
        for name, activation in ACTIVATIONS.items()
        if not activation["value_tolerance"]
    }
    for field, label in (("value_ulp", "values"), ("grad_ulp", "`grad`")):
        exact_names = ", ".join(
            f"`{name}`" for name, activation in ulp_bounded.items() if not activation[field]
        )
        max_ulp = max(activation[field] for activation in ACTIVATIONS.values())
        rows.append([f"float32 and float64 {label}", f"{max_ulp} ULP; exact for {exact_names}"])
    zero_crossing_names = ", ".join(
        f"`{name}`" for name, activation in ACTIVATIONS.items() if activation["grad_crosses_zero"]
    )
    rows += [
        [
            f"`grad` of {zero_crossing_names}",
            "These cross zero, so the ULP is that of max(|f′(x)|, |f(x)/x|)",
        ],
        *(
            [
                f"`{name}`",
                f"It crosses zero, so the ULP is that of max(|f(x)|, |{term} · x|), and for "
                f"`grad` of max(|f′(x)|, |{term}|)",
            ]
            for name, activation in ACTIVATIONS.items()
            if (term := activation["linear_term"])
        ),
        [
            "`logaddexp`",
            f"{ELEMENTWISE['logaddexp']['value_ulp']} ULP of the larger of the result and "
            "the larger operand",
        ],
        [
            "`backward` and the gated units",
            "The value or derivative times the other operand: one additional rounding",
        ],
        ["float16 and bfloat16", f"{HALF_PRECISION_ULP} ULP"],
        *(
            [
                f"`{name}`",
                ABSOLUTE_BOUND_TEMPLATE.format(
                    np.format_float_scientific(
                        activation["value_tolerance"], trim="-", exp_digits=1
                    )
                ),
            ]
            for name, activation in ACTIVATIONS.items()
            if name not in ulp_bounded
        ),
        [
            "`softmax`, `log_softmax`",
            f"({ROW_ULP} + d) ULP at any row length; d is the row maximum minus the element, or "
            "for the largest element in `log_softmax`, minus the second-largest element",
        ],
        [
            "`logsumexp`",
            f"({ROW_ULP} + d) ULP of the larger of the result and the row maximum; d is the row "
            "maximum minus the second-largest element, at most 100",
        ],
        [
            "`backward` of these three",
            f"({ROW_BACKWARD_ULP} + d) ULP of the sum of the magnitudes of its terms; with a "
            "one-hot `dy`, of the element itself, including at the row maximum",
        ],
        [
            "`logsumexp` with `b`",
            f"{ROW_ULP} ULP of the largest of the result, the row maximum, and "
            "c = Σ|terms| / |sum|; the bound of its `backward` is multiplied by c. If `b` is all "
            "ones, the bound without `b` applies",
        ],
        [
            "`ufuncs.logaddexp.reduce`, `.reduceat`, `.accumulate`",
            "The bound of `logsumexp` over the reduced elements, at any length",
        ],
        [
            "`sparsemax`",
            f"{SPARSEMAX_ULP} ULP of 1, and exactly 0 outside the support; its `backward`, "
            f"{ROW_BACKWARD_ULP} ULP of the sum of the magnitudes of its terms",
        ],
        ["`rms_norm`", f"{RMS_NORM_ULP} ULP, for every finite row"],
        [
            "`layer_norm`",
            f"{LAYER_NORM_ULP} ULP of the larger of |bias| and |weight| · (|n| + s), where n is "
            "the normalized x and s ≤ 1 its root mean square over the row; "
            "a constant row gives exactly `bias`",
        ],
        [
            "The norms' gradients",
            f"{NORM_GRADIENT_ULP} ULP of the sum of the magnitudes of their terms, over any number "
            "of rows",
        ],
        [
            "`prelu.weight_grad`",
            f"{WEIGHT_GRAD_ULP} ULP of the sum of the magnitudes of its terms, where a subnormal "
            "term counts as the smallest normal number",
        ],
    ]
    return format_table(["Result", "Error bound"], rows)


def format_sweep_table() -> str:
    max_errors = json.loads((ROOT / "tests" / "worst_inputs.json").read_text())
    isas = list(max_errors["relu"])

    def format_error(qualified_name: str, isa: str) -> str:
        if isa not in max_errors.get(qualified_name, {}):
            return "not swept"
        error, x, _ = max_errors[qualified_name][isa]
        return f"{error:.2f} at {np.float32(float.fromhex(x))!s}" if error > 0.5 else "≤ 0.5"

    qualified_names = [name + suffix for name in ACTIVATIONS for suffix in ("", ".grad")]
    return format_table(
        ["Function", *isas],
        [
            [f"`{qualified_name}`", *(format_error(qualified_name, isa) for isa in isas)]
            for qualified_name in qualified_names
        ],
    )


def draw_curves() -> None:
    import matplotlib.pyplot as plt

    x = np.linspace(-4, 7, 1101)
    row_count = math.ceil(len(fastact.activations) / 6)
    figure, subplots = plt.subplots(
        row_count, 6, figsize=(12, 1.7 * row_count), sharex=True, layout="constrained"
    )
    for subplot in subplots.flat[len(fastact.activations) :]:
        subplot.set_axis_off()
    for subplot, (name, function) in zip(subplots.flat, fastact.activations.items(), strict=False):
        parameters = get_default_parameters(name)
        for curve, line_style in ((function, "-"), (function.grad, "--")):
            y = curve(x, *parameters)
            y[1:][np.abs(np.diff(y)) > 0.15] = np.nan  # break the line at discontinuities
            subplot.plot(x, y, line_style, linewidth=1.5)
        y_limits = (-2, 6.5) if name == "relu6" else (-2, 3)
        subplot.set(title=name, ylim=y_limits)
        subplot.grid(alpha=0.3)
    figure.legend(["value", "derivative"], loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs" / "curves.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    pages = {
        FUNCTIONS_PAGE: {"functions": format_function_table()},
        ACCURACY_PAGE: {"bounds": format_bound_table(), "sweep": format_sweep_table()},
    }
    if parser.parse_args().check:
        stale_pages = [
            page.name
            for page, sections in pages.items()
            if render_sections(page, sections) != page.read_text("utf-8")
        ]
        sys.exit(
            f"{' and '.join(stale_pages)}: stale; run python -m tools.docs" if stale_pages else 0
        )
    for page, sections in pages.items():
        write_sections(page, sections)
    draw_curves()


if __name__ == "__main__":
    main()
