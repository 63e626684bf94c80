"""How full each role of a pool is, for an autoscaler: 1 is full, 2 needs twice the endpoints."""

from collections.abc import Mapping, Sequence

from pdproxy.routing.claims import Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.router import Router


def saturation(router: Router, waiting_work: Mapping[str, int], now: float) -> dict[Role, float]:
    """`waiting_work` has the prompt tokens that wait for each endpoint. A role with none usable is full."""
    prefills, decodes = router.fleet.by_role[Role.PREFILL], router.fleet.by_role[Role.DECODE]
    settings = router.settings
    # Requests that wait for an idle endpoint are held back by a lack of KV on decode.
    idle = {each.name for each in (*prefills, *decodes) if not each.load.work}
    to_compute = {name: work for name, work in waiting_work.items() if name not in idle}
    held_back = sum(work for name, work in waiting_work.items() if name in idle)
    ratios = dict.fromkeys(Role, 1.0)
    if prefills:
        ratios[Role.PREFILL] = _backlog_s(prefills, to_compute, now) / settings.ttft_target
    if decodes:
        ratios[Role.DECODE] = max(
            _backlog_s(decodes, to_compute, now) / settings.ttft_target,
            _kv_share(decodes, held_back) or _tpot_s(decodes) / settings.tpot_target,
        )
    return ratios


def _backlog_s(endpoints: Sequence[Endpoint], waiting_work: Mapping[str, int], now: float) -> float:
    seconds = (each.backlog_s(now) + waiting_work.get(each.name, 0) / each.tokens_per_s for each in endpoints)
    return sum(seconds) / len(endpoints)


def _kv_share(endpoints: Sequence[Endpoint], waiting_tokens: int) -> float | None:
    """An endpoint that does not say its capacity is taken to be like the others."""
    sizes = [each.spec.capacity_tokens for each in endpoints if each.spec.capacity_tokens]
    if not sizes:
        return None
    capacity = sum(sizes) / len(sizes) * len(endpoints)
    return (sum(each.load.tokens for each in endpoints) + waiting_tokens) / capacity


def _tpot_s(endpoints: Sequence[Endpoint]) -> float:
    return sum(each.tpot_s for each in endpoints if each.load.requests) / len(endpoints)
