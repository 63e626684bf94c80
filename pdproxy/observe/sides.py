"""A pool's groups, or the pools and the old router, side by side."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pdproxy.flow.record import OLD_ROUTER
from pdproxy.observe.tally import Tally, total_of_pools

ENOUGH_BATCHES = 20
"""A side's mean can be judged once its requests come from this many batches of conversations."""
_ERRORS_FOR_95_PERCENT = 2.1

State = dict[str, Any]


def side_of(pool: str, group: str) -> str:
    return f"{pool}\n{group}"


def compare(state: State, tallies: Mapping[str, Tally], seconds: float) -> dict[str, Any] | None:
    """None if there is nothing to compare. The first side is the one that the others are measured against."""
    servers = Counter(
        (each["pool"], each["group"]) for each in state["endpoints"] if not (each["rank"] or each["draining"])
    )
    groups_in = Counter(pool for pool, _ in servers)
    old_router = state["old_router"]
    sides: dict[tuple[str, str], int | None] = {(OLD_ROUTER, ""): old_router["servers"]} if old_router else {}
    sides |= {side: count for side, count in servers.most_common() if old_router or groups_in[side[0]] > 1}
    if not sides:
        return None
    rows, notes = [], []
    firsts: dict[str, tuple[str, Tally]] = {}
    for (pool, group), count in sides.items():
        name = "old router" if pool == OLD_ROUTER else f"pool {pool}" + (f", group {group}" if group else "")
        tally = total_of_pools([tallies.get(side_of(pool, group), Tally())])
        members = (each for each in state["endpoints"] if (each["pool"], each["group"]) == (pool, group))
        versions = sorted({each["version"] for each in members} - {""})
        rows.append(
            {
                "name": name,
                "pool": pool,
                "group": group,
                "versions": versions,
                **_figures(tally, count, seconds),
            }
        )
        first = firsts.setdefault("" if old_router else pool, (name, tally))
        if first[0] != name:
            notes.append(_note(name, tally, *first))
    return {"seconds": seconds, "sides": rows, "notes": notes}


def _figures(tally: Tally, servers: int | None, seconds: float) -> dict[str, Any]:
    answered, requests = tally.answered, sum(tally.batch_requests.values())
    return tally.describe() | {
        "servers": servers,
        "failed_attempts": tally.failed_attempts,
        "requests_per_server_s": servers and answered / servers / seconds,
        "output_tokens_per_server_s": servers and tally.output_tokens / servers / seconds,
        "wait_mean_s": sum(tally.batch_wait_s.values()) / requests if requests else None,
    }


def _note(name: str, tally: Tally, other_name: str, other: Tally) -> str:
    counts = len(tally.batch_requests), len(other.batch_requests)
    if min(counts) < ENOUGH_BATCHES:
        return (
            f"There is not enough traffic to tell {name} from {other_name}. Each needs requests from about "
            f"{ENOUGH_BATCHES} conversations, and they have had about {counts[0]} and {counts[1]}."
        )
    (mean_s, error_s), (other_mean_s, other_error_s) = _mean(tally), _mean(other)
    gap_s, margin_s = mean_s - other_mean_s, _ERRORS_FOR_95_PERCENT * math.hypot(error_s, other_error_s)
    figures = f"{abs(gap_s):.3g} s {'later' if gap_s > 0 else 'sooner'} on {name} than on {other_name}"
    verdict = "That is enough traffic to tell" if abs(gap_s) > margin_s else "That may be chance"
    return f"On average, the first output comes {figures}, give or take {margin_s:.2g} s. {verdict}."


def _mean(tally: Tally) -> tuple[float, float]:
    """The mean wait and its standard error. A conversation's turns are alike, so each batch counts as one."""
    requests, sums_s = tally.batch_requests, tally.batch_wait_s
    mean_s = sum(sums_s.values()) / sum(requests.values())
    spread = sum((sums_s[batch] - mean_s * count) ** 2 for batch, count in requests.items())
    return mean_s, math.sqrt(spread * len(requests) / (len(requests) - 1)) / sum(requests.values())
