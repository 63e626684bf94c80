"""Counts and latencies of a set of requests, in a form that several replicas can add up.

Percentiles cannot be averaged, so a latency is kept as a histogram. Each bucket is 4% wider than the one
before, which puts a percentile within 2% of its true value.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from pdproxy.flow.record import AccessRecord

PHASES = ("waiting", "prefill", "handover")
_BUCKETS_PER_E = 25
_SHORTEST_S = 1e-5
_BATCHES = 256
_TENANT_LIMITS = ("request_rate", "token_rate", "concurrency_limit")

Histogram = dict[int, int]
Key = TypeVar("Key")


class Tally(Struct, omit_defaults=True):
    requests: int = 0
    refused: int = 0
    """Errors that were the client's doing, such as a bad request or a rate limit."""
    failures: dict[str, int] = {}
    """Errors that were the fleet's doing, by outcome."""
    failed_attempts: int = 0
    """Only for a comparison. They count for the side that failed them, whichever served the request."""
    abandoned: int = 0
    """Requests whose client hung up before the first token."""
    with_session: int = 0
    output_tokens: int = 0
    with_cached: int = 0
    """Requests for which an engine reported cached tokens. The next two sums cover only these."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    unstated: int = 0
    """Requests whose engine reported usage without cached tokens, and the sum of their prompts."""
    unstated_prompt_tokens: int = 0
    with_phases: int = 0
    waiting_s: float = 0.0
    prefill_s: float = 0.0
    handover_s: float = 0.0
    ttft: Histogram = {}
    tpot: Histogram = {}
    misses: dict[str, int] = {}
    """The prompt tokens that were computed, by `CAUSE TENANT`."""
    batch_requests: dict[int, int] = {}
    batch_wait_s: dict[int, float] = {}
    """Only for a comparison: the requests of each batch of conversations, and the sum of their waits.
    A stream waits for its first token, and any other request for its whole answer."""

    def count(self, record: AccessRecord) -> None:
        if record.flex and record.status in (429, 499, 503) and record.first_token_at is None:
            return  # It gave way, or its client stopped waiting. That is no sign of trouble.
        self.requests += 1
        if record.outcome != "ok":
            self._count_error(record)
        if record.session is not None:
            self.with_session += 1
        prompt, cached = record.usage.prompt, record.found_tokens
        self.output_tokens += record.usage.output or record.events_sent
        for cause, tokens in record.misses.items():
            key = f"{cause} {record.tenant}"
            self.misses[key] = self.misses.get(key, 0) + tokens
        if prompt and cached is not None:
            self.with_cached += 1
            self.prompt_tokens += prompt
            self.cached_tokens += cached
        elif prompt and not record.usage_is_estimate:
            self.unstated += 1
            self.unstated_prompt_tokens += prompt
        if record.flex or (ttft_s := record.ttft_s) is None:
            return
        _note(self.ttft, ttft_s)
        if (tpot_s := record.tpot_s) is not None:
            _note(self.tpot, tpot_s)
        if phases_s := record.phases_s:
            self.with_phases += 1
            self.waiting_s += phases_s[0]
            self.prefill_s += phases_s[1]
            self.handover_s += phases_s[2]

    def count_for_comparison(self, record: AccessRecord) -> None:
        self.count(record)
        is_whole_answer = record.outcome == "ok" and not record.stream and record.prompt is not None
        wait_s = record.ended_at - record.arrived_at if is_whole_answer else record.ttft_s
        if wait_s is not None and not record.flex:
            conversation = record.session or (record.outline and record.outline.opening) or record.id
            batch = xxh3_64_intdigest(ascii(conversation).encode()) % _BATCHES
            self.batch_requests[batch] = self.batch_requests.get(batch, 0) + 1
            self.batch_wait_s[batch] = self.batch_wait_s.get(batch, 0.0) + wait_s

    def add(self, other: "Tally") -> None:
        for name in self.__struct_fields__:
            part = getattr(other, name)
            if not part:
                continue
            if isinstance(part, dict):
                _add_counts(getattr(self, name), part)
            else:
                setattr(self, name, getattr(self, name) + part)

    def _count_error(self, record: AccessRecord) -> None:
        if record.outcome == "client_closed":
            self.abandoned += record.first_token_at is None
        elif is_failure(record.status, record.outcome):
            self.failures[record.outcome] = self.failures.get(record.outcome, 0) + 1
        else:
            self.refused += 1

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def hit_ratio(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    @property
    def answered(self) -> int:
        return self.requests - self.refused - self.failed - self.abandoned

    def misses_by_tenant(self) -> dict[str, dict[str, int]]:
        tenants: dict[str, dict[str, int]] = {}
        for key, tokens in sorted(self.misses.items()):
            cause, _, tenant = key.partition(" ")
            tenants.setdefault(tenant, {})[cause] = tokens
        return tenants

    def misses_by_cause(self) -> dict[str, int]:
        return sum(map(Counter[str], self.misses_by_tenant().values()), Counter[str]())

    def describe(self) -> dict[str, Any]:
        sums = (self.waiting_s, self.prefill_s, self.handover_s)
        means = zip(PHASES, sums, strict=True) if self.with_phases else ()
        return {
            "requests": self.requests,
            "failed": self.failed + self.refused,
            "client_errors": self.refused,
            "failures": self.failures,
            "with_session": self.with_session,
            "with_cached_tokens": self.with_cached,
            "ttft_s": {f"p{share}": percentile(self.ttft, share) for share in (50, 90, 99)},
            "tpot_s": {f"p{share}": percentile(self.tpot, share) for share in (50, 90, 99)},
            "mean_phases_s": {phase: seconds / self.with_phases for phase, seconds in means},
            "hit_ratio": self.hit_ratio,
        }


def is_failure(status: int, outcome: str) -> bool:
    """Whether the fleet let the request down. A 429 counts unless the tenant was over its own limit."""
    return status >= 500 or (status == 429 and outcome not in _TENANT_LIMITS)


def total(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for tally in tallies:
        whole.add(tally)
    return whole


def total_of_pools(pools: Collection[Tally]) -> Tally:
    """The sum of whole pools' tallies, for showing.

    Some engines leave out a count of 0 cached tokens, and others never report one. So a missing count
    is taken as 0 in a pool that has reported any, and as unknown in a pool that has not.
    """
    reporting = [pool for pool in pools if pool.with_cached]
    whole = total(pools)
    whole.with_cached += sum(pool.unstated for pool in reporting)
    whole.prompt_tokens += sum(pool.unstated_prompt_tokens for pool in reporting)
    return whole


def percentile(histogram: Histogram, share: int) -> float | None:
    """The seconds that `share` percent of the values are under, or None if there are no values."""
    rank = sum(histogram.values()) * share // 100
    for bucket in sorted(histogram):
        if (rank := rank - histogram[bucket]) < 0:
            return math.exp(bucket / _BUCKETS_PER_E)
    return None


def _note(histogram: Histogram, seconds: float) -> None:
    bucket = round(math.log(seconds if seconds > _SHORTEST_S else _SHORTEST_S) * _BUCKETS_PER_E)
    histogram[bucket] = histogram.get(bucket, 0) + 1


def _add_counts(whole: dict[Key, float], part: dict[Key, float]) -> None:
    for key, count in part.items():
        whole[key] = whole.get(key, 0) + count
