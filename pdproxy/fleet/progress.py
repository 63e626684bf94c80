"""An endpoint's open calls, and since when it has shown no progress on them. No I/O.

Progress is a token on any of its streams, a complete answer, or a change in the engine's own counters.
Headers, keep-alive comments and errors are not: an engine's HTTP server sends those without its core.
"""

from typing import Protocol

from msgspec import Struct

from pdproxy.engines.vitals import Vitals
from pdproxy.fleet.health import LONG_AGO
from pdproxy.routing.claims import Role

_GIVEN_UP_TO_DOUBT = 3


class Caller(Protocol):
    """The attempt that a call belongs to."""

    @property
    def events_relayed(self) -> int:
        """Grows with the tokens of its stream. It is polled, so that a token costs nothing."""

    @property
    def holds_kv_lease(self) -> bool:
        """Its decode has transfer params, which would give a wrong answer if used after their lease."""

    def looks_like_a_hang(self, role: Role) -> bool:
        """Its request made an endpoint of this role seem hung, so its silence on another proves nothing."""

    def leave(self, endpoint_name: str) -> None:
        """Give up on this endpoint, so that the request can go elsewhere."""

    def weights_changed(self, endpoint_name: str) -> None:
        """This endpoint has other weights than it had when the attempt was placed."""


class Call(Struct, eq=False):
    """One attempt's dependence on one endpoint."""

    caller: Caller
    opened_at: float
    prompt_tokens: int = 0
    """The tokens that this endpoint may have to compute."""
    uncached_tokens: int = 0
    """The tokens that it is expected to compute."""
    answered_at: float | None = None
    """When its first token or its whole answer came."""
    events_seen: int = 0
    keeps_kv: bool = False
    """Prefill has answered, and is needed only until decode has fetched the KV."""


class Progress:
    def __init__(self) -> None:
        self.calls: set[Call] = set()
        self.made_at = LONG_AGO
        self.quiet_since: float | None = None
        """Since when it has owed an answer and shown no progress. None while it owes nothing."""
        self.probed_since: float | None = None
        """Since when one-token probes have brought no token."""
        self.allowed_s = 0.0
        """How long the prompts that it has had during this silence could make that last."""
        self.idle_since: float | None = None
        """Since when the engine has said that it holds no request, although calls are open."""
        self.counts_chunks = False
        """Its counters have been seen to move in the middle of a prompt."""
        self._given_up = 0
        self._vitals: Vitals | None = None
        self._counts_requests = False

    def opened(self, call: Call) -> None:
        self.calls.add(call)
        self.idle_since = None
        if self.quiet_since is None:
            self.quiet_since = call.opened_at

    def made(self, now: float) -> None:
        self.made_at = now
        self.start_over(now)

    def start_over(self, now: float) -> None:
        """The silence so far proves nothing."""
        self.quiet_since = now if self.calls else None
        self.probed_since = self._vitals = None
        self.allowed_s, self._given_up = 0.0, 0

    def closed(self, call: Call) -> None:
        self.calls.discard(call)
        if not self.calls and self.probed_since is None and self._given_up < _GIVEN_UP_TO_DOUBT:
            self.quiet_since = None

    def given_up(self, call: Call, *, waited_long: bool) -> None:
        """Close a call that was ended from our side. After a long wait, or after several such calls, the
        endpoint still owes an answer: clients that give up early must not hide a hang."""
        self._given_up += _GIVEN_UP_TO_DOUBT if waited_long else 1
        self.closed(call)

    def quiet_s(self, now: float) -> float:
        return 0.0 if self.quiet_since is None else now - self.quiet_since

    def is_behind_probe(self, call: Call) -> bool:
        return self.probed_since is not None and call.opened_at > self.probed_since

    def release_kv(self, after_s: float) -> None:
        """Close the calls that only keep KV, once it has worked for long enough for decode to fetch that."""
        for call in [each for each in self.calls if each.keeps_kv]:
            if self.made_at - (call.answered_at or 0.0) >= after_s:
                self.closed(call)

    def streams_moved(self) -> bool:
        """Whether any of its streams has had a token since this was last asked."""
        moved = False
        for call in self.calls:
            if call.events_seen and (events := call.caller.events_relayed) != call.events_seen:
                call.events_seen, moved = events, True
        return moved

    def counters_moved(self, vitals: Vitals, now: float) -> bool:
        """An idle core shows no progress on our calls, however its counters move."""
        before, self._vitals = self._vitals, vitals
        self._counts_requests |= vitals.requests > 0
        if vitals.requests or not self._counts_requests:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = now
        if before is None or not vitals.requests or not vitals.shows_work_since(before):
            return False
        if vitals.work == before.work and any(c.uncached_tokens and not c.answered_at for c in self.calls):
            self.counts_chunks = True
        return True
