"""The `fastact` command: prints the backend, sample values and a short benchmark."""

import argparse
import timeit
from collections.abc import Callable

import numpy as np

import fastact


def _measure_microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=20, repeat=10)) / 20 * 1e6


def _format_thread_count(thread_count: int) -> str:
    return f"{thread_count:3} {'thread ' if thread_count == 1 else 'threads'}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastact", description=__doc__)
    parser.add_argument("--version", action="version", version=fastact.__version__)
    parser.parse_args()

    info = fastact.info()
    thread_count = info["threads"]
    print(f"fastact {info['version']}")
    print(f"backend: {info['isa']} (available: {', '.join(info['available_isas'])})")
    print(f"threads: {thread_count} ({'OpenMP' if info['openmp'] else 'native'})\n")

    points = np.array([-4, -1.28, 0, 1, 4], np.float32)
    rows = {"x": points, "silu": fastact.silu(points), "silu.grad": fastact.silu.grad(points)}
    for label, values in rows.items():
        print(f"{label:10}" + "".join(f"{value:9.4f}" for value in values))

    x = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    numpy_time = _measure_microseconds(lambda: x / (1 + np.exp(-x)))
    print(f"\nsilu on {x.size:,} float32 values")
    print(f"  NumPy, x / (1 + exp(-x)) {_format_thread_count(1)} {numpy_time:8.0f} us")
    for count in sorted({1, thread_count}):
        fastact.set_num_threads(count)
        fastact_time = _measure_microseconds(lambda: fastact.silu(x))
        label, speedup = _format_thread_count(count), numpy_time / fastact_time
        print(f"  fastact.silu             {label} {fastact_time:8.0f} us  ({speedup:.1f}x)")


if __name__ == "__main__":
    main()
