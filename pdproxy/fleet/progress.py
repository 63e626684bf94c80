"""Whether an endpoint is making progress on its calls, and how long it may rightly be quiet. No I/O.

Progress is a token on any of its streams, a complete answer, or a change in the engine's own counters.
Headers, keep-alive comments and errors are not: an engine's HTTP server sends those without its core.
"""

from typing import Protocol

from msgspec import Struct

from pdproxy.engines.vitals import Vitals

CPU_TOKENS_PER_S = 25.0
GPU_TOKENS_PER_S = 250.0
"""The slowest prefill speeds that are believed of a CPU and of a GPU, until they have been measured."""
_SPEED_DECAY = 0.9
_LARGEST_CHUNK_TOKENS = 32_768
_MARGIN = 3.0
_MOST_SPEED_UP = 4.0
_LEAST_MEASURED_TOKENS = 256
_MEASURE_KEPT_S = 600.0
_GIVEN_UP_TO_DOUBT = 3


class Caller(Protocol):
    """The attempt that a call belongs to."""

    @property
    def events_relayed(self) -> int:
        """Grows with the tokens of its stream. It is polled, so that a token costs nothing."""

    @property
    def holds_kv_lease(self) -> bool:
        """Its decode has transfer params, which would give a wrong answer if used after their lease."""

    def looks_like_a_hang(self, call: "Call") -> bool:
        """Its request made a peer of this call's endpoint seem hung, so its silence there proves nothing."""

    def leave(self, endpoint_name: str) -> None:
        """Give up on this endpoint, so that the request can go elsewhere."""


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


class RoleSpeed:
    """What the prefills of a whole role show, for those of its endpoints that have not been measured."""

    def __init__(self) -> None:
        self.counts_chunks = False
        """The engines' counters have been seen to move in the middle of a prompt."""
        self._fastest_tokens_per_s = 0.0

    def measured(self, tokens: int, took_s: float) -> None:
        speed = min(tokens / max(took_s, 1e-6), 2 * _MARGIN * GPU_TOKENS_PER_S)
        self._fastest_tokens_per_s = max(speed, self._fastest_tokens_per_s * _SPEED_DECAY)

    @property
    def least_tokens_per_s(self) -> float:
        return min(max(self._fastest_tokens_per_s / _MARGIN, CPU_TOKENS_PER_S), GPU_TOKENS_PER_S)


class PrefillTimes:
    """An upper bound on how long an endpoint takes to compute a prompt."""

    def __init__(self, role: RoleSpeed) -> None:
        self._role = role
        self._tokens = 0
        self._took_s = self._measured_at = 0.0

    def measured(self, tokens: int, took_s: float, now: float) -> None:
        """Keeps a recent one of its longest prefills. Time in the engine's queue only adds to the margin.

        A prefill may owe its speed to a cache hit that nobody reported, so each is believed only in part.
        """
        self._role.measured(tokens, took_s)
        if tokens < _LEAST_MEASURED_TOKENS:
            return
        if 2 * tokens >= self._tokens or now - self._measured_at > _MEASURE_KEPT_S:
            token_s = self._took_s / self._tokens if self._tokens else 1 / GPU_TOKENS_PER_S
            self._took_s = max(took_s, tokens * token_s / _MOST_SPEED_UP)
            self._tokens, self._measured_at = tokens, now

    def longest_s(self, prompt_tokens: int, uncached_tokens: int) -> float:
        """With a margin for the expected work, and enough for the whole prompt if the cache has lost it."""
        return max(self._bound_s(uncached_tokens, _MARGIN), self._bound_s(prompt_tokens, _MARGIN / 2))

    def _bound_s(self, tokens: int, margin: float) -> float:
        unmeasured_s = tokens / self._role.least_tokens_per_s
        if not self._tokens:
            return unmeasured_s
        ratio = tokens / self._tokens
        linear_s = margin * self._took_s * ratio
        return max(linear_s, min(linear_s * ratio, unmeasured_s))  # Attention grows with the square.


