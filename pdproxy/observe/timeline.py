"""The last ten minutes of traffic, as one tally for each pool and each step of five seconds.

Steps are numbered by the wall clock, so that the same number means the same five seconds on every replica.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pdproxy.observe.tally import Tally, percentile, total, total_of_pools

STEP_S = 5.0
KEPT_STEPS = 120
_SUMMARY_STEPS = 60
_RATE_STEPS = 4
_LATELY_STEPS = 6

Step = dict[str, Tally]
"""By pool. Requests that reached no pool are under the empty name."""
Steps = dict[int, Step]


def step_at(wall_time: float) -> int:
    return int(wall_time // STEP_S)


def without_old(steps: Steps, current: int) -> Steps:
    return {number: step for number, step in steps.items() if number >= current - KEPT_STEPS}


class FleetTimeline:
    """The sum of several replicas' steps. It remembers them, so that each step is sent and added once."""

    def __init__(self) -> None:
        self._by_replica: dict[str, Steps] = {}
        self._sums: Steps = {}

    def newest_known(self) -> dict[str, int]:
        """For each replica, the step from which to send. That step may have been unfinished."""
        return {replica: max(steps) for replica, steps in self._by_replica.items() if steps}

    async def update(self, news: Mapping[str, Steps], current: int) -> None:
        """Take in the replicas' latest steps, and forget the replicas that are not among them."""
        changed = {number for steps in news.values() for number in steps}
        for replica in self._by_replica.keys() - news.keys():
            changed.update(self._by_replica[replica])
        by_replica = {
            replica: without_old(self._by_replica.get(replica, {}) | steps, current)
            for replica, steps in news.items()
        }
        sums = dict(self._sums)
        for number in changed:
            sums[number] = _by_pool(steps[number] for steps in by_replica.values() if number in steps)
            await asyncio.sleep(0)
        self._by_replica, self._sums = by_replica, without_old(sums, current)

    def lately(self, now: float) -> Step:
        """The last 30 seconds in which requests ended, if that was within the last 5 minutes.

        So a quiet fleet whose latest requests failed does not look well 30 seconds later.
        """
        newest = max((number for number, step in self._sums.items() if step), default=0)
        if newest < step_at(now) - _SUMMARY_STEPS:
            return {}
        return self._last(_LATELY_STEPS, newest * STEP_S)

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
                "output_tokens_per_s": latest.output_tokens_per_s(seconds),
            },
            "pools": {name: total_of_pools([tally]).describe() for name, tally in pools.items() if name},
            "history": {
                "step_s": STEP_S,
                "requests_per_s": [step.requests / length for step, length in timed],
                "failures_per_s": [step.failed / length for step, length in timed],
                "output_tokens_per_s": [step.output_tokens_per_s(length) for step, length in timed],
                "ttft_p90_s": [percentile(step.ttft, 90) for step in steps],
                "tpot_p90_s": [percentile(step.tpot, 90) for step in steps],
                "hit_ratio": [step.hit_ratio for step in steps],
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
