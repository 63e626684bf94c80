"""One Responses request on its way through: its input is rebuilt before it is served, and stored after."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable

import structlog

from pdproxy.apis import sse
from pdproxy.apis.body import REMOVE
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.flow.context import RequestContext, replace
from pdproxy.regions.router import RegionRouter
from pdproxy.stored.chain import MAX_LENGTH, Chain, input_items, new_id, region_tag, tag_of
from pdproxy.stored.items import ItemNamer, by_id, references, with_items
from pdproxy.stored.store import Saved, Store, unavailable

LOADS_AT_ONCE = 8
"""For each tenant and store. The rest of a burst waits, and loads nothing once its tokens are used up."""
_TURN_WITHIN_S = 3.0
_PREVIOUS = "previous_response_id"
_MAX_ID_SHOWN = 100
_SESSION_DRAWS = 256

log = structlog.get_logger()


class StoredResponses:
    def __init__(
        self,
        own_store: Store,
        other_stores: dict[str, Store],
        regions: RegionRouter | None,
        hold: Callable[[RequestContext, int], None],
        check_limits: Callable[[RequestContext], None],
    ) -> None:
        """`other_stores` are the other regions', by name. `hold` counts a request's bytes in memory."""
        self._own_store = own_store
        self._other_stores = {region_tag(name): store for name, store in other_stores.items()}
        self._regions = regions
        self._tag = region_tag(regions.here if regions else "")
        self._hold = hold
        self._check_limits = check_limits
        self._loading: defaultdict[tuple[str, Store], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(LOADS_AT_ONCE)
        )

    def store_of(self, response_id: str) -> Store:
        return self._other_stores.get(tag_of(response_id) or "", self._own_store)

    async def load(self, context: RequestContext, response_id: str) -> Chain | None:
        """None for an id that is unknown, expired, deleted or another tenant's."""
        if tag_of(response_id) is None:
            return None
        store = self.store_of(response_id)
        try:
            async with asyncio.timeout(_TURN_WITHIN_S) as wait, self._loading[context.tenant, store]:
                wait.reschedule(None)
                self._check_limits(context)
                found = await store.load(context.tenant, response_id)
        except TimeoutError:
            raise unavailable() from None
        if found is None:
            return None
        self._hold(context, sum(map(len, found.records)))
        return Chain(found)

    async def prepare(self, context: RequestContext) -> RequestContext:
        """Replace `previous_response_id` with the input it stands for, and arrange to store the answer."""
        if context.api.name != "responses" or context.from_region:
            return context
        body = context.body
        stores = context.generates and (body.raw("store") is None or body.flag("store"))
        chain = await self._previous(context)
        refers = b'"item_reference"' in (body.raw("input") or b"")
        if not (chain.ids or refers or (stores and body.raw("input"))):
            return context  # The engine refuses an empty request.
        items = await self._without_references(context, input_items(body))
        full_input = chain.full_input(items)
        self._hold(context, len(full_input))
        context = replace(context, body=body.edited({"input": full_input, _PREVIOUS: REMOVE, "store": False}))
        if not context.generates:
            return context
        model = body.raw("model") or b""
        context = replace(context, session=context.session or self._session(chain, model))
        # A conversation stays in the store of the region where it began.
        response_id = new_id((chain.ids and tag_of(chain.ids[-1])) or self._tag)
        turn = _Turn(
            context, chain, response_id, model, items, self.store_of(response_id) if stores else None
        )
        context.editor.rewrite = turn.rewrite
        return replace(context, finalize=turn.finalize if stores else None)

    async def _previous(self, context: RequestContext) -> Chain:
        if context.body.raw(_PREVIOUS) in (None, b'""'):
            return Chain()
        if (previous_id := context.body.text(_PREVIOUS)) is None:
            raise Refusal(400, "invalid_type", f"`{_PREVIOUS}` must be a response's id.", param=_PREVIOUS)
        if (chain := await self.load(context, previous_id)) is None:
            message = f"Previous response with id '{previous_id[:_MAX_ID_SHOWN]}' not found."
            raise Refusal(400, "previous_response_not_found", message, param=_PREVIOUS)
        return chain

    async def _without_references(self, context: RequestContext, items: bytes) -> bytes:
        if not (found := references(items)):
            return items
        stored: dict[str, bytes] = {}
        for reference in reversed(found):  # The newest response's chain may hold all the others.
            if reference.item_id not in stored and (chain := await self.load(context, reference.response_id)):
                for record in chain.records:
                    stored |= by_id(record.output)
            if reference.item_id not in stored:
                message = f"Item with id '{reference.item_id[:_MAX_ID_SHOWN]}' not found."
                raise Refusal(400, "item_not_found", message, param="input")
        self._hold(context, sum(len(stored[each.item_id]) for each in found))
        return with_items(items, found, stored)

    def _session(self, chain: Chain, model: bytes) -> str:
        """The session of a request that names none: its chain's, or a new one."""
        last = chain.records[-1] if chain.records else None
        if last and last.model == model and not chain.branches:
            return last.session
        session = secrets.token_hex(16)
        if regions := self._regions:
            # Draw until the session's home is the region that has its cache, or else this one.
            home = regions.home(last.session) if last else regions.here
            for _ in range(_SESSION_DRAWS):
                if regions.home(session := secrets.token_hex(16)) == home:
                    break
        return session


