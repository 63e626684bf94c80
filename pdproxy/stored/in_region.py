"""Stored responses in another region. Regions share no Redis, so it is asked with signed calls."""

import asyncio
from typing import Any

import msgspec

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.front.body_reader import BodyReader
from pdproxy.front.request import HttpRequest
from pdproxy.front.routes import Route
from pdproxy.regions.peer import Peer
from pdproxy.regions.tokens import INVALID_TOKEN
from pdproxy.stored.store import Found, Saved, Store, unavailable

PATH = "/pdproxy/v1/responses"
TIMEOUT_S = 10.0


# The calls travel as MessagePack. Regions are upgraded one at a time, so a new field needs a default.
class _Load(msgspec.Struct, tag="load"):
    id: str


class _Save(msgspec.Struct, tag="save"):
    ids: list[str]
    record: bytes


class _Delete(msgspec.Struct, tag="delete"):
    id: str


_Call = _Load | _Save | _Delete


class RegionStore:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    async def load(self, tenant: str, response_id: str) -> Found | None:
        found: Found | None = await self._ask(tenant, _Load(response_id), Found | None)
        return found

    async def save(self, tenant: str, ids: list[str], record: bytes) -> Saved:
        return Saved(await self._ask(tenant, _Save(ids, record), Saved))

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(await self._ask(tenant, _Delete(response_id), bool))

    async def _ask(self, tenant: str, call: _Call, answer_type: Any) -> Any:
        body = msgspec.msgpack.encode(call)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                exchange = await self._peer.call(PATH, tenant, [body], {})
            if exchange.succeeded:
                return msgspec.msgpack.decode(exchange.body, type=answer_type)
        except TimeoutError:
            self._peer.origin.close_idle()  # Whatever silenced this connection may have silenced those.
        except msgspec.DecodeError:
            pass  # A page from a balancer in front of that region.
        raise unavailable()


def regions_route(store: Store, body_reader: BodyReader) -> Route:
    """The other end of those calls."""

    async def answer(context: RequestContext, request: HttpRequest) -> bytes:
        if not context.from_region or context.check_body is None:
            raise Refusal(401, INVALID_TOKEN, "This route is for pdproxy's other regions.")
        context.check_body(raw := await body_reader.read(request, context))
        result: object
        match msgspec.msgpack.decode(raw, type=_Call):
            case _Load(response_id):
                result = await store.load(context.tenant, response_id)
            case _Save(ids, record):
                result = await store.save(context.tenant, ids, record)
            case _Delete(response_id):
                result = await store.delete(context.tenant, response_id)
        return msgspec.msgpack.encode(result)

    return Route(PATH, APIS["/v1/responses"], ("POST",), answer)
