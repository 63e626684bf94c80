"""A placement's life in the ledger, from its booking to its release, and what is learned on the way."""

import math
from collections.abc import Callable

from pdproxy.routing.choice import Choice
from pdproxy.routing.claims import DECODE, FLEX, LENT, PREFILL, CachedPrompt, Candidate, Claim
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Placement, Reason
from pdproxy.routing.learning import Learning
from pdproxy.routing.mirror import Ledger

_TIMED_TOKENS = 32  # The time of a shorter answer is mostly that of its prompt.


class Bookings:
    def __init__(self, ledger: Ledger, learning: Learning, on_room: Callable[[str, float], None]) -> None:
        self._ledger = ledger
        self._learning = learning
        self._fleet = learning.fleet
        self._on_room = on_room

    def book(
        self,
        job: Job,
        choice: Choice,
        match: Match,
        claims: list[Claim],
        end: int | None,
        now: float,
        *,
        skips_host: bool,
    ) -> Placement:
        """`claims` has one for each leg. `end` is given for a slice."""
        best, legs = choice.estimates[0], len(claims)
        endpoint, role = best.endpoint, best.endpoint.spec.role
        ahead = endpoint.backlog_s(now) * endpoint.tokens_per_s
        is_lent = choice.reason is Reason.LENT
        if is_lent or job.flex:
            _, tokens, work, _ = claims[0].candidates[0]
            name = endpoint.name + (FLEX if job.flex else LENT)
            claims.append(Claim(role, "tokens", [Candidate(name, 0 if end else tokens, work, math.inf)]))
        bookings = self._ledger.hold(claims)
        endpoint.observe(now)
        is_telling = not (job.warmed or best.source)
        return Placement(
            job,
            claims,
            bookings,
            bookings[:legs],
            choice.reason,
            now,
            best.cached,
            is_whole=legs == 1 and not end,
            slice_tokens=end,
            source=best.source,
            skips_host=skips_host,
            lent_by=role if is_lent else None,
            ahead_tokens=ahead,
            sighting=self._learning.sighting(endpoint, job.prompt, match) if is_telling else None,
        )

    def confirmed(self, placement: Placement) -> None:
        """The ledger has accepted a placement, perhaps on another of its candidates."""
        job, claim, booking = placement.job, placement.claims[0], placement.bookings[0]
        job.rejections = 0
        if booking.endpoint != claim.candidates[0].endpoint:
            cached = max(0, job.prompt.tokens - booking.work)
            if placement.reason in (Reason.SESSION, Reason.CACHE, Reason.LOAD):
                placement.reason = Reason.SPILL if cached < placement.expected_cached else Reason.LOAD
            placement.expected_cached, placement.sighting = cached, None
        job.reason = placement.reason

    def prefilled(
        self, placement: Placement, prompt_tokens: int | None, cached_tokens: int | None, now: float
    ) -> None:
        """The prefill leg or the slice has answered, or a whole request has given its first token."""
        if placement.done or placement.prefilled_at is not None:
            return
        placement.prefilled_at = now
        job, booking = placement.job, placement.legs[0]
        if (tally := placement.bookings[-1]) is not placement.legs[-1]:
            self._ledger.update(tally, tally.tokens, 0)
        if placement.is_whole:
            self._ledger.update(booking, booking.tokens, 0)
        else:
            self._learning.answered(placement, prompt_tokens, cached_tokens, timed=True)
            self._ledger.release(booking)
        self._on_room(booking.endpoint, now)
        if (end := placement.slice_tokens) is not None:
            job.warmed = booking.endpoint, end
            if (endpoint := self._fleet.endpoints.get(booking.endpoint)) and endpoint.spec.role is DECODE:
                endpoint.rests_until = now + booking.work / endpoint.tokens_per_s
            if placement.sighting and prompt_tokens and (cached_tokens or 0) > 0.9 * prompt_tokens:
                end = max(end, placement.sighting.here)  # The prompt had not been evicted after all.
            self._remember(placement, booking.endpoint, job.prompt.chain_of(end), end)
            return
        job.warmed = None
        # The index counts in the engine's tokens, as capacities do.
        for each in placement.legs:
            self._remember(placement, each.endpoint, job.prompt.chain, prompt_tokens or job.prompt.tokens)
        if prompt_tokens:
            self._ledger.update(placement.legs[-1], prompt_tokens + placement.output_tokens, 0)

    def decoded(self, placement: Placement, output_tokens: int, now: float) -> None:
        """`output_tokens` have been streamed so far."""
        booking, grown = placement.legs[-1], output_tokens - placement.output_tokens
        if placement.done or grown <= 0:
            return
        self._ledger.update(booking, booking.tokens + grown, booking.work)
        endpoint = self._fleet.endpoints.get(booking.endpoint)
        if endpoint and placement.decoded_at is not None:
            endpoint.learn_tpot((now - placement.decoded_at) / grown)
        placement.decoded_at, placement.output_tokens = now, output_tokens

    def release(
        self,
        placement: Placement,
        prompt_tokens: int | None,
        cached: int | None,
        output: int | None,
        now: float,
    ) -> None:
        if prompt_tokens and placement.is_whole:
            self.prefilled(placement, None, None, now)
            was_timed = placement.decoded_at is not None  # Only a stream shows when the prompt was done.
            self._learning.answered(placement, prompt_tokens, cached, timed=was_timed)
            if placement.lent_by is PREFILL and not was_timed:
                self._time_lender(placement, output or 0, now)
        placement.done = True
        for booking in placement.bookings:
            self._ledger.release(booking)
            self._on_room(booking.endpoint, now)

    def _time_lender(self, placement: Placement, output_tokens: int, now: float) -> None:
        """Time an answer that was not streamed, or a lender that gets only those would never be judged."""
        if output_tokens >= _TIMED_TOKENS and (endpoint := self._fleet.endpoints.get(placement.decode or "")):
            work = placement.ahead_tokens + placement.claims[0].candidates[0].work
            endpoint.learn_tpot(
                max(1e-3, (now - placement.placed_at - work / endpoint.tokens_per_s) / output_tokens)
            )

    def _remember(self, placement: Placement, name: str, chain: bytes, tokens: int) -> None:
        endpoint = self._fleet.endpoints.get(name)
        if chain and endpoint and endpoint.spec.caches and not placement.skips_host:
            self._ledger.remember(CachedPrompt(name, chain, tokens, placement.job.session or ""))
