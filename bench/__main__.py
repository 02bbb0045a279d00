"""Compare fastact with NumPy/SciPy, PyTorch, ONNX Runtime, OpenVINO, JAX and LiteRT.

python -m bench                    one thread: time, ratio and error for every benchmark case
python -m bench -k "1M and silu"   only the matching benchmark cases
python -m bench --publish          every suite; rewrites the tables and charts in docs/
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import fastact
from bench import report

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "build" / "bench"
AVX2_ENVIRONMENT = {
    "FASTACT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
# Each suite runs in a separate process, because the baselines read the environment at import.
# Suite name -> (test file, thread count, environment variables).
SUITES: dict[str, tuple[str, int | None, dict[str, str]]] = {
    "peers": ("test_baselines.py", 1, {}),
    "threads": ("test_baselines.py", 2, {}),
    "avx2": ("test_baselines.py", 1, AVX2_ENVIRONMENT),
    "corners": ("test_corner_cases.py", 1, {}),
    "calls": ("test_calls.py", 1, {}),
    "blas": ("test_threads.py", None, {}),
    "models": ("test_models.py", None, {}),
    "pytorch": ("test_pytorch.py", None, {}),
}


def run_suite(suite: str, selection: str) -> None:
    test_file, thread_count, suite_environment = SUITES[suite]
    environment = os.environ | suite_environment | {"FASTACT_BENCH_SUITE": suite}
    if thread_count:
        environment |= dict.fromkeys(["FASTACT_NUM_THREADS", "OMP_NUM_THREADS"], str(thread_count))
    command = [sys.executable, "-m", "pytest", f"bench/{test_file}", "-k", selection, "--tb=short"]
    command += ["-qq", "--benchmark-quiet", f"--benchmark-json={RESULTS_DIRECTORY / suite}.json"]
    command += ["-W", "ignore:Not saving anything"]  # pytest-benchmark's warning for no case
    (RESULTS_DIRECTORY / f"{suite}.json").write_text("")  # which it then leaves as it is
    # 5 is pytest's exit code when no test is selected.
    if subprocess.run(command, cwd=ROOT, env=environment).returncode not in (0, 5):
        sys.exit(f"the {suite} suite failed")


def load_records(suite: str) -> list[dict[str, Any]]:
    text = (RESULTS_DIRECTORY / f"{suite}.json").read_text()
    return [benchmark["extra_info"] for benchmark in json.loads(text)["benchmarks"]] if text else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("-k", default="", help="a pytest expression that selects benchmark cases")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    available_suites = [s for s in SUITES if s != "avx2" or fastact.info()["isa"] == "avx512"]
    if unknown_suites := set(arguments.suites) - set(available_suites):
        parser.error(
            f"suites must be among {available_suites} on this machine, got {sorted(unknown_suites)}"
        )
    if arguments.publish and (arguments.suites or arguments.k):
        parser.error(
            "--publish runs every benchmark case, so it takes no suites or -k; "
            f"got suites={arguments.suites}, -k={arguments.k!r}"
        )
    suites = available_suites if arguments.publish else arguments.suites or ["peers"]

    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        run_suite(suite, arguments.k)
    records = [record for suite in suites for record in load_records(suite)]
    if arguments.publish:
        report.publish_results(records, ROOT)
    print(report.format_summary(records) if arguments.publish else report.format_report(records))


if __name__ == "__main__":
    main()
