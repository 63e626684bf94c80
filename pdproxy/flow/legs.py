"""The calls of one attempt, ended together by the first thing that goes wrong."""

from collections.abc import Callable, Mapping

from pdproxy.apis.errors import Refusal
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.failure import Cause, Failure, verdict
from pdproxy.upstream.exchange import Exchange


class Legs:
    def __init__(self, pool: Pool, headers: Mapping[str, str], *, fresh: bool) -> None:
        """`fresh` keeps a retry off pooled connections, which may be what failed."""
        self.perishable = False
        """Decode has transfer params that it may yet use, even when they are stale."""
        self._pool = pool
        self._headers = headers
        self._fresh = fresh
        self._exchanges: list[Exchange] = []
        self._watched: list[Endpoint] = []
        self._error: Exception | None = None

    def send(
        self, endpoint: Endpoint, leg: Leg, on_events: Callable[[bytes], None] | None = None
    ) -> Exchange:
        self.check()
        headers = {**self._headers, **leg.headers}
        exchange = endpoint.origin.post(leg.path, headers, leg.body.parts(), on_events, fresh=self._fresh)
        self._exchanges.append(exchange)
        self._watched.append(endpoint)
        endpoint.on_silence.add(self._on_silence)
        return exchange

    async def outcome(self, exchange: Exchange, endpoint: Endpoint) -> None:
        """Wait for a leg. Raises its Failure or Refusal, or whatever ended the attempt meanwhile."""
        await exchange.wait()
        if error := self._error or self.verdict(exchange, endpoint):
            try:
                raise error
            finally:
                del error  # Its traceback holds this frame, and a cycle would keep the prompt in memory.

    def verdict(self, exchange: Exchange, endpoint: Endpoint) -> Exception | None:
        error = verdict(exchange, endpoint)
        if not isinstance(error, Refusal):
            return error
        handshake = self._pool.handshake
        if handshake.is_own_fault(error.message):
            return Failure(Cause.ERROR, endpoint, error.status)
        for field in handshake.private_fields:  # A validation error can quote the whole leg.
            if field.encode() in exchange.body:
                error = Refusal(error.status, error.reason, error.message.partition(field)[0])
        return error

    def fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
        for exchange in self._exchanges:
            exchange.abort()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def let_go(self, endpoint: Endpoint) -> None:
        """The attempt no longer depends on this endpoint."""
        endpoint.on_silence.discard(self._on_silence)

    def close(self) -> None:
        self._error = None  # A traceback would tie the request's frames into a cycle.
        for exchange in self._exchanges:
            exchange.abort()
            exchange.error = None
        for endpoint in self._watched:
            self.let_go(endpoint)

    def _on_silence(self, endpoint: Endpoint) -> None:
        # With nowhere else to go, waiting on is the request's best chance.
        if self.perishable or endpoint not in self._pool.usable[endpoint.role]:
            self.fail(Failure(Cause.SILENT, endpoint))
