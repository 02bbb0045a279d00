"""Inspect the NEON inner loops and estimate their cycles, for docs/benchmarks.md.

python -m tools.neon_estimate [--cc aarch64-linux-gnu-gcc] [--mca llvm-mca-22] [--check]
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tools.markdown import format_table, render_sections, write_sections

ROOT = Path(__file__).parents[1]
DOC_PATH = ROOT / "docs" / "benchmarks.md"
CPU, ELEMENTS_PER_ITERATION, ITERATION_COUNT = "neoverse-v2", 16, 200
KERNELS = ["relu", "hardswish", "silu", "sigmoid", "hyperbolic_tangent", "gelu", "gelu_tanh"]
KERNELS += ["gelu_poly", "softplus", "mish", "elu", "silu_grad", "gelu_grad"]
FAMILIES = ["rectifier", "logistic", "saturating", "softplus", "exponential", "gelu"]
# The kernel loop specialized for an unfused float32 call, so that only one path is compiled.
PROBE = """
void probe_{0}(char *x, char *out, ptrdiff_t count, const real *parameters) {{
    kernel_args args = {{
        .operand[FA_X].data = x, .operand[FA_OUT].data = out, .parameter = {{*parameters}}}};
    const kernel_traits traits = {{
        .op = {0}_op, .fast_path = {0}_shortcut, .next_fast_path = {0}_next_shortcut,
        .unchecked_range = {0}_range}};
    run_kernel_loop(&args, count, traits, 0);
}}
"""
# The flags of setup.py that affect GCC's code generation.
FLAGS = (
    "-O3 -ffp-contract=off -fno-math-errno -fschedule-insns -fsched-pressure "
    "--param=sched-pressure-algorithm=2 -fno-tree-loop-distribute-patterns"
)


def extract_hot_loop(assembly: str, name: str) -> list[str]:
    """Return the instructions of the first loop. Unlikely paths are laid out after it."""
    body = assembly.partition(f"probe_{name}:")[2].partition(".size")[0]
    lines = [line.strip() for line in body.splitlines()]
    for end, line in enumerate(lines):
        if (branch := re.match(r"(b\w*|cbn?z)\s.*(\.L\d+)$", line)) and f"{branch[2]}:" in lines[
            :end
        ]:
            loop = lines[lines.index(f"{branch[2]}:") : end + 1]
            return [line for line in loop if not line.startswith(".")]
    raise ValueError(f"found no loop in the assembly of probe_{name}")


def run_command(command: list[str], stdin: str) -> str:
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cc", default="aarch64-linux-gnu-gcc")
    parser.add_argument("--mca", default="llvm-mca-22")
    parser.add_argument("--check", action="store_true", help="fail if the table is stale")
    arguments = parser.parse_args()
    source = "".join(f'#include "activations/{name}.h"\n' for name in FAMILIES)
    source += '#include "elementwise/kernels.c"\n' + "".join(map(PROBE.format, KERNELS))
    options = [*FLAGS.split(), "-DFA_ISA=neon", "-DFA_BITS=32", f"-I{ROOT / 'src_c'}"]
    options += ["-DFA_FAMILY=gelu", *(f"-DFA_BUILDS_{name}=~,KEEP" for name in FAMILIES)]
    assembly = run_command([arguments.cc, *options, "-S", "-xc", "-", "-o", "-"], source)
    rows = []
    for name in KERNELS:
        loop = extract_hot_loop(assembly, name)
        mca = [arguments.mca, "-mtriple=aarch64", f"-mcpu={CPU}", f"-iterations={ITERATION_COUNT}"]
        cycle_count = int(
            re.findall(r"Total Cycles:\s+(\d+)", run_command(mca, "\n".join(loop)))[0]
        )
        stack_access_count = sum("[sp" in line for line in loop)
        scalar_count = sum(bool(re.match(r"f(?!mov)\w+\s+[sd]\d|bl\s", line)) for line in loop)
        label = name.replace("hyperbolic_tangent", "tanh").replace("_grad", ".grad")
        rows.append(
            [
                f"`{label}`",
                len(loop),
                stack_access_count,
                scalar_count,
                f"{cycle_count / ITERATION_COUNT / ELEMENTS_PER_ITERATION:.2f}",
            ]
        )
    header = ["Kernel", "Instructions", "Stack accesses", "Scalar arithmetic or calls"]
    text = format_table([*header, "Estimated cycles per element"], rows)
    print(text)
    if not arguments.check:
        write_sections(DOC_PATH, {"neon": text})
    elif render_sections(DOC_PATH, {"neon": text}) != DOC_PATH.read_text("utf-8"):
        sys.exit(f"{DOC_PATH.name} is stale: run python -m tools.neon_estimate")


if __name__ == "__main__":
    main()
