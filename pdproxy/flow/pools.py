"""All the pools, and which of them serves a model."""

from typing import Any

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal, busy
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.life import Flow
from pdproxy.ledger.store import Ledgers


class Pools:
    def __init__(self, ledgers: Ledgers) -> None:
        self.flows: dict[str, Flow] = {}
        """By the pool's name."""
        self._ledgers = ledgers

    @property
    def ready(self) -> bool:
        pools = [flow.pool for flow in self.flows.values()]
        return (
            self._ledgers.synced
            and all(pool.probed for pool in pools)
            and any(pool.can_serve for pool in pools)
        )

    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models`, by name."""
        return {name: entry for flow in self.flows.values() for name, entry in flow.pool.models.items()}

    async def serve(self, call: Call, sink: Sink) -> None:
        model, report = call.body.text("model") or "", call.report
        flow = self._serving(model)
        report.pool, report.model = flow.pool.name, model if model in flow.pool.models else ""
        await (flow.generate if report.route in APIS else flow.forward)(call, sink)

    def _serving(self, model: str) -> Flow:
        for flow in self.flows.values():
            if model in flow.pool.models:
                return flow
        if len(self.flows) == 1:
            (flow,) = self.flows.values()
            if not (model and flow.pool.settings.models):
                return flow  # Its engine is the judge, and may have loaded an adapter a moment ago.
        raise self.unknown_model()

    def unknown_model(self) -> Refusal:
        if not all(flow.pool.models for flow in self.flows.values()):
            return busy(503, "no_endpoint", "Some engines have not yet said which models they serve.", 2)
        return Refusal(404, "model_not_found", "No such model is served here. GET /v1/models lists them.")
