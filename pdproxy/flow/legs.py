"""The calls of one attempt, ended together by the first thing that goes wrong."""

from collections.abc import Callable

from msgspec import Struct

from pdproxy.apis.errors import Refusal
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import Cause, Failure, is_turned_away, verdict
from pdproxy.flow.watch import AttemptWatch
from pdproxy.upstream.exchange import Exchange


class Legs(Struct, eq=False):
    _pool: Pool
    _context: RequestContext
    _watch: AttemptWatch
    _fresh: bool
    """Each leg takes a new connection."""
    _exchanges: list[Exchange] = []
    _last: dict[Endpoint, Exchange] = {}
    _error: Exception | None = None

    @property
    def reached_engine(self) -> bool:
        return any(exchange.sent for exchange in self._exchanges)

    @property
    def may_have_computed(self) -> bool:
        return any(each.sent and not is_turned_away(each.status) for each in self._exchanges)

    def send(
        self, endpoint: Endpoint, leg: Leg, on_events: Callable[[bytes], None] | None = None
    ) -> Exchange:
        self.check()
        context = self._context
        headers = {**context.headers, **leg.headers} if context.headers else leg.headers
        body = self._pool.salted(endpoint, leg.body) if context.generates else leg.body
        exchange = endpoint.origin.post(leg.path, headers, body.parts(), on_events, fresh=self._fresh)
        self._exchanges.append(exchange)
        self._last[endpoint] = exchange
        self._watch.sent(endpoint)
        if context.on_exchange is not None:
            context.on_exchange(endpoint, exchange)
        return exchange

    async def call(self, endpoint: Endpoint, leg: Leg) -> Exchange:
        """Send a leg, and wait for its outcome."""
        await self.outcome(exchange := self.send(endpoint, leg), endpoint)
        return exchange

    def last_to(self, endpoint: Endpoint) -> Exchange:
        return self._last[endpoint]

    async def outcome(self, exchange: Exchange, endpoint: Endpoint) -> None:
        """Wait for a leg. Raises its Failure or Refusal, or whatever ended the attempt meanwhile."""
        await exchange.wait()
        if exchange.status == 200 and not (exchange.error or self._error):
            return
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
        if not self._watch.needs_second_opinion(endpoint, error):
            return error
        failure = Failure(Cause.REFUSED, endpoint, error.status)
        failure.refusal = error
        return failure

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

    def close(self) -> None:
        self._error = None  # A traceback would tie the request's frames into a cycle.
        for exchange in self._exchanges:
            if not exchange.done:
                exchange.abort()
            exchange.error = None
