"""The search for goodput: the highest load at which 90% of requests are in target and few wait for long."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

ATTAINMENT = 0.9
_MOST_KEPT_WAITING = 0.05
_MOST_REFUSED = 0.01
_STEP = 1.15
_FINEST = 1.04
_MAX_RUNS = 16


def score(summary: Mapping[str, float]) -> float:
    """The share in target, lowered so that it passes 90% only while few wait a minute or are refused.

    A conversation that waits for minutes sends few requests, so the share alone would hide it.
    """
    excess = max(summary["over_a_minute"] / _MOST_KEPT_WAITING, summary["refused"] / _MOST_REFUSED)
    return max(0.0, min(summary["attainment"], 1 - (1 - ATTAINMENT) * excess))


def find_goodput(
    attainment_at: Callable[[float], float], start: float, *, whole: bool, enough: float = math.inf
) -> float:
    """Step away from `start` until 90% is crossed, narrow the gap, and interpolate.

    `whole` keeps loads to whole numbers. A load of `enough` or more that reaches 90% ends the search.
    The result is 0 if no load that was tried reaches it.
    """
    tried: dict[float, float] = {}
    load, step = start, _STEP
    for _ in range(_MAX_RUNS):
        load = max(1, round(load)) if whole else float(f"{load:.3g}")
        if load in tried:
            break
        tried[load] = attainment_at(load)
        if gap := _crossing(tried):
            low, high = gap
            # A gentle slope interpolates well. A cliff does not.
            if high / low <= _FINEST or (high / low <= 1.2 and tried[low] - tried[high] < 0.06):
                break
            load = math.sqrt(low * high)
        elif load >= enough and tried[load] >= ATTAINMENT:
            break
        else:
            least = 1 if whole else 0
            load = (
                max(load * step, load + least)
                if tried[load] >= ATTAINMENT
                else min(load / step, load - least)
            )
            step = step**1.4 if len(tried) > 1 else step
    if not (gap := _crossing(tried)):
        return max((load for load, attained in tried.items() if attained >= ATTAINMENT), default=0.0)
    low, high = gap
    return low + (high - low) * (tried[low] - ATTAINMENT) / (tried[low] - tried[high])


def _crossing(tried: dict[float, float]) -> tuple[float, float] | None:
    gaps = [(low, high) for low, high in pairwise(sorted(tried)) if tried[low] >= ATTAINMENT > tried[high]]
    return gaps[-1] if gaps else None
