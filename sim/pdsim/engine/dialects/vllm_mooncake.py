"""vLLM with the Mooncake connector: prefill keeps its blocks under the router's transfer id."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from aiohttp import web
from yarl import URL

from pdsim.engine import model
from pdsim.engine.calls import Call, EngineError
from pdsim.engine.dialects.vllm import Vllm
from pdsim.engine.leases import Leases
from pdsim.engine.prompts import Json
from pdsim.engine.writers import json_response

if TYPE_CHECKING:
    from pdsim.engine.server import SimEngine

_WRONG_FOR = {"prefill": "do_remote_prefill", "decode": "do_remote_decode"}
_POLL_S = 0.01


class VllmMooncake(Vllm):
    def __init__(self, engine: "SimEngine") -> None:
        super().__init__(engine)
        self._kept = Leases[model.Kv](self.settings, self.counters)

    @property
    def pinned(self) -> int:
        return len(self._kept)

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        params = self.params(call)
        if params.get(_WRONG_FOR.get(self.engine.role, "")):
            raise self.crashed()
        async with self.gpu.reserved(self.kv_needed(call)):
            if params.get("do_remote_prefill"):
                await self._receive(call, params)
            else:
                for choice in call.choices:
                    await self.gpu.prefill(call, choice)
            first = call.choices[0]
            kv, ends_by_itself = first.kv, self.settings.answer_tokens <= 1 and not call.ignore_eos
            yield
        if ends_by_itself and first.finish == "length":
            first.finish = "stop"  # The engine looks for the end token before it looks at the limit.
        if params.get("do_remote_decode") and params.get("transfer_id") and first.finish == "length":
            self._kept.add(f"{self._engine_id(call.rank)} {params['transfer_id']}", kv)

    async def _receive(self, call: Call, params: Json) -> None:
        try:
            async with asyncio.timeout(self.settings.room_timeout_s):
                kv = model.Kv(*(await self._ask("read", params))["kv"])
        except (ConnectionError, TimeoutError):
            self.counters["failed_transfers"] += 1
            raise EngineError(500, "Internal server error") from None
        for choice in call.choices:
            await self.gpu.receive(call, choice, kv, use_cache=True)
        call.collected = True

    async def _notify(self, action: str, params: Json) -> None:
        with suppress(ConnectionError):
            await self._ask(action, params)

    async def _ask(self, action: str, params: Json) -> Json:
        address = URL(str(params.get("remote_bootstrap_addr")))
        if address.scheme != "http" or str(params["remote_bootstrap_addr"]).endswith("/"):
            raise ConnectionError("no bootstrap server has this address")
        return await self.ask_peer(address.host, address.port, f"/mooncake/{action}", params)

    def side_routes(self) -> list[web.RouteDef]:
        return [web.get("/query", self._query), web.post("/mooncake/{action:read|release}", self._on_notice)]

    async def _query(self, _: web.Request) -> web.Response:
        workers = {"0": {"0": f"tcp://{self.engine.host}:{self.engine.bootstrap_port}"}}
        ranks = range(self.settings.ranks)
        return json_response(
            {str(r): {"engine_id": self._engine_id(r), "worker_addr": workers} for r in ranks}
        )

    async def _on_notice(self, request: web.Request) -> web.Response:
        params = await request.json()
        if params.get("remote_engine_id") not in map(self._engine_id, range(self.settings.ranks)):
            raise web.HTTPNotFound
        key = f"{params['remote_engine_id']} {params.get('transfer_id')}"
        if request.match_info["action"] == "release":
            self._kept.end(key, "released")
            return json_response({})
        while (kv := self._kept.end(key, "collected")) is None:  # The other leg may be yet to come.
            await asyncio.sleep(_POLL_S)
        return json_response({"kv": list(kv)})

    def _engine_id(self, rank: int) -> str:
        return f"{self.engine_id}_dp{rank}"

    async def close(self) -> None:
        self._kept.clear()
        await super().close()
