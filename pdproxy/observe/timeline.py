"""The last ten minutes of traffic, as one tally for each pool and each step of five seconds."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pdproxy.observe.tally import Tally, percentile, total, total_of_pools

STEP_S = 5.0
KEPT_STEPS = 120
KEPT_S = int(KEPT_STEPS * STEP_S)
_SUMMARY_STEPS = 60
_RATE_STEPS = 4
_LATELY_STEPS = 6

Step = dict[str, Tally]
"""By pool. Requests that reached no pool are under the empty name."""


def step_at(time: float) -> int:
    return int(time // STEP_S)


class Timeline:
    def __init__(self) -> None:
        self._sums: dict[int, Step] = {}

    def add(self, at: float, pools: Step) -> None:
        """Count requests that ended at this time."""
        number = step_at(at)
        if number not in self._sums:
            self._sums = {each: step for each, step in self._sums.items() if each >= number - KEPT_STEPS}
        step = self._sums.setdefault(number, {})
        for pool, tally in pools.items():
            step.setdefault(pool, Tally()).add(tally)

    def lately(self, now: float) -> Step:
        """The last 30 seconds in which requests ended, if that was within the last 5 minutes.

        So a quiet fleet whose latest requests failed does not look well 30 seconds later.
        """
        newest = max(
            (number for number, step in self._sums.items() if any(each.requests for each in step.values())),
            default=0,
        )
        if newest < step_at(now) - _SUMMARY_STEPS:
            return {}
        return self._last(_LATELY_STEPS, newest * STEP_S)

    def last(self, seconds: float, now: float) -> Step:
        return self._last(step_at(now) - step_at(now - seconds), now)

    def describe(self, now: float, uptime_s: float) -> dict[str, Any]:
        """`uptime_s` is that of the oldest replica. Nothing is known of the time before it started."""
        current = step_at(now)
        began = min([now - uptime_s, *(number * STEP_S + STEP_S for number in self._sums)])
        pools = self._last(_SUMMARY_STEPS, now)
        latest = total(self._last(_RATE_STEPS, now).values())
        seconds = max(1.0, now - max(began, (current - _RATE_STEPS) * STEP_S))
        numbers = range(max(step_at(began), current - KEPT_STEPS), current) or [current]
        steps = [total_of_pools(self._sums.get(number, {}).values()) for number in numbers]
        lengths = [max(1.0, min(now, (each + 1) * STEP_S) - max(began, each * STEP_S)) for each in numbers]
        timed = list(zip(steps, lengths, strict=True))
        return {
            "summary": {
                **total_of_pools(pools.values()).describe(),
                "requests_per_s": latest.requests / seconds,
                "output_tokens_per_s": max(0, latest.output_tokens) / seconds,
                "misses": total(pools.values()).misses_by_tenant(),
            },
            "pools": {name: total_of_pools([tally]).describe() for name, tally in pools.items() if name},
            "history": {
                "step_s": STEP_S,
                "requests_per_s": [step.requests / length for step, length in timed],
                "failures_per_s": [step.failed / length for step, length in timed],
                "output_tokens_per_s": [max(0, step.output_tokens) / length for step, length in timed],
                "ttft_p90_s": [percentile(step.ttft, 90) for step in steps],
                "tpot_p90_s": [percentile(step.tpot, 90) for step in steps],
                "hit_ratio": [step.hit_ratio for step in steps],
                "misses": [step.misses_by_cause() for step in steps],
                "ended_s_ago": max(0.0, now - (numbers[-1] + 1) * STEP_S),
            },
        }

    def _last(self, count: int, now: float) -> Step:
        first = step_at(now) - count
        return _by_pool(step for number, step in self._sums.items() if number >= first)


def _by_pool(steps: Iterable[Step]) -> Step:
    tallies: defaultdict[str, list[Tally]] = defaultdict(list)
    for step in steps:
        for pool, tally in step.items():
            tallies[pool].append(tally)
    return {pool: total(each) for pool, each in tallies.items()}
