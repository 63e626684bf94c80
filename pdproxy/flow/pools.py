"""All the pools, and which of them serves a request."""

import math
from collections import defaultdict
from time import monotonic
from typing import Any, Protocol

from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.prompt import truncates
from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.fleet.catalogue import Models
from pdproxy.flow.adapters import listed_name, note_model, with_lora_path
from pdproxy.flow.context import RequestContext, replace
from pdproxy.flow.history import PromptHistory
from pdproxy.flow.pool_flow import Flow
from pdproxy.ledger.store import Ledgers
from pdproxy.routing.prompts import Estimator

_TEMPLATE_TOKENS = 256
"""A count that is this far above a token for each byte says more about the template than about the text."""


class OtherRegions(Protocol):
    """What readiness and the list of models need to know about the other regions."""

    @property
    def looked(self) -> bool: ...

    @property
    def can_serve(self) -> bool: ...

    def describe(self) -> list[dict[str, Any]]: ...

    def models(self) -> Models: ...


class Pools:
    def __init__(self, ledgers: Ledgers) -> None:
        self.flows: dict[str, Flow] = {}
        """By the pool's name."""
        self.aliases: dict[str, str] = {}
        self.regions: OtherRegions | None = None
        self.estimators: defaultdict[str, Estimator] = defaultdict(Estimator)
        """By tenant, so that no tenant's text changes what another's is taken for."""
        self.history = PromptHistory()
        self._ledgers = ledgers
        self._started = False

    @property
    def started(self) -> bool:
        """Once true it stays so, or a reload that adds a pool would take the replica out of service."""
        self._started = self._started or (
            self._ledgers.synced and all(flow.pool.probed for flow in self.flows.values())
        )
        return self._started

    @property
    def ready(self) -> bool:
        here = any(flow.pool.takes_requests for flow in self.flows.values())
        if self.regions is None:
            return self.started and here
        return self.started and self.regions.looked and (here or self.regions.can_serve)

    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models`, by name."""
        models = self.regions.models() if self.regions else {}
        models |= {name: entry for flow in self.flows.values() for name, entry in flow.pool.models.items()}
        return models | {
            alias: models[listed] | {"id": alias}
            for alias, name in self.aliases.items()
            if (listed := listed_name(name, models))
        }

    def without_alias(self, context: RequestContext) -> RequestContext:
        if not self.aliases or context.from_region:
            return context
        model = self.aliases.get(context.body.text("model") or "")
        return replace(context, body=context.body.edited({"model": model})) if model else context

    def model_of(self, context: RequestContext) -> str:
        """The model or adapter that a request asks for."""
        model = context.body.text("model") or ""
        return with_lora_path(model, context, self.models()) if context.body.raw("lora_path") else model

    def choose(self, context: RequestContext, model: str) -> Flow:
        if (flow := self.flow_for(context, model)) is None:
            raise self.unknown_model()
        if context.group is not None and not _has_group(flow, context.group):
            raise Refusal(400, "unknown_group", "No endpoint of this model is in that group.")
        note_model(context, model, flow.pool.models)
        return flow

    def serving(self, context: RequestContext, model: str) -> Flow | None:
        """The pool that would be chosen now, if it lists the model and can serve."""
        flow = self.flow_for(context, model)
        return flow if flow and flow.pool.can_serve and listed_name(model, flow.pool.models) else None

    def has_successor(self, context: RequestContext) -> bool:
        """Whether a request whose pool a reload has replaced or removed would get the same model now."""
        if model := context.progress.model:
            return self.serving(context, model) is not None
        flow = self.flow_for(context, context.body.text("model") or "")
        return flow is not None and flow.pool.can_serve and flow.pool.name == context.progress.pool

    def tokenizer_for(self, context: RequestContext) -> Flow | None:
        """The pool that can count the tokens of a request that has ended."""
        progress = context.progress
        flow = self.flows.get(progress.pool) or self.flow_for(context, progress.model)
        if flow and progress.attempts[-1].region and not listed_name(progress.model, flow.pool.models):
            return None  # Its engines might answer, but with another model's tokenizer.
        return flow

    def learn(self, context: RequestContext) -> None:
        """Remember the length that an engine reported for a request's prompt."""
        meter, prompt = context.meter, context.progress.prompt
        tokens = meter.reported().prompt
        if not (prompt and tokens) or meter.saw_impossible:
            return
        if context.api.prompts(context.body) > 1:
            first = replace(context, body=meter.body).read_first_prompt()
            self.history.note(first, 0, monotonic(), context.tenant)
            return
        if not truncates(context.body) and (prompt.media or tokens <= prompt.size_bytes + _TEMPLATE_TOKENS):
            context.estimator.learn(prompt, tokens)
        self.history.note(prompt, tokens, monotonic(), context.tenant)

    def flow_for(self, context: RequestContext, model: str) -> Flow | None:
        if len(self.flows) == 1:
            (flow,) = self.flows.values()
            # Unless the settings name the models, the engine decides: it may have just loaded an adapter.
            if not (model and flow.pool.settings.models):
                return flow
        flows = [flow for flow in self.flows.values() if listed_name(model, flow.pool.models)]
        return _best_fit(flows, context) if len(flows) > 1 else next(iter(flows), None)

    def unknown_model(self) -> Refusal:
        if not all(flow.pool.models for flow in self.flows.values()):
            return busy(503, "no_endpoint", "Some engines have not yet said which models they serve.", 2)
        return Refusal(404, "model_not_found", "No such model is served here. GET /v1/models lists them.")


def _best_fit(flows: list[Flow], context: RequestContext) -> Flow:
    """Of those that can serve: one whose shape fits, else one with no shape, else any."""
    if context.group is not None:
        flows = [flow for flow in flows if _has_group(flow, context.group)] or flows
    flows = [flow for flow in flows if flow.pool.can_serve] or flows
    fitting = [flow for flow in flows if _fits(flow, context)]
    shapeless = [flow for flow in flows if flow.pool.settings.shape is None]
    best = {flow.pool.name: flow for flow in fitting or shapeless or flows}
    return best[rank_by_hash(dict.fromkeys(best, 1.0), context.session)[0]]


def _has_group(flow: Flow, group: str) -> bool:
    return any(each.group == group for each in flow.pool.endpoints.values())


def _fits(flow: Flow, context: RequestContext) -> bool:
    if (shape := flow.pool.settings.shape) is None or not context.generates:
        return False
    prompt = context.read_prompt()
    return shape.fits(prompt.tokens, context.api.limit(context.body) or math.inf)
