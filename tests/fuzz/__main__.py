"""Run random calls in a child process, and report the first that fails, crashes or times out."""

import argparse
import faulthandler
import itertools
import multiprocessing
import sys
import time

from tests.fuzz.check import Case

CASE_TIMEOUT_SECONDS = 300


def check_cases(seed, case_indices, duration_seconds, current_index):
    faulthandler.enable()
    deadline = time.monotonic() + duration_seconds
    for case_index in case_indices:
        current_index.value = case_index
        faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
        Case(seed, case_index).check()
        if time.monotonic() > deadline:
            break
    faulthandler.cancel_dump_traceback_later()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only the case with this index")
    options = parser.parse_args()
    case_indices = itertools.count() if options.case is None else [options.case]
    context = multiprocessing.get_context("fork")
    current_index = context.RawValue("q")
    child = context.Process(
        target=check_cases, args=(options.seed, case_indices, options.seconds, current_index)
    )
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(
            f"exit code {child.exitcode} in --seed {options.seed} --case {current_index.value}:\n"
            f"{Case(options.seed, current_index.value)}"
        )
    print(f"no failures up to case {current_index.value}")


if __name__ == "__main__":
    main()
