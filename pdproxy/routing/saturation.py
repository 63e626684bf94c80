"""How full each role of a pool is, for an autoscaler: 1 is full, and 2 needs twice the endpoints."""

from collections import Counter
from collections.abc import Sequence

from pdproxy.routing.claims import ADMISSION_QUEUE, DECODE, PREFILL, Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.router import Router


def saturation(router: Router, now: float) -> dict[Role, float]:
    """The figures cover all replicas. A role with no usable endpoint is full."""
    prefills, decodes = router.fleet.by_role[PREFILL], router.fleet.by_role[DECODE]
    settings, waiting_work = router.settings, Counter[str]()
    for queues in (router.waiting(now), router.fleet.mirror.waiting_elsewhere):
        waiting_work.update({name: waiting.work for name, waiting in queues.items()})
    unadmitted = waiting_work.pop(ADMISSION_QUEUE, 0) + router.admission.tokens
    # Requests that wait for an idle endpoint are held back by a lack of KV on decode.
    idle = [each.name for each in (*prefills, *decodes) if not each.load.work]
    held_back = sum(waiting_work.pop(name, 0) for name in idle)
    ratios = dict.fromkeys(Role, 1.0)
    if prefills:
        ratios[PREFILL] = _backlog_s(prefills, waiting_work, now) / settings.ttft_target
    if decodes:
        ratios[DECODE] = max(
            _backlog_s(decodes, waiting_work, now) / settings.ttft_target,
            _kv_share(decodes, held_back) or _tpot_s(decodes) / settings.tpot_target,
        )
    if unadmitted and (computing := router.fleet.computing):
        # Admission holds conversations only while the caches are full, so these come on top of that.
        role, capacity = computing[0].spec.role, sum(each.cache.capacity_tokens for each in computing)
        ratios[role] = max(ratios[role], 1 + unadmitted / capacity)
    return ratios


def _backlog_s(endpoints: Sequence[Endpoint], waiting_work: Counter[str], now: float) -> float:
    seconds = (each.backlog_s(now) + waiting_work[each.name] / each.tokens_per_s for each in endpoints)
    return sum(seconds) / len(endpoints)


def _kv_share(endpoints: Sequence[Endpoint], waiting_tokens: int) -> float | None:
    """An endpoint that does not report its capacity is taken to be like the others."""
    sizes = [each.spec.capacity_tokens for each in endpoints if each.spec.capacity_tokens]
    if not sizes:
        return None
    capacity = sum(sizes) / len(sizes) * len(endpoints)
    return (sum(each.load.tokens for each in endpoints) + waiting_tokens) / capacity


def _tpot_s(endpoints: Sequence[Endpoint]) -> float:
    return sum(each.tpot_s for each in endpoints if each.load.requests) / len(endpoints)
