"""Counting tokens in the region that served a request, for a bill that no engine here can help with."""

from contextlib import suppress

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import only, unstreamed
from pdproxy.flow.context import RequestContext
from pdproxy.regions.peer import Peer

_TOKENIZE_FIELDS = ("model", "prompt", "add_special_tokens", "messages", "tools", "chat_template_kwargs")
_COUNTING_ROUTES = {
    "chat": "/tokenize",
    "completions": "/tokenize",
    "messages": "/v1/messages/count_tokens",
    "responses": "/v1/responses/input_tokens",
}


async def count_in_region(peer: Peer, context: RequestContext, route: str, body: Body) -> int | None:
    """The length of the prompt in `body`, a request for `route`. The caller sets the time limit."""
    path = _COUNTING_ROUTES.get(APIS[route].name)
    if path is None or not peer.is_up:
        return None
    if APIS[route].name == "completions" and not (body.raw("prompt") or b"").startswith(b'"'):
        return None  # /tokenize gives no single count for a list of prompts.
    parts = (only(body, *_TOKENIZE_FIELDS) if path == "/tokenize" else unstreamed(body)).parts()
    exchange = await peer.call(path, context.tenant, parts, {"X-Request-Id": context.id})
    if exchange.succeeded:
        with suppress(ValueError):
            return count(loads(exchange.body), "count" if path == "/tokenize" else "input_tokens") or None
    return None
