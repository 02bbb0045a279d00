"""The charts of docs/performance.md."""

import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from bench.accuracy import compute_sampled_errors
from bench.cases import GEOMEAN_FUNCTIONS

STYLES: dict[str, dict[str, Any]] = {
    "fastact": {"color": "#d55e00", "marker": "o", "linewidth": 2.6, "zorder": 3},
    "NumPy": {"color": "#0072b2", "marker": "s"},
    "PyTorch": {"color": "#009e73", "marker": "^"},
    "ONNX Runtime": {"color": "#555555", "marker": "D"},
    "OpenVINO": {"color": "#56b4e9", "marker": "v"},
    "JAX": {"color": "#cc79a7", "marker": "P"},
    "LiteRT": {"color": "#e69f00", "marker": "X"},
}
MAX_PLOTTED_ERROR = (
    1e8  # larger errors, including NaN mismatches and infinities, are clamped to this
)


def _compute_throughput(case: dict[str, Any], library: str) -> float:
    return float(math.prod(case["shape"]) / case["seconds"][library] / 1e9)


def _save_figure(figure: Any, subplots: Any, path: Path) -> None:
    legend_handles: dict[str, Any] = {}
    for subplot in subplots.flat:
        subplot.grid(alpha=0.25)
        subplot.spines[["top", "right"]].set_visible(False)
        handles, labels = subplot.get_legend_handles_labels()
        legend_handles |= dict(zip(labels, handles, strict=True))
    figure.legend(
        legend_handles.values(), legend_handles, loc="outside upper center", ncols=7, frameon=False
    )
    figure.supylabel("billion float32 elements per second, one thread", fontsize=11)
    figure.savefig(path, dpi=100)


def plot_throughput(groups: list[list[dict[str, Any]]], path: Path) -> None:
    figure, subplots = plt.subplots(3, 3, figsize=(10, 7), sharex=True, layout="constrained")
    for subplot, function in zip(subplots.flat, GEOMEAN_FUNCTIONS, strict=True):
        cases = [case for group in groups for case in group if case["function"] == function]
        sizes = [math.prod(case["shape"]) for case in cases]
        for library, style in STYLES.items():
            if library in cases[0]["seconds"]:
                throughputs = [_compute_throughput(case, library) for case in cases]
                subplot.semilogx(sizes, throughputs, label=library, markersize=4, **style)
        subplot.set(title=function, ylim=(0, None))
        subplot.set_xticks(sizes, [case["group"] for case in cases])
        subplot.minorticks_off()
    figure.supxlabel("elements", fontsize=11)
    _save_figure(figure, subplots, path)


def plot_throughput_vs_error(cases: list[dict[str, Any]], path: Path) -> None:
    figure, subplots = plt.subplots(2, 4, figsize=(10, 5.2), sharex=True, layout="constrained")
    elementwise = [
        case for case in cases if case["function"] in set(GEOMEAN_FUNCTIONS) - {"softmax"}
    ]
    for subplot, case in zip(subplots.flat, elementwise, strict=True):
        errors = compute_sampled_errors(case["function"])
        for library, style in STYLES.items():
            if library in errors:
                error = min(errors[library]["all"], MAX_PLOTTED_ERROR)
                subplot.scatter(
                    error,
                    _compute_throughput(case, library),
                    55,
                    label=library,
                    **style | {"linewidth": 1},
                )
        subplot.set(title=case["function"], xscale="log", xlim=(0.3, 4 * MAX_PLOTTED_ERROR))
        subplot.set_ylim(0, 1.12 * max(_compute_throughput(case, library) for library in errors))
        subplot.set_xticks(
            [1, 100, 1e4, 1e6, MAX_PLOTTED_ERROR], ["1", "100", "10⁴", "10⁶", "≥10⁸"]
        )
        subplot.minorticks_off()
    figure.supxlabel("maximum error in ULP, over every 509th finite float32", fontsize=11)
    _save_figure(figure, subplots, path)
