"""One request through the clients' flow, on chosen endpoints, with the engines' own answers kept."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from pdproxy.apis import APIS
from pdproxy.apis.answer import read_answer
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.call import Call, Collector
from pdproxy.flow.life import Flow
from pdproxy.flow.report import Report
from pdproxy.upstream.exchange import Exchange
from pdproxy.upstream.origin import Origin

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_FILLER = " The proxy is checking that this prompt's KV goes from prefill to decode." * 20


def fresh_prompt() -> str:
    """About 330 tokens, so that it fills some blocks, and no cache can know its start."""
    return secrets.token_hex(8) + _FILLER


@dataclass
class Trial:
    prefill: Endpoint | None
    decode: Endpoint
    report: Report
    refusal: Refusal | None = None
    exchanges: dict[Endpoint, list[Exchange]] = field(default_factory=dict)

    def own_usage(self, endpoint: Endpoint) -> Usage:
        """What the endpoint itself reported, before the flow rewrote it."""
        for exchange in self.exchanges[endpoint]:
            with suppress(EngineError):
                _, usage = read_answer(APIS[self.report.route], bytes(exchange.body))
                if usage.prompt is not None:  # Not the call that moves a slot.
                    return usage
        return UNKNOWN

    def engine_error(self) -> tuple[Endpoint, Exchange] | None:
        legs = ((endpoint, each) for endpoint, exchanges in self.exchanges.items() for each in exchanges)
        return next(((endpoint, each) for endpoint, each in legs if each.status >= 400), None)


async def send(flow: Flow, prefill: Endpoint | None, decode: Endpoint, prompt: str, route: str) -> Trial:
    """Nothing else may use these servers through `flow` meanwhile."""
    pool, ends = flow.pool, [each for each in (prefill, decode) if each is not None]
    report = Report(f"pdproxy-check-{secrets.token_hex(4)}", route, monotonic())
    others = frozenset(pool.endpoints) - {each.name for each in ends}
    body = Body.parse(dumps(_request(_model(flow, ends), prompt, route)))
    call = Call(APIS[route], body, {}, {}, report, avoid=others, group=decode.pairing)
    trial = Trial(prefill, decode, report)
    with ExitStack() as stack:
        trial.exchanges = {each: stack.enter_context(_recording(each.origin)) for each in ends}
        try:
            await flow.generate(call, Collector())
        except Refusal as refusal:
            trial.refusal = refusal
    report.ended_at = monotonic()
    return trial


def _model(flow: Flow, ends: list[Endpoint]) -> str | None:
    names = [name for name, card in flow.pool.models.items() if not card.get("parent")]
    shared = (name for name in names if all(name in each.models for each in ends))
    return next(shared, names[0] if names else None)


def _request(model: str | None, prompt: str, route: str) -> dict[str, Any]:
    content = {"messages": [{"role": "user", "content": prompt}]} if route == CHAT else {"prompt": prompt}
    return {**({"model": model} if model else {}), **content, "max_tokens": 4, "temperature": 0}


@contextmanager
def _recording(origin: Origin) -> Iterator[list[Exchange]]:
    """The flow hides the engines' words from clients. A hook for this would cost every request."""
    post, exchanges = origin.post, []

    def recorded(*arguments: Any, **options: Any) -> Exchange:
        exchanges.append(exchange := post(*arguments, **options))
        return exchange

    origin.post = recorded  # type: ignore[method-assign]
    try:
        yield exchanges
    finally:
        del origin.post