class _Turn:
    def __init__(
        self,
        context: RequestContext,
        chain: Chain,
        response_id: str,
        model: bytes,
        items: bytes,
        store: Store | None,
    ) -> None:
        """`store` is None if the client said `store: false`."""
        self._context = context
        self._chain = chain
        self._id = response_id
        self._model = model
        self._items = items
        self._store = store
        self._namer = ItemNamer(response_id)

    def rewrite(self, payload: Json) -> bool:
        if (response := _response_in(payload)) is None:
            return self._store is not None and self._namer.name_event(payload)
        response["id"] = self._id
        response[_PREVIOUS] = self._chain.ids[-1] if self._chain.ids else None
        if self._store is None:
            response["store"] = False
        else:
            response.pop("store", None)  # Whether it is stored is known only at the end.
            self._namer.name_output(response)
        return True

    async def finalize(self, ending: bytes) -> bytes:
        """Store the response before the client sees it complete, and say in it whether that worked."""
        *before, last = sse.Splitter().feed(ending) if self._context.stream else [ending]
        fields, data = sse.parse(last) if self._context.stream else (b"", last)
        payload = loads(data or b"{}")
        if (response := _response_in(payload)) is None:
            return ending
        response["store"] = True
        if (outcome := await self._save(response)) is not Saved.YES:
            response["store"] = False
            self._context.progress.anomalies.append("not_stored")
            log.warning("response_not_stored", request_id=self._context.id, cause=str(outcome))
        if not self._context.stream:
            return dumps(payload)
        return b"".join([*before, sse.frame(dumps(payload), fields)])

    async def _save(self, response: Json) -> str:
        try:
            if len(self._chain.ids) < MAX_LENGTH:
                outcome = await self._save_record(response, alone=False)
                if outcome is not Saved.CHAIN_GONE:
                    return outcome
            return await self._save_record(response, alone=True)
        except Refusal as refusal:
            return refusal.reason

    async def _save_record(self, response: Json, *, alone: bool) -> Saved:
        assert self._store is not None
        context, chain = self._context, self._chain
        record = chain.record(response, context.session or "", self._model, self._items, alone=alone)
        return await self._store.save(context.tenant, [self._id] if alone else [*chain.ids, self._id], record)


async def prepare_without_storing(context: RequestContext) -> RequestContext:
    """For a proxy that stores nothing: SGLang answers `store: true` by default, which would be untrue."""
    if context.api.name != "responses":
        return context
    context.editor.rewrite = _deny_storing
    if references(context.body.raw("input") or b""):
        message = (
            "`item_reference` works only if pdproxy runs with --store-responses. Without it, send the "
            "items themselves. The AI SDK does so with the provider option `store: false`."
        )
        raise Refusal(400, "unsupported", message, param="input")
    return context


def _deny_storing(payload: Json) -> bool:
    response = _response_in(payload)
    if response is None or not response.get("store"):
        return False
    response["store"] = False
    return True


def _response_in(payload: Json) -> Json | None:
    """The response object in an event, or the whole answer."""
    response = payload.get("response") if "type" in payload else payload or None
    return response if isinstance(response, dict) else None
