"""Formats benchmark records as tables."""

import math
import os
import platform
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import packages_distributions, version
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import fastact
from bench.cases import NON_GEOMEAN_FUNCTIONS
from tools.markdown import format_table, write_sections

Record = dict[str, Any]
SLOWDOWN_THRESHOLD = 1.5


def filter_records(records: list[Record], record_type: str) -> list[Record]:
    return [record for record in records if record.get("record_type") == record_type]


def group_cases(records: list[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for case in filter_records(records, "case"):
        groups[case["group"]].append(case)
    return groups


def compute_speedup(case: Record) -> float:
    """Returns the fastest baseline's time divided by fastact's, or NaN if there is no baseline."""
    baseline_seconds = [
        elapsed for name, elapsed in case["seconds"].items() if name not in ("fastact", "copy")
    ]
    return float(min(baseline_seconds, default=math.nan) / case["seconds"]["fastact"])


def compute_geomean_speedup(cases: list[Record]) -> float:
    included_cases = [
        case
        for case in cases
        if case["function"] not in NON_GEOMEAN_FUNCTIONS or "backward" in case["group"]
    ]
    ratios = [
        compute_speedup(case) for case in included_cases if not math.isnan(compute_speedup(case))
    ]
    return geometric_mean(ratios) if ratios else math.nan


def format_ratio(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}x"


def format_summary(records: list[Record]) -> str:
    rows = []
    for group, cases in group_cases(records).items():
        slowest_case = min(
            cases,
            key=lambda case: (
                math.inf if math.isnan(compute_speedup(case)) else compute_speedup(case)
            ),
        )
        rows.append(
            [
                group,
                format_ratio(compute_geomean_speedup(cases)),
                f"{format_ratio(compute_speedup(slowest_case))} {slowest_case['function']}",
            ]
        )
    return format_table(["Group", "Mean ratio", "Lowest ratio"], rows)


def format_distribution_table(records: list[Record]) -> str:
    """Formats the ratios of the 64K benchmark cases for each input distribution."""
    groups = {
        cases[0]["distribution"]: cases
        for name, cases in group_cases(records).items()
        if name in ("64K", f"{cases[0]['distribution']}, 64K")
    }
    ratios: dict[str, dict[str, str]] = defaultdict(dict)
    for distribution, cases in groups.items():
        for case in cases:
            ratios[case["function"]][distribution] = format_ratio(compute_speedup(case))
    rows = [
        [f"`{name}`", *(row.get(distribution, "") for distribution in groups)]
        for name, row in ratios.items()
    ]
    return format_table(["Function", *groups], rows)


def format_case_tables(records: list[Record]) -> str:
    parts = []
    for group, cases in group_cases(records).items():
        libraries = {name for case in cases for name in case["errors"]}
        names = ["fastact", *sorted(libraries - {"fastact"})]
        rows = []
        for case in cases:
            nanoseconds = {
                name: elapsed / math.prod(case["shape"]) * 1e9
                for name, elapsed in case["seconds"].items()
            }
            columns = [
                f"{nanoseconds[name]:.3f} ({case['errors'][name]:.2g})"
                if name in nanoseconds
                else ""
                for name in names
            ]
            slower_marker = " **slower**" if compute_speedup(case) < 1 else ""
            shape = "×".join(map(str, case["shape"]))
            rows.append(
                [
                    case["function"],
                    shape,
                    format_ratio(compute_speedup(case)) + slower_marker,
                    *columns,
                    f"{nanoseconds['copy']:.3f}",
                ]
            )
        skip_notes = "".join(
            f"\n\nSkipped {name}: {reason}." for name, reason in cases[0]["skipped"].items()
        )
        header = ["Function", "Shape", "Ratio", *names, "Copy"]
        parts.append(f"### {group}\n\n{format_table(header, rows)}{skip_notes}")
    return "\n\n".join(parts)


def format_interface_table(records: list[Record]) -> str:
    times_by_function = {
        record["function"]: record["nanoseconds"]["contiguous"]
        for record in filter_records(records, "corners")
    }
    most_complete_first = sorted(times_by_function.values(), key=len, reverse=True)
    names = [
        *{
            name: None
            for interface_times in most_complete_first
            for name in interface_times
            if name != "copy in place"
        }
    ]
    rows = [
        [
            function,
            *(f"{interface_times[name]:.3f}" if name in interface_times else "" for name in names),
        ]
        for function, interface_times in times_by_function.items()
    ]
    return format_table(["Function", *names], rows)


def format_corner_case_table(records: list[Record]) -> str:
    slowdowns = defaultdict(list)
    for record in filter_records(records, "corners"):
        contiguous_times = record["nanoseconds"]["contiguous"]
        for label, interface_times in record["nanoseconds"].items():
            for interface in sorted(interface_times.keys() - {"copy", "copy in place"}):
                copy_time = interface_times["copy in place" if interface == "in place" else "copy"]
                slowdown = interface_times[interface] / max(contiguous_times[interface], copy_time)
                slowdowns[label].append((slowdown, record["function"], interface))
    rows = []
    for label, cases in slowdowns.items():
        if label != "contiguous":
            cases.sort(reverse=True)
            slow_cases = [case for case in cases if case[0] > SLOWDOWN_THRESHOLD]
            by_interface = defaultdict(list)
            for slowdown, function, interface in slow_cases:
                by_interface[interface].append(f"{function} {slowdown:.1f}")
            description = "; ".join(
                f"**{interface}**: {', '.join(items)}" for interface, items in by_interface.items()
            )
            counts = f"{len(slow_cases)} of {len(cases)}"
            rows.append(
                [
                    label,
                    format_ratio(cases[len(cases) // 2][0]),
                    format_ratio(cases[0][0]),
                    counts,
                    description,
                ]
            )
    header = ["Input", "Median", "Maximum", f"Over {SLOWDOWN_THRESHOLD}x"]
    details = "\n".join(f"- {row[0]}: {row[-1]}" for row in rows if row[-1])
    return (
        f"{format_table(header, [row[:-1] for row in rows])}\n\n"
        f"<details><summary>Benchmark cases over {SLOWDOWN_THRESHOLD}x</summary>\n\n"
        f"{details}\n\n</details>"
    )


def make_pair_formatter(
    record_type: str, fastact_key: str, baseline_key: str, header: list[str]
) -> Callable[[list[Record]], str]:
    """Returns a formatter for records that time two implementations. `header` names the unit."""

    def format_records(records: list[Record]) -> str:
        rows = []
        for record in filter_records(records, record_type):
            pair = record.get("nanoseconds") or {
                key: seconds * 1e3 for key, seconds in record["seconds"].items()
            }
            label = record.get("case") or record["function"]
            rows.append(
                [
                    label,
                    f"{pair[fastact_key]:.4g}",
                    f"{pair[baseline_key]:.4g}",
                    format_ratio(pair[baseline_key] / pair[fastact_key]),
                ]
            )
        return format_table([*header, "Ratio"], rows)

    return format_records


def format_model_table(records: list[Record]) -> str:
    rows = []
    for record in filter_records(records, "model"):
        fastact_time, *baseline_times = (
            record["seconds"][name] for name in ("fastact", "NumPy", "PyTorch")
        )
        columns = [
            f"{elapsed * 1e3:.0f} ({format_ratio(elapsed / fastact_time)})"
            for elapsed in baseline_times
        ]
        rows.append([record["case"], f"{fastact_time * 1e3:.0f}", *columns])
    return format_table(["Model", "fastact, ms", "NumPy formulas, ms", "PyTorch eager, ms"], rows)


def format_overhead_table(records: list[Record]) -> str:
    (record,) = filter_records(records, "overhead")
    return format_table(
        ["Call", "ns"],
        [[label, f"{seconds * 1e9:,.0f}"] for label, seconds in record["seconds"].items()],
    )


def format_growth_table(records: list[Record]) -> str:
    rows = [
        [
            record["function"],
            f"{record['millions']}M",
            *(f"{elapsed:.3f}" for elapsed in record["nanoseconds"].values()),
            f"{record['peak']:.3f}",
        ]
        for record in sorted(
            filter_records(records, "growth"), key=lambda record: record["function"]
        )
    ]
    return format_table(
        ["Function", "Elements", "ns", "Allocating copy, ns", "Allocated / input"], rows
    )


def make_call_formatter(record_type: str) -> Callable[[list[Record]], str]:
    def format_records(records: list[Record]) -> str:
        rows = []
        for record in filter_records(records, record_type):
            fastact_time, baseline_time = (elapsed * 1e6 for elapsed in record["seconds"])
            columns = [
                f"{fastact_time:.4g}",
                record["baseline"],
                f"{baseline_time:.4g}",
                format_ratio(baseline_time / fastact_time),
            ]
            rows.append([record["case"], *columns])
        return format_table(["Call", "µs", "Baseline", "µs", "Ratio"], rows)

    return format_records


def format_page_fault_table(records: list[Record]) -> str:
    (record,) = filter_records(records, "faults")
    counts = record["counts"]
    return format_table(["", *counts], [["Page faults", *(f"{n:.0f}" for n in counts.values())]])


def format_module_table(records: list[Record]) -> str:
    rows = []
    for record in filter_records(records, "module"):
        columns = [
            format_ratio(speedup) + f" at {size:,}" * (column % 2 == 0)
            for column, (size, speedup) in enumerate(record["ratios"])
        ]
        rows.append([record["case"], *columns, "", ""][:5])
    return format_table(["Module", "Forward", "At 1M", "With a backward pass", "At 1M"], rows)


def format_patched_model_table(records: list[Record]) -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    for record in sorted(
        filter_records(records, "patched"), key=lambda record: record["thread_count"]
    ):
        fastact_time, baseline_time = record["seconds"]
        rows[record["case"]] += [
            f"{baseline_time * 1e3:.1f}",
            format_ratio(baseline_time / fastact_time),
        ]
    header = ["Model", "One thread, ms", "Speedup", "Two threads, ms", "Speedup"]
    return format_table(header, [[case, *columns, "", ""][:5] for case, columns in rows.items()])


# The sections of each page. All other sections are in performance.md.
SECTIONS_BY_PAGE = {
    "benchmarks.md": [
        "cases",
        "interfaces",
        "corners",
        "growth",
        "modules",
        "overhead",
        "calls",
        "faults",
        "scalar",
    ],
    "pytorch.md": ["tensors", "patched"],
}
# Section marker -> (record type, formatter).
SECTIONS: dict[str, tuple[str, Callable[[list[Record]], str]]] = {
    "cases": ("case", format_case_tables),
    "summary": ("case", format_summary),
    "values": ("case", format_distribution_table),
    "interfaces": ("corners", format_interface_table),
    "corners": ("corners", format_corner_case_table),
    "overhead": ("overhead", format_overhead_table),
    "growth": ("growth", format_growth_table),
    "scalar": (
        "scalar",
        make_pair_formatter(
            "scalar", "fastact", "libm", ["Function", "Scalar, ns", "libm loop, ns"]
        ),
    ),
    "threads": (
        "threads",
        make_pair_formatter("threads", "default", "one", ["Case", "Default, ms", "One thread, ms"]),
    ),
    "models": ("model", format_model_table),
    "calls": ("call", make_call_formatter("call")),
    "faults": ("faults", format_page_fault_table),
    "tensors": ("tensor", make_call_formatter("tensor")),
    "modules": ("module", format_module_table),
    "patched": ("patched", format_patched_model_table),
}


def format_sections(records: list[Record]) -> dict[str, str]:
    return {
        name: formatter(records)
        for name, (record_type, formatter) in SECTIONS.items()
        if filter_records(records, record_type)
    }


def format_report(records: list[Record]) -> str:
    legend = "Times are ns per element, with the maximum error in ULP in parentheses."
    return "\n\n".join([legend, *format_sections(records).values()])


def describe_machine() -> str:
    from cpuinfo import get_cpu_info

    cpu, installed = get_cpu_info(), packages_distributions()
    modules = ["numpy", "scipy", "torch", "onnxruntime", "openvino", "jax", "ai_edge_litert"]
    versions = ", ".join(f"{name} {version(name)}" for name in modules if name in installed)
    model = f" (family {cpu['family']}, model {cpu['model']})" if "family" in cpu else ""
    return (
        f"{cpu.get('brand_raw', platform.machine())}{model}, {os.cpu_count()} cores, "
        f"{fastact.info()['isa']} backend; {platform.system()}, "
        f"Python {platform.python_version()}; {versions}."
    )


def publish_results(records: list[Record], root: Path) -> None:
    from bench import accuracy, charts

    write_sections(root / "docs" / "accuracy.md", {"peers": accuracy.format_baseline_error_table()})
    remaining_sections = format_sections(records) | {"machine": describe_machine()}
    for page, names in SECTIONS_BY_PAGE.items():
        write_sections(root / "docs" / page, {name: remaining_sections.pop(name) for name in names})
    write_sections(root / "docs" / "performance.md", remaining_sections)
    groups = group_cases(records)
    sizes = ["200", "5K", "64K", "1M", "16M"]
    row = [
        "Mean speedup over the fastest baseline",
        *(f"{compute_geomean_speedup(groups[size]):.1f}x" for size in sizes),
    ]
    write_sections(root / "README.md", {"headline": format_table(["Elements", *sizes], [row])})
    charts.plot_throughput([groups[size] for size in sizes], root / "docs" / "throughput.png")
    charts.plot_throughput_vs_error(groups["64K"], root / "docs" / "speed-error.png")
