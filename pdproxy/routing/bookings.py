"""A placement's life in the ledger, from its booking to its release, and what is learned on the way."""

from collections.abc import Callable, Sequence

from pdproxy.routing.choice import Choice
from pdproxy.routing.claims import CachedPrompt, Claim
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Placement, Reason
from pdproxy.routing.learning import Learning
from pdproxy.routing.mirror import Ledger


class Bookings:
    def __init__(self, ledger: Ledger, learning: Learning, on_room: Callable[[str, float], None]) -> None:
        self._ledger = ledger
        self._learning = learning
        self._fleet = learning.fleet
        self._on_room = on_room

    def book(
        self, job: Job, choice: Choice, match: Match, claims: Sequence[Claim], end: int | None, now: float
    ) -> Placement:
        """`end` is given for a slice."""
        best = choice.estimates[0]
        endpoint = best.endpoint
        ahead = endpoint.backlog_s(now) * endpoint.tokens_per_s
        placement = Placement(
            job, claims, self._ledger.hold(claims), choice.reason, now, best.cached, end, ahead
        )
        endpoint.observe(now)
        if not job.warmed:
            placement.sighting = self._learning.sighting(endpoint, job.prompt, match)
        return placement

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
        job, booking = placement.job, placement.bookings[0]
        if placement.prefill is None:
            self._ledger.update(booking, booking.tokens, 0)
        else:
            self._learning.answered(placement, prompt_tokens, cached_tokens, timed=True)
            self._ledger.release(booking)
        self._on_room(booking.endpoint, now)
        if (end := placement.slice_tokens) is not None:
            job.warmed = booking.endpoint, end
            if placement.sighting and prompt_tokens and (cached_tokens or 0) > 0.9 * prompt_tokens:
                end = max(end, placement.sighting.here)  # The prompt had not been evicted after all.
            self._remember(booking.endpoint, job.prompt.chain_of(end), end)
            return
        job.warmed = None
        # The index counts in the engine's tokens, as capacities do.
        for each in placement.bookings:
            self._remember(each.endpoint, job.prompt.chain, prompt_tokens or job.prompt.tokens)
        if prompt_tokens and placement.decode is not None:
            self._ledger.update(placement.bookings[-1], prompt_tokens + placement.output_tokens, 0)

    def decoded(self, placement: Placement, output_tokens: int, now: float) -> None:
        """`output_tokens` have been streamed so far."""
        booking, grown = placement.bookings[-1], output_tokens - placement.output_tokens
        if placement.done or placement.decode is None or grown <= 0:
            return
        self._ledger.update(booking, booking.tokens + grown, booking.work)
        endpoint = self._fleet.endpoints.get(booking.endpoint)
        if endpoint and placement.decoded_at is not None:
            weight = 1 / (3 + endpoint.load.requests) if endpoint.tpot_s else 1.0
            endpoint.tpot_s += weight * ((now - placement.decoded_at) / grown - endpoint.tpot_s)
        placement.decoded_at, placement.output_tokens = now, output_tokens

    def release(
        self, placement: Placement, prompt_tokens: int | None, cached_tokens: int | None, now: float
    ) -> None:
        if prompt_tokens and placement.prefill is None:
            self.prefilled(placement, None, None, now)
            was_timed = placement.decoded_at is not None  # Only a stream shows when the prompt was done.
            self._learning.answered(placement, prompt_tokens, cached_tokens, timed=was_timed)
        placement.done = True
        for booking in placement.bookings:
            self._ledger.release(booking)
            self._on_room(booking.endpoint, now)

    def _remember(self, name: str, chain: bytes, tokens: int) -> None:
        endpoint = self._fleet.endpoints.get(name)
        if chain and endpoint and endpoint.spec.caches:
            self._ledger.remember(CachedPrompt(name, chain, tokens))
