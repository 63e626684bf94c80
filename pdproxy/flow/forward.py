"""Requests that generate nothing, such as tokenizing: any one endpoint serves them."""

import asyncio

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.usage import UNKNOWN, Usage, count
from pdproxy.engines.base import Leg
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.failure import Failure
from pdproxy.flow.legs import Legs
from pdproxy.flow.settings import FlowSettings

PATHS = frozenset(
    {
        "/tokenize",
        "/detokenize",
        "/v1/tokenize",
        "/v1/detokenize",
        "/v1/messages/count_tokens",
        "/v1/embeddings",
    }
)
_EMBEDDINGS = "/v1/embeddings"
_ATTEMPTS = 3


async def forward(call: Call, sink: Sink, dispatcher: Dispatcher, settings: FlowSettings) -> None:
    pool, loads = dispatcher.pool, dispatcher.ledger.mirror.loads
    usable = [endpoint for endpoints in pool.usable.values() for endpoint in endpoints]
    if not usable:
        raise busy(503, "no_endpoint", "No engine is available for this model.", 2)
    usable.sort(key=lambda endpoint: (loads[endpoint.name].requests, len(endpoint.on_silence)))
    for attempt in range(_ATTEMPTS):
        endpoint = usable[attempt % len(usable)]
        legs = Legs(pool, call.headers, fresh=attempt > 0)
        try:
            async with asyncio.timeout(settings.request_timeout_s):
                exchange = legs.send(endpoint, Leg(call.report.route, call.body))
                await legs.outcome(exchange, endpoint)
        except Failure as failure:
            call.report.retries.append(failure.cause)
        except TimeoutError:
            raise Refusal(504, "timeout", "The engine did not answer in time.") from None
        else:
            answer = bytes(exchange.body)
            if call.report.route == _EMBEDDINGS:
                call.report.usage = _embedded(answer)
            return sink.reply(200, answer)
        finally:
            legs.close()
    raise Refusal(502, "engine_failed", "The engine failed. Send the request again.")


def _embedded(answer: bytes) -> Usage:
    try:
        return Usage(prompt=count(Body.parse(answer).get("usage"), "prompt_tokens"), output=0)
    except Refusal:
        return UNKNOWN
