"""Which model or LoRA adapter a request asks for, and how its engine must be told. No I/O.

Rights, prices and routing all go by the name that `/v1/models` lists, so the engine has to serve just that.
"""

from typing import Any

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.fleet.catalogue import Models
from pdproxy.flow.context import RequestContext

ADAPTER_FIELDS = ("lora_path", "lora_request", "lora")
"""With these, SGLang, TensorRT-LLM and llama.cpp choose an adapter whatever `model` says."""


def listed_name(model: str, models: Models) -> str | None:
    """SGLang reads `ANYTHING:ADAPTER` as that adapter, and ignores spaces round its name."""
    if model in models:
        return model
    adapter = model.partition(":")[2].strip()
    return adapter if _is_adapter(adapter, models) else None


def note_model(context: RequestContext, model: str, models: Models) -> None:
    """Settle the model by which a request is priced, since the list may change before it ends.

    SGLang answers to any name, so one that is not listed counts as the first model: it must not be free.
    """
    name = context.progress.model = listed_name(model, models) or ""
    context.progress.base_model = str(models[name].get("parent") or "") if name else next(iter(models), "")


def with_lora_path(model: str, context: RequestContext, models: Models) -> str:
    """The model that a request with a `lora_path` asks for. An adapter that `model` names comes first."""
    given = context.body.get("lora_path")
    first, *others = given if isinstance(given, list) and given else [given]
    if context.needs_usage and (given is None or any(each != first for each in others)):
        message = "A request has one price, so `lora_path` must name one adapter for all of its prompts."
        raise Refusal(400, "unsupported", message, param="lora_path")
    if others.count(first) < len(others) or _is_adapter(listed_name(model, models), models):
        return model
    return str(first) if _is_adapter(first, models) else model


def _is_adapter(name: object, models: Models) -> bool:
    return isinstance(name, str) and name in models and bool(models[name].get("parent"))


def naming_adapter(api: Api, body: Body, adapter: str, entry: dict[str, Any]) -> Body:
    """The body in the form in which the engine serves the model or adapter that `entry` describes."""
    if not (parent := entry.get("parent")):
        return body
    if entry.get("owned_by") != "sglang":
        edits = {"model": adapter}
    elif api.name == "generate":  # This route ignores `model`.
        edits = {"lora_path": adapter}
    else:  # SGLang lists an adapter by its own name, but answers to that name with the base model.
        edits = {"model": f"{parent}:{adapter}"}
    return body if all(body.text(key) == name for key, name in edits.items()) else body.edited(edits)
