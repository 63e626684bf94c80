"""One request through the clients' flow, on chosen endpoints, with the engines' own answers kept."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from pdproxy.apis import APIS
from pdproxy.apis.answer import read_answer
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.fleet.catalogue import base_models
from pdproxy.fleet.checking import NO_SUCH_ROUTE
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.context import own_context, replace
from pdproxy.flow.ending import Ending, build_record
from pdproxy.flow.pool_flow import Flow
from pdproxy.flow.record import AccessRecord
from pdproxy.pipeline import run_attempts
from pdproxy.upstream.exchange import Exchange

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_FILLER = " The proxy is checking that this prompt's KV goes from prefill to decode." * 20


def fresh_prompt() -> str:
    """About 330 tokens, so that it fills some blocks, and no cache can know its start."""
    return secrets.token_hex(8) + _FILLER


@dataclass
class Trial:
    prefill: Endpoint | None
    decode: Endpoint
    report: AccessRecord
    refusal: Refusal | None = None
    exchanges: dict[Endpoint, list[Exchange]] = field(default_factory=dict)

    @property
    def lacks_route(self) -> bool:
        """The handshake or the engine does not serve it. A base model refuses chat with a 400."""
        refusal = self.refusal
        return refusal is not None and (
            refusal.status in NO_SUCH_ROUTE or "chat template" in refusal.message.lower()
        )

    def own_usage(self, endpoint: Endpoint) -> Usage:
        """What the endpoint itself reported, before the flow rewrote it."""
        for exchange in self.exchanges[endpoint]:
            with suppress(EngineError):
                _, usage = read_answer(APIS[self.report.route], exchange.body)
                if usage.prompt is not None:  # Not the call that moves a slot.
                    return usage
        return UNKNOWN

    def engine_error(self) -> tuple[Endpoint, Exchange] | None:
        legs = ((endpoint, each) for endpoint, exchanges in self.exchanges.items() for each in exchanges)
        return next(((endpoint, each) for endpoint, each in legs if each.status >= 400), None)


async def send(flow: Flow, prefill: Endpoint | None, decode: Endpoint, prompt: str, route: str) -> Trial:
    pool, ends = flow.pool, [each for each in (prefill, decode) if each is not None]
    name = f"pdproxy-check-{secrets.token_hex(4)}"
    exchanges: dict[Endpoint, list[Exchange]] = {each: [] for each in ends}
    context = replace(
        own_context(name, route, flow.limits, _request(model_for(flow, ends), prompt, route)),
        group=decode.pairing,
        on_exchange=lambda endpoint, exchange: exchanges.get(endpoint, []).append(exchange),
    )
    context.progress.avoid.update(pool.endpoints.keys() - {each.name for each in ends})
    try:
        await run_attempts(context, flow)
    except Refusal as refusal:
        return Trial(prefill, decode, build_record(context, Ending.refused(refusal)), refusal, exchanges)
    return Trial(prefill, decode, build_record(context, Ending(monotonic())), None, exchanges)


def model_for(flow: Flow, ends: list[Endpoint]) -> str | None:
    names = list(base_models(flow.pool.models))
    shared = (name for name in names if all(name in each.models for each in ends))
    return next(shared, names[0] if names else None)


def _request(model: str | None, prompt: str, route: str) -> dict[str, Any]:
    content = {"messages": [{"role": "user", "content": prompt}]} if route == CHAT else {"prompt": prompt}
    return {**({"model": model} if model else {}), **content, "max_tokens": 4, "temperature": 0}
