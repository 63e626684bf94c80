"""All the pools, and which of them serves a request."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal, busy
from pdproxy.fleet.catalogue import Models
from pdproxy.fleet.pairing import rank_by_hash
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.life import Flow
from pdproxy.flow.sidecar import Sidecar
from pdproxy.ledger.store import Ledgers


class Abroad(Protocol):
    """The other regions."""

    @property
    def looked(self) -> bool: ...

    @property
    def can_serve(self) -> bool: ...

    def describe(self) -> list[dict[str, Any]]: ...

    def models(self) -> Models: ...

    def serve(self, call: Call, sink: Sink, model: str) -> Awaitable[None]: ...


class Pools:
    def __init__(self, ledgers: Ledgers) -> None:
        self.flows: dict[str, Flow] = {}
        """By the pool's name."""
        self.aliases: dict[str, str] = {}
        self.open_requests: dict[Flow, int] = {}
        self.on_call: Callable[[Call], None] | None = None
        self.abroad: Abroad | None = None
        self.sidecars: dict[Flow, Sidecar] = {}
        self._ledgers = ledgers

    @property
    def started(self) -> bool:
        return self._ledgers.synced and all(flow.pool.probed for flow in self.flows.values())

    @property
    def ready(self) -> bool:
        here = any(flow.pool.can_serve for flow in self.flows.values())
        if self.abroad is None:
            return self.started and here
        return self.started and self.abroad.looked and (here or self.abroad.can_serve)

    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models`, by name."""
        models = self.abroad.models() if self.abroad else {}
        models |= {name: entry for flow in self.flows.values() for name, entry in flow.pool.models.items()}
        return models | {
            alias: models[name] | {"id": alias} for alias, name in self.aliases.items() if name in models
        }

    def real_name(self, model: str) -> str:
        return self.aliases.get(model, model)

    def serve(self, call: Call, sink: Sink) -> Awaitable[None]:
        if self.on_call is not None:
            self.on_call(call)
        model = call.body.text("model") or ""
        if model in self.aliases and not call.report.from_region:
            model = self.aliases[model]
            call.body = call.body.edited({"model": model})
        if self.abroad is not None:
            return self.abroad.serve(call, sink, model)
        if (flow := self.flow_for(call, model)) is None:
            raise self.unknown_model()
        return self.serve_here(flow, call, sink, model)

    async def serve_here(self, flow: Flow, call: Call, sink: Sink, model: str) -> None:
        pool, report = flow.pool, call.report
        report.pool, report.model = pool.name, listed_name(model, pool.models) or ""
        if lacking := pool.lacking.get(report.model):
            call.avoid |= lacking
        self.open_requests[flow] = self.open_requests.get(flow, 0) + 1
        try:
            if report.route not in APIS:
                await flow.forward(call, sink)
            elif sidecar := self.sidecars.get(flow):
                async with sidecar.steering(call):
                    await flow.generate(call, sink)
            else:
                await flow.generate(call, sink)
        finally:
            if others := self.open_requests.pop(flow) - 1:
                self.open_requests[flow] = others

    def flow_for(self, call: Call, model: str) -> Flow | None:
        flows = [flow for flow in self.flows.values() if listed_name(model, flow.pool.models)]
        if flows:
            return flows[0] if len(flows) == 1 else _best_fit(flows, call)
        if len(self.flows) == 1:
            (flow,) = self.flows.values()
            if not (model and flow.pool.settings.models):
                return flow  # Its engine is the judge, and may have loaded an adapter a moment ago.
        return None

    def unknown_model(self) -> Refusal:
        if not all(flow.pool.models for flow in self.flows.values()):
            return busy(503, "no_endpoint", "Some engines have not yet said which models they serve.", 2)
        return Refusal(404, "model_not_found", "No such model is served here. GET /v1/models lists them.")


def listed_name(model: str, models: Models) -> str | None:
    """SGLang names an adapter as `MODEL:ADAPTER`."""
    if model in models:
        return model
    base, _, adapter = model.rpartition(":")
    return adapter if base in models and adapter in models else None


def _best_fit(flows: list[Flow], call: Call) -> Flow:
    """Of those that can serve: one whose shape fits, else one with no shape, else any."""
    flows = [flow for flow in flows if flow.pool.can_serve] or flows
    fitting = [flow for flow in flows if _fits(flow, call)]
    shapeless = [flow for flow in flows if flow.pool.settings.shape is None]
    best = {flow.pool.name: flow for flow in fitting or shapeless or flows}
    return best[rank_by_hash(dict.fromkeys(best, 1.0), call.report.session)[0]]


def _fits(flow: Flow, call: Call) -> bool:
    if (shape := flow.pool.settings.shape) is None or call.report.route not in APIS:
        return False
    prompt = call.prompt(flow.dispatcher.estimator)
    return shape.fits(prompt.tokens, call.api.limit(call.body) or math.inf)
