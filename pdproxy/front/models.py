"""`/v1/models`, and `/v1/models/MODEL`."""

from collections.abc import Callable
from typing import Any

from pdproxy.apis import Chat
from pdproxy.apis.rawjson import dumps
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pools import Pools
from pdproxy.front.request import HttpRequest
from pdproxy.front.routes import Route

PREFIX = "/v1/models/"


def models_route(pools: Pools, visible: Callable[[str, dict[str, Any]], dict[str, Any]]) -> Route:
    """`visible` picks out the models that a tenant may use."""

    async def describe(context: RequestContext, request: HttpRequest) -> bytes:
        served, model = pools.models(), request.path.rstrip("/")[len(PREFIX) :]
        models = visible(context.tenant, served)
        if not served or (model and model not in models):
            raise pools.unknown_model()
        return dumps(context.api.describe_models(models, model))

    return Route("/v1/models", Chat(), ("GET", "HEAD"), describe)
