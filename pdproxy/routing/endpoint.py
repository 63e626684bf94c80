"""One endpoint as routing sees it: its load from the ledger, its lines, and what is believed about it."""

import math

from pdproxy.routing import tuning
from pdproxy.routing.cache import Cache, Span
from pdproxy.routing.capacity import Capacity, TenantHits
from pdproxy.routing.claims import FLEX, LENT, PREFILL
from pdproxy.routing.estimators import Batch, Flushes, Speed
from pdproxy.routing.jobs import Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.queue import Line, Shares

LONG = " (long)"
"""Follows an endpoint's name in the name of its line for long work."""


class Endpoint:
    def __init__(self, spec: Spec, mirror: Mirror) -> None:
        self.spec = spec
        self.name = name = spec.name
        self.weight = 1.0
        self.load = mirror.loads[name]
        self.ranks = [self]
        """The usable endpoints that step together with it, itself included."""
        self.computes = True
        """Computing prompts is its job. It is not, for a decode endpoint beside prefill endpoints."""
        self.absent_since: float | None = None
        shares = Shares()
        self.short, self.long = Line(name, name, shares), Line(name + LONG, name, shares)
        self.spare = Line(name + FLEX, name, Shares())
        """For flex work."""
        self.lines = self.short, self.long, self.spare
        self.lent, self.flex = mirror.loads[name + LENT], mirror.loads[name + FLEX]
        """Tallies of the lent and of the flex requests that began here. The ledger sums them like loads."""

        # Beliefs. `learning` keeps them up to date.
        self.tokens_per_s = math.inf
        self.speed = Speed()
        """One object for all of `ranks`."""
        self.capacity = Capacity()
        self.flushes = Flushes()
        self.tenant_hits = TenantHits()
        self.batch = Batch()
        self.tpot_s = 0.0
        """The recent time per output token, or 0 while there is no evidence."""
        self.lost_slice_at = -math.inf
        self.rests_until = -math.inf
        """An endpoint that decodes takes its next slice only when its streams have had their turn."""
        self.wanted_at = -math.inf
        """When it last had a request that was not flex."""

        self._mirror = mirror
        self._seen_work = 0
        self._free_at = self._progressed_at = 0.0

    @property
    def cache(self) -> Cache:
        return self._mirror.index.cache(self.name)

    @property
    def reported_tokens(self) -> int:
        """The least that its cache holds. A host tier may only copy the GPU's, so the two are not added."""
        return max(self.spec.capacity_tokens or 0, self.spec.offload_tokens or 0)

    @property
    def prompts(self) -> int:
        """Its requests, without the answers that a prefill endpoint writes for decode."""
        return self.load.requests - self.lent.requests

    @property
    def engine_queue(self) -> int:
        """Our requests in its engine's own queue. The last reading may be older than their end."""
        return min(self.batch.waiting, self.load.requests)

    @property
    def is_batch_in_question(self) -> bool:
        """Whether a new reading of its engine's queue could change anything."""
        decodes = self.spec.role is not PREFILL or self.lent.requests > 0
        return decodes and self.batch.is_in_question(self.load.requests)

    def learn_tpot(self, seconds: float) -> None:
        weight = 1 / (3 + self.load.requests) if self.tpot_s else 1.0
        self.tpot_s += weight * (seconds - self.tpot_s)

    def may_hold(self, span: Span, now: float) -> bool:
        """Whether a prompt is so near the edge of a cache of estimated size that only a try can tell."""
        cache = self.cache
        is_estimate = cache.capacity_tokens > self.reported_tokens
        return is_estimate and self.computes and now - span.used_at < tuning.DOUBT * cache.lifetime_s(now)

    def observe(self, now: float) -> None:
        """Take any change of its booked work, by any replica, as happening now."""
        work = self.load.work
        if not (change := work - self._seen_work):
            return
        if change < 0 or not self._seen_work:
            self._progressed_at = now
        self._seen_work, all_left = work, now + work / self.tokens_per_s
        if change > 0:
            if self.load.requests > self.flex.requests:
                self.wanted_at = now
            self._free_at = min(all_left, max(now, self._free_at) + change / self.tokens_per_s)
        elif self.spec.role is PREFILL and self.prompts > 1:
            # An engine that is slower than believed must not build up a queue. Lent work may be done.
            self._free_at = all_left - self.lent.work / self.tokens_per_s
        else:  # What is left may be stalled or, on decode, may be done: an unstreamed answer does not show.
            self._free_at = min(all_left, self._free_at)

    def backlog_s(self, now: float) -> float:
        """How long its booked work will still take."""
        if self.load.work != self._seen_work:
            self.observe(now)
        return max(0.0, self._free_at - now) if self._seen_work else 0.0

    def quiet_s(self, now: float) -> float:
        """How long a prefill endpoint has had work without finishing any."""
        return (
            now - self._progressed_at
            if self._seen_work and self.spec.role is PREFILL and self.prompts
            else 0.0
        )

    def waiting(self, line: Line) -> tuple[int, int]:
        """The requests and the tokens in one of its lines, over all replicas."""
        if elsewhere := self._mirror.waiting_elsewhere.get(line.name):
            return line.requests + elsewhere.requests, line.tokens + elsewhere.work
        return line.requests, line.tokens

    def spare_kv_tokens(self) -> float:
        return tuning.OVERBOOKING * (self.spec.capacity_tokens or math.inf) - self.load.tokens

    def strain(self, tpot_target_s: float, more_tokens: int = 0) -> float:
        """How near its decoding is to a limit, of which 1 is either its KV or the target's time per token."""
        kv = (self.load.tokens + more_tokens) / (self.spec.capacity_tokens or math.inf)
        return max(kv, self.tpot_s / tpot_target_s)

    def has_place(self, tokens: int) -> bool:
        """Whether it can decode one more request. The engine is left to refuse what can never fit."""
        if self.load.requests >= self.batch.places:
            return False
        return tokens <= self.spare_kv_tokens() or tokens > (self.spec.capacity_tokens or 0)
