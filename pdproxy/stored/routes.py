"""Fetching a stored response, listing its input items, and deleting it."""

import asyncio
from collections.abc import Mapping

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps
from pdproxy.flow.context import RequestContext
from pdproxy.front.request import HttpRequest
from pdproxy.front.routes import Route
from pdproxy.stored.chain import Chain, tag_of
from pdproxy.stored.turn import StoredResponses

PREFIX = "/v1/responses/"
_MAX_ID_SHOWN = 100
_USUAL_PAGE, _LARGEST_PAGE = 20, 100


def responses_route(stored: StoredResponses | None) -> Route:
    async def answer(context: RequestContext, request: HttpRequest) -> bytes:
        if stored is None:
            message = (
                "Responses are not stored here. pdproxy stores them when started with --store-responses."
            )
            raise Refusal(404, "unknown_route", message)
        match request.method, request.path.rstrip("/")[len(PREFIX) :].split("/"):
            case "GET", [response_id]:
                if request.query.get("stream", "").lower() == "true":
                    raise _invalid("stream", "Only a background response can be streamed again.")
                return (await _load(stored, context, response_id)).last_response()
            case "GET", [response_id, "input_items"]:
                chain = await _load(stored, context, response_id)
                return await asyncio.to_thread(_page_of_input, chain, request.query)
            case "DELETE", [response_id]:
                store = stored.store_of(response_id)
                if not (tag_of(response_id) and await store.delete(context.tenant, response_id)):
                    raise _not_found(response_id)
                return dumps({"id": response_id, "object": "response", "deleted": True})
            case "POST", [_, "cancel"]:
                raise Refusal(400, "unsupported", "Only a background response can be cancelled.")
        message = "No such route. A stored response has GET, DELETE, and GET on its /input_items."
        raise Refusal(404, "unknown_route", message)

    return Route(PREFIX + "{id}", APIS["/v1/responses"], ("GET", "DELETE", "POST"), answer)


async def _load(stored: StoredResponses, context: RequestContext, response_id: str) -> Chain:
    if (chain := await stored.load(context, response_id)) is None:
        raise _not_found(response_id)
    return chain


def _page_of_input(chain: Chain, query: Mapping[str, str]) -> bytes:
    order, limit = query.get("order", "desc"), query.get("limit", str(_USUAL_PAGE))
    if order not in ("asc", "desc"):
        raise _invalid("order", "`order` must be asc or desc.")
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= _LARGEST_PAGE):
        raise _invalid("limit", f"`limit` must be from 1 to {_LARGEST_PAGE}.")
    items = chain.last_input()[:: 1 if order == "asc" else -1]
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise _invalid("after", "`after` must be the id of one of this response's input items.")
        items = items[ids.index(after) + 1 :]
    page = items[: int(limit)]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    listing = {"object": "list", "data": page, "first_id": first_id, "last_id": last_id}
    return dumps(listing | {"has_more": len(items) > len(page)})


def _not_found(response_id: str) -> Refusal:
    return Refusal(404, "response_not_found", f"Response with id '{response_id[:_MAX_ID_SHOWN]}' not found.")


def _invalid(param: str, message: str) -> Refusal:
    return Refusal(400, "invalid_value", message, param=param)
