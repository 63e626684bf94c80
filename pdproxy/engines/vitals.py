"""What an engine publishes about its own progress. It tells a quiet engine from a hung one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.metrics import Sample, samples

_GENERATED = "generation_tokens_total"
_BEGUN = "prefix_cache_queries_total"
_WORK = (_GENERATED, "prompt_tokens_total", "realtime_tokens_total")
_KV_USED = ("kv_cache_usage_perc", "token_usage")
_WAITING = ("num_requests_waiting", "num_queue_reqs")
_REQUESTS = ("num_requests_running", "num_running_reqs", *_WAITING)
_EXPIRIES = ("nixl_num_kv_expired_reqs_total", "nixl_num_notifications_after_expiry_total")
_FOR_THE_OTHER_LEG = ("decode_transfer_queue_reqs", "prefill_bootstrap_queue_reqs")
_SLEEP = "engine_sleep_state"
_NAMES = "|".join((*_WORK, *_KV_USED, *_REQUESTS, *_EXPIRIES, _BEGUN, _SLEEP))


class Expiries(NamedTuple):
    """A prefill's counts of KV that it gave up before any decode had read it."""

    leases: float = 0.0
    late_reads: float = 0.0
    """NaN, which equals nothing, if the engine does not count them."""


class Vitals(NamedTuple):
    """One reading of one data-parallel rank."""

    work: tuple[object, ...]
    """Differs from an earlier reading if the engine's core has run since."""
    requests: float
    """Those that it is running or has queued."""
    asleep: bool = False
    kv_used: float = 0.0
    """In tokens, or as a share. vLLM counts a prompt only at its end, but this grows with every chunk."""
    waiting: float = 0.0
    """The requests that it has not begun."""
    generated: float | None = None
    """A count of output tokens that grows with every step, if the engine has one."""
    begun_tokens: float | None = None
    """Grows after each step that works on a new prompt, even one that was aborted, by its tokens or more."""
    expiries: Expiries | None = None
    paired: float = 0.0
    """Of the waiting, those that wait only for their other leg: for its KV, or for its place on decode."""
    token_s: float | None = None
    """The mean time between two tokens of an answer, if the engine measures that."""
    timed_tokens: float = 0.0
    """How many tokens that mean is taken over."""

    @property
    def running(self) -> float:
        """SGLang lists no request that is in mid-prefill, but counts its KV."""
        return max(self.requests - self.waiting, 1 if self.kv_used > 1 else 0)

    def shows_work_since(self, earlier: "Vitals") -> bool:
        return self.work != earlier.work or self.kv_used > earlier.kv_used


def read_vitals(path: str, raw: bytes) -> list[Vitals]:
    """A reading for each rank, in order, from the answer of one of a handshake's `vitals_paths`."""
    if path == "/v1/loads":
        return _from_loads(raw)
    return _from_slots(raw) if path == "/slots" else _from_metrics(raw)


def is_loading_weights(raw: bytes) -> bool:
    """vLLM's HTTP server says this by itself, while its core is too busy to say that it is paused."""
    return any(each.value > 0 for each in samples(raw, "vllm:rl_weight_update_operations_in_flight"))


def of_rank(readings: Sequence[Vitals], rank: int | None) -> Vitals | None:
    """Without a rank, the server as a whole."""
    if rank is not None:
        return readings[rank] if rank < len(readings) else None
    if not readings:
        return None
    work, requests, asleep, kv_used, waiting, generated, begun, _, paired, _, timed = zip(
        *readings, strict=True
    )
    counters = [None if None in each else sum(each) for each in (generated, begun)]
    total = Vitals(work, sum(requests), all(asleep), sum(kv_used), sum(waiting), counters[0], counters[1])
    return total._replace(paired=sum(paired), token_s=readings[0].token_s, timed_tokens=sum(timed))


def total_expiries(readings: Sequence[Vitals]) -> Expiries | None:
    """Those of a whole server, if it counts them."""
    counts = [each.expiries for each in readings if each.expiries is not None]
    return Expiries(*map(sum, zip(*counts, strict=True))) if counts else None


def _from_metrics(raw: bytes) -> list[Vitals]:
    ranks = defaultdict[int, list[Sample]](list)
    for each in samples(raw, f"(?:vllm|sglang):(?:{_NAMES})"):
        rank = each.labels.get("engine") or each.labels.get("dp_rank", "")
        ranks[int(rank) if rank.isdecimal() else 0].append(each)
    return [_from_samples(ranks[rank]) for rank in sorted(ranks)]


def _from_samples(of_a_rank: list[Sample]) -> Vitals:
    def total(*names: str) -> float | None:
        values = [each.value for each in of_a_rank if each.name.endswith(names)]
        return sum(values) if values else None

    leases, late_reads = map(total, _EXPIRIES)
    return Vitals(
        tuple(repr(each.value) for each in of_a_rank if each.name.endswith(_WORK)),  # NaN must equal itself.
        total(*_REQUESTS) or 0.0,
        any(each.labels.get("sleep_state") == "awake" and not each.value for each in of_a_rank),
        total(*_KV_USED) or 0.0,
        total(*_WAITING) or 0.0,
        total(f"vllm:{_GENERATED}"),  # SGLang counts an answer's tokens only at its end.
        total(_BEGUN),
        None if leases is None else Expiries(leases, math.nan if late_reads is None else late_reads),
    )


def _from_loads(raw: bytes) -> list[Vitals]:
    """SGLang's scheduler stamps this snapshot after its steps, and while it waits for a transfer."""
    return [
        Vitals(
            (load.get("timestamp"),),
            (count(load, "num_running_reqs") or 0) + (count(load, "num_waiting_reqs") or 0),
            kv_used=count(load, "num_used_tokens") or 0,
            waiting=count(load, "num_waiting_reqs") or 0,
            begun_tokens=count(load, "total_prefill_uncached_tokens"),
            token_s=_token_s(load["decode_moments"]) if "decode_moments" in load else None,
            timed_tokens=moments[5] if (moments := load.get("decode_moments")) else 0.0,
            paired=sum(count(load.get("disaggregation"), name) or 0 for name in _FOR_THE_OTHER_LEG),
        )
        for load in sorted(loads(raw)["loads"], key=lambda load: count(load, "dp_rank") or 0)
    ]


def _token_s(moments: list[float] | None) -> float:
    """Of SGLang's sums over decode steps, the last two are the requests' microseconds and their tokens."""
    return moments[4] / 1e6 / moments[5] if moments and moments[4] and moments[5] else math.inf


def _from_slots(raw: bytes) -> list[Vitals]:
    """llama.cpp shows each slot's task, and how many tokens that has generated."""
    slots = loads(raw)
    work = tuple((slot.get("id_task"), slot.get("next_token")) for slot in slots)
    return [Vitals(work, sum(bool(slot.get("is_processing")) for slot in slots))]
