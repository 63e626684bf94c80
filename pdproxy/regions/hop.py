"""One request served by another region. Its answer passes unchanged, since its usage is already right."""

from contextlib import suppress
from time import monotonic

from pdproxy.apis import APIS
from pdproxy.apis.answer import SHAPE_ERRORS, Editor, read_answer
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.events import EngineError
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.stream import Stream
from pdproxy.apis.usage import UNKNOWN, Usage, count
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.deadlines import Deadline
from pdproxy.flow.failure import broken_stream
from pdproxy.flow.relay import Relay
from pdproxy.flow.settings import FlowSettings
from pdproxy.regions.neighbour import Neighbour
from pdproxy.regions.passport import Passport
from pdproxy.routing.prompts import Estimator
from pdproxy.upstream.exchange import Exchange, Fault, UpstreamError

REGION_BUSY = "region_busy"
REGION_FAILED = "region_failed"
_NO_ROOM = 421
"""Not a 5xx, which would make a balancer think that the replica has failed."""
_PASSED_HEADERS = ("Retry-After", "X-Should-Retry")
_KEPT_REASONS = ("engines_died", "model_not_found", "line_full", "no_endpoint", "timeout")


class Hop:
    def __init__(self, call: Call, sink: Sink, neighbour: Neighbour, settings: FlowSettings) -> None:
        self._call = call
        self._sink = sink
        self._neighbour = neighbour
        self._settings = settings
        self._generates = call.report.route in APIS
        with_usage = call.api.with_usage(call.body) if call.needs_usage and self._generates else None
        self._body = with_usage or call.body
        self._stream = Stream(Editor(call.api, ()), sink.write, hide_usage=with_usage is not None)
        self._stream.transcript = None  # The other region resumes it, if that is needed.

    async def run(self, passport: Passport) -> None:
        """Fills the sink, or raises a Refusal."""
        try:
            exchange = await self._exchange(passport, fresh=False)
            if isinstance(exchange.error, UpstreamError) and exchange.error.fault is Fault.STALE:
                exchange = await self._exchange(passport, fresh=True)
            self._conclude(exchange)
        except EngineError as error:
            if error.payload is None or self._stream.position:
                raise self._failed() from None
            raise _refusal(error.status, dumps(error.payload), {}) from None
        finally:
            if self._stream.position:
                self._account_for_stream()

    async def _exchange(self, passport: Passport, *, fresh: bool) -> Exchange:
        call, neighbour, stream = self._call, self._neighbour, self._stream

        def on_progress(tokens: int) -> None:
            if call.report.first_token_at is None:
                call.report.first_token_at = monotonic()
                # That region notices a silent engine first, and is given the time to replace it.
                deadline.watch(stream, self._sink, 3 * self._settings.silence_timeout_s)

        relay = Relay(stream, self._sink, on_progress, lambda: None)
        headers = call.headers | neighbour.notary.headers(passport) | {"X-Request-Id": call.report.id}
        on_events = relay.feed if self._generates else None
        exchange = neighbour.origin.post(
            call.report.route, headers, self._body.parts(), on_events, fresh=fresh
        )
        relay.attach(exchange)
        deadline = Deadline(self._settings.request_timeout_s, exchange.abort)
        neighbour.on_silence.add(exchange.abort)
        try:
            await exchange.wait()
            return exchange
        finally:
            neighbour.on_silence.discard(exchange.abort)
            deadline.cancel()
            relay.detach()
            exchange.abort()

    def _conclude(self, exchange: Exchange) -> None:
        if self._stream.ended:
            return
        if isinstance(exchange.error, UpstreamError):
            self._neighbour.health.breaker.failed(monotonic())
            raise self._failed()
        if exchange.error is not None:
            raise exchange.error
        self._neighbour.health.breaker.succeeded()
        body = bytes(exchange.body)
        if exchange.status == _NO_ROOM:
            raise no_room()
        if exchange.status != 200:
            found = {name: exchange.headers.get(name.lower().encode(), b"") for name in _PASSED_HEADERS}
            raise _refusal(exchange.status, body, {k: v.decode() for k, v in found.items() if v.isalnum()})
        if exchange.streaming:
            self._stream.close()
            self._sink.end()
        else:
            self._call.report.usage = self._usage_in(body)
            self._sink.reply(200, body)

    def _failed(self) -> Refusal:
        return broken_stream() if self._stream.position else _region_failed()

    def _usage_in(self, answer: bytes) -> Usage:
        if self._generates:
            return read_answer(self._call.api, answer)[1]
        with suppress(Refusal):
            if (tokens := count(Body.parse(answer).get("usage"), "prompt_tokens")) is not None:
                return Usage(prompt=tokens, output=0)
        return UNKNOWN

    def _account_for_stream(self) -> None:
        call, stream, usage = self._call, self._stream, self._stream.editor.usage
        if usage.output is None or not stream.ended:
            prompt = usage.prompt or call.prompt(Estimator()).tokens
            usage = usage._replace(prompt=prompt, output=max(usage.output or 0, stream.output_estimate()))
            call.report.usage_is_estimate = True
        call.report.usage, call.report.events_sent = usage, stream.position


def no_room() -> Refusal:
    """A region's first answer when it is overloaded. No client sees it: a later turn insists."""
    return Refusal(_NO_ROOM, REGION_BUSY, "This region has no room now.")


def _region_failed() -> Refusal:
    return busy(503, REGION_FAILED, "No region could serve this request. Send it again.")


def _refusal(status: int, body: bytes, headers: dict[str, str]) -> Refusal:
    """The other region's refusal, as the client would have got it there."""
    if status in (401, 403) or status < 400:  # That is between the regions.
        return _region_failed()
    try:
        answer = loads(body)
        error = answer.get("error") if isinstance(answer.get("error"), dict) else answer
    except SHAPE_ERRORS:  # A balancer's page.
        return _region_failed()
    usual = REGION_FAILED if status >= 500 else "engine_refused"
    reason = error["code"] if error.get("code") in _KEPT_REASONS else usual
    message = str(error.get("message", "The request was refused."))
    return Refusal(status, reason, message, headers=headers, engine_body=body)
