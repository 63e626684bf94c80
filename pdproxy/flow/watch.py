"""What an attempt tells the fleet about its endpoints, and how the fleet stops an attempt that is stuck."""

import asyncio
from typing import TYPE_CHECKING

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.failure import Cause, Failure

if TYPE_CHECKING:
    from pdproxy.flow.attempt import EngineAttempt

_LOOKS_PER_SILENCE = 4


class AttemptWatch:
    """One for each attempt on a pool. Its methods are called in the order in which they stand here."""

    __slots__ = ("_attempt", "_pool", "_timer", "_watched")

    def __init__(self, pool: Pool, attempt: "EngineAttempt") -> None:
        self._pool = pool
        self._attempt = attempt
        self._watched: list[Endpoint] = []
        self._timer: asyncio.TimerHandle | None = None

    def sent(self, endpoint: Endpoint) -> None:
        """A leg is on its way to this endpoint."""
        self._watched.append(endpoint)
        endpoint.on_silence.add(self._on_silence)

    def prefilled(self, endpoint: Endpoint) -> None:
        """The prefill leg has answered well."""
        endpoint.health.breaker.succeeded()

    def let_go(self, endpoint: Endpoint) -> None:
        """The attempt no longer depends on this endpoint."""
        endpoint.on_silence.discard(self._on_silence)

    def first_token(self) -> None:
        """The stream has begun. From here on the attempt has no deadline, other than what is set here."""
        if not self._attempt.context.events.ended:
            self._look(0)

    def ended(self, error: BaseException | None) -> None:
        """`error` is None, a Failure, a Refusal, or a CancelledError if the client has hung up."""
        if self._timer is not None:
            self._timer.cancel()
        for endpoint in self._watched:
            self.let_go(endpoint)
        if error is None:
            self._pool.succeeded(self._attempt.prefill, self._attempt.decode)

    def _look(self, quiet_looks: int) -> None:
        """Look for silence a few times in each `silence_timeout_s`, which costs nothing for each token."""
        attempt = self._attempt
        context, events = attempt.context, attempt.context.events
        # While the client is slow we do not read, and the engine is not to blame.
        quiet_looks = 0 if events.saw_activity or context.writer.congested else quiet_looks + 1
        events.saw_activity = False
        if quiet_looks < _LOOKS_PER_SILENCE:
            pause_s = context.deadlines.settings.silence_timeout_s / _LOOKS_PER_SILENCE
            self._timer = asyncio.get_running_loop().call_later(pause_s, self._look, quiet_looks)
        elif attempt.decode is not None:
            attempt.abort(Failure(Cause.TIMEOUT, attempt.decode))

    def _on_silence(self, endpoint: Endpoint) -> None:
        # With nowhere else to go, waiting on is the request's best chance.
        if self._attempt.holds_kv_lease or endpoint not in self._pool.usable[endpoint.role]:
            self._attempt.abort(Failure(Cause.SILENT, endpoint))
