"""Times calls in interleaved rounds."""

import statistics
import time
import timeit
from collections.abc import Callable, Hashable, Mapping
from typing import Any


def time_interleaved[Key: Hashable](
    benchmark: Any,
    calls: Mapping[Key, Callable[[], object]],
    round_count: int = 9,
    round_seconds: float = 0.004,
    cooldown_seconds: float = 0,
) -> dict[Key, float]:
    """Returns the seconds per call for each of `calls`, from its fastest round.

    pytest-benchmark times the first call, and the others run between its rounds.
    `cooldown_seconds` lets the previous library's idle threads stop spinning.
    """
    batches = {}
    for key, call in calls.items():
        timer = timeit.Timer(call)
        call_seconds = min(timer.repeat(2, 1))
        batches[key] = timer, max(1, round(round_seconds / call_seconds))
    first_key, *other_keys = calls
    min_seconds = dict.fromkeys(other_keys, float("inf"))

    def warm_up(key: Key) -> None:
        time.sleep(cooldown_seconds)
        calls[key]()

    def time_other_calls() -> None:
        for key in other_keys:
            warm_up(key)
            timer, call_count = batches[key]
            min_seconds[key] = min(min_seconds[key], timer.timeit(call_count) / call_count)
        warm_up(first_key)

    timer, call_count = batches[first_key]
    benchmark.pedantic(lambda: timer.timeit(call_count), setup=time_other_calls, rounds=round_count)
    return {first_key: benchmark.stats.stats.min / call_count, **min_seconds}


def compare_with_baseline(
    benchmark: Any,
    case: str,
    baseline: str,
    *calls: Callable[[], object],
    record_type: str = "call",
) -> None:
    """Times and records `calls`: fastact's call, then the baseline's."""
    seconds = list(time_interleaved(benchmark, dict(enumerate(calls)), round_count=25).values())
    benchmark.extra_info.update(
        record_type=record_type, case=case, baseline=baseline, seconds=seconds
    )


def time_paired(
    benchmark: Any,
    fastact_call: Callable[[], object],
    baseline_call: Callable[[], object],
    total_seconds: float,
) -> list[float]:
    """Times long calls whose difference is smaller than the drift in the machine's speed.

    Returns [fastact's seconds, the baseline's median seconds]. fastact's time is the baseline's
    multiplied by the median ratio of adjacent calls.
    """
    rounds: list[list[float]] = []

    def run_round() -> None:
        rounds.append(
            [
                timeit.timeit(call, number=1)
                for call in (fastact_call, baseline_call, baseline_call, fastact_call)
            ]
        )

    run_round()
    benchmark.pedantic(run_round, rounds=max(7, round(total_seconds / sum(rounds.pop()))))
    ratio = statistics.median((a + d) / (b + c) for a, b, c, d in rounds)
    baseline_seconds = statistics.median((b + c) / 2 for _, b, c, _ in rounds)
    return [baseline_seconds * ratio, baseline_seconds]
