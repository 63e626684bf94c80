"""A request that generates nothing, such as tokenizing. Any one endpoint serves it, without a booking."""

from time import monotonic

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.events import EngineError
from pdproxy.apis.usage import Usage, count
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.attempt import EngineAttempt
from pdproxy.flow.context import EMBEDDINGS, Progress, RequestContext
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.failure import classified
from pdproxy.flow.record import OK, AttemptRecord
from pdproxy.routing.claims import Role

PATHS = frozenset(
    {"/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/v1/messages/count_tokens", EMBEDDINGS}
)


class Forward(EngineAttempt):
    def __init__(self, context: RequestContext, dispatcher: Dispatcher) -> None:
        self._endpoint = endpoint = _choose(dispatcher, context.progress)
        prefill, decode = (endpoint, None) if endpoint.role is Role.PREFILL else (None, endpoint)
        record = AttemptRecord("measure" if context.is_helper else "forward", now := monotonic(), now)
        record.prefill, record.decode = prefill.name if prefill else None, decode.name if decode else None
        super().__init__(context, record, dispatcher.pool, prefill, decode, 0)

    async def _carry_out(self) -> None:
        context, endpoint = self.context, self._endpoint
        exchange = await self._legs.call(endpoint, Leg(context.route, context.body))
        try:
            deliver(context, exchange.body)
        except EngineError as error:
            raise classified(error, endpoint) from None


def _choose(dispatcher: Dispatcher, progress: Progress) -> Endpoint:
    """The least busy endpoint that has the model, which may be an adapter that only some of them hold.

    A dead endpoint looks idle, so one that has just answered this request comes first.
    """
    pool, loads, attempts = dispatcher.pool, dispatcher.ledger.mirror.loads, progress.attempts
    lacking = pool.endpoints_lacking(progress.model)
    usable = [each for endpoints in pool.usable.values() for each in endpoints if each.name not in lacking]
    usable = usable or [each for each in pool.paused if each.name not in lacking]  # They still tokenize.
    if not usable:
        raise busy(503, "no_endpoint", "No engine is available for this model.", 2)
    avoid = {*progress.avoid, *(each.failed_endpoint for each in attempts)}
    alive = {each.decode or each.prefill for each in attempts if each.first_token_at or each.outcome == OK}

    def rank(each: Endpoint) -> tuple[bool, bool, int, int]:
        return each.name in avoid, each.name not in alive, loads[each.name].requests, each.open_calls

    return min(usable, key=rank)


def deliver(context: RequestContext, raw: bytes) -> None:
    """Meter an answer and send it on. Raises EngineError if it has nothing in it."""
    try:
        answer = Body.parse(raw)
    except Refusal:
        raise EngineError("the answer is not a JSON object") from None
    if not answer.fields or answer.raw("error") or (context.route == EMBEDDINGS and not answer.raw("data")):
        raise EngineError("the response has no answer in it")
    if context.route == EMBEDDINGS:
        context.meter.add_answer(Usage(prompt=count(answer.get("usage"), "prompt_tokens"), output=0))
    context.writer.reply(200, raw)