class Progress:
    def __init__(self, role: RoleSpeed) -> None:
        self.calls: set[Call] = set()
        self.quiet_since: float | None = None
        """Since when it has owed an answer and shown no progress. None while it owes nothing."""
        self.made_at = float("-inf")
        self.probed_since: float | None = None
        """Since when one-token probes have brought no token."""
        self.excused_until = float("-inf")
        """Until then it is not called hung, even if the prompt that explained its silence has ended."""
        self.idle_since: float | None = None
        """Since when the engine has said that it holds no request, although calls are open."""
        self.prefill_times = PrefillTimes(role)
        self.step_tokens: int | None = None
        """The most prompt tokens in one step, if the engine says so and its counters move at each step."""
        self._role = role
        self._given_up = 0
        self._vitals: Vitals | None = None
        self._counts_requests = False

    def opened(self, call: Call) -> None:
        self.calls.add(call)
        self.idle_since = None
        if self.quiet_since is None:
            self.quiet_since = call.opened_at

    def made(self, now: float) -> None:
        self.made_at, self._given_up = now, 0
        self.quiet_since = now if self.calls else None
        self.probed_since = self._vitals = None

    def excuse(self, now: float) -> None:
        """Start the wait for progress anew, although it has made none."""
        made_at = self.made_at
        self.made(now)
        self.made_at = made_at

    def closed(self, call: Call) -> None:
        self.calls.discard(call)
        if not self.calls and self.probed_since is None and self._given_up < _GIVEN_UP_TO_DOUBT:
            self.quiet_since = None

    def given_up(self, call: Call, now: float, *, long_s: float) -> None:
        """Close a call that was ended from our side. After a long wait, or after several such calls, the
        endpoint still owes an answer: clients that give up early must not hide a hang."""
        waited_long = self.quiet_since is not None and now - self.quiet_since >= long_s
        self._given_up += _GIVEN_UP_TO_DOUBT if waited_long else 1
        self.closed(call)

    def streams_moved(self) -> bool:
        """Whether any of its streams has had a token since this was last asked."""
        moved = False
        for call in self.calls:
            if call.events_seen and (events := call.caller.events_relayed) != call.events_seen:
                call.events_seen, moved = events, True
        return moved

    def release_kv(self, after_s: float) -> None:
        """Drop the calls that only keep KV, once it has worked for long enough for decode to fetch that."""
        kept = (each for each in self.calls if each.keeps_kv)
        fetched = [each for each in kept if self.made_at - (each.answered_at or 0.0) >= after_s]
        self.calls.difference_update(fetched)
        if not self.calls:
            self.quiet_since = None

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
            self._role.counts_chunks = True
        return True

    def needs_s(self, call: Call) -> float:
        """How long this call alone could rightly keep the endpoint quiet."""
        if call.answered_at is not None:
            return 0.0
        if call.caller.looks_like_a_hang(call):
            return float("inf")
        return self._longest_s(call.prompt_tokens, call.uncached_tokens)

    def may_be_quiet_s(self, tokens_elsewhere: int) -> float:
        """An engine that works in arrival order answers nothing until its longest prompt is computed.
        `tokens_elsewhere` are the uncached prompt tokens that other replicas have sent it."""
        ahead = (each for each in self.calls if not self._is_behind_probe(each))
        elsewhere_s = self._longest_s(0, tokens_elsewhere)
        return max(elsewhere_s, max(map(self.needs_s, ahead), default=0.0))

    def held_up(self, now: float) -> list[Call]:
        """The calls that have no token yet, and whose own prompts do not explain the silence."""
        quiet_s = now - (self.quiet_since or now)
        waiting = (each for each in self.calls if each.answered_at is None)
        return [each for each in waiting if self._is_behind_probe(each) or self.needs_s(each) <= quiet_s]

    def _longest_s(self, prompt_tokens: int, uncached_tokens: int) -> float:
        """Where counters move with each chunk of a prompt, a silence lasts for one chunk at most."""
        if self.step_tokens is not None or (self._role.counts_chunks and self._vitals is not None):
            chunk = 2 * self.step_tokens if self.step_tokens else _LARGEST_CHUNK_TOKENS
            prompt_tokens, uncached_tokens = min(prompt_tokens, chunk), min(uncached_tokens, chunk)
        return self.prefill_times.longest_s(prompt_tokens, uncached_tokens)

    def _is_behind_probe(self, call: Call) -> bool:
        return self.probed_since is not None and call.opened_at > self.probed_since
