"""The admin routes that sglang-router, SMG and vllm-router have, for the scripts that call them."""

import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiohttp import web

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.edits import Edits
from pdproxy.front.admin import EitherPort, json_response, read_object

State = Callable[[], dict[str, Any]]


class Workers:
    """`/workers`, and `/workers/ID` or `/workers/URL`."""

    def __init__(self, edits: Edits, state: State) -> None:
        self._edits = edits
        self._state = state

    async def answer(self, request: EitherPort, *, by_server: bool = False) -> tuple[int, Any]:
        name, workers = request.path.removeprefix("/workers").strip("/"), self._list(by_server)
        match "GET" if request.method == "HEAD" else request.method, bool(name):
            case "GET", False:
                counts = Counter(worker["worker_type"] for worker in workers)
                stats = {f"{kind}_count": counts[kind] for kind in ("prefill", "decode", "regular")}
                return 200, {"workers": workers, "total": len(workers), "stats": stats}
            case "GET", True:
                return 200, _named(workers, name)
            case "POST", False:
                done = await self._edits.add(_endpoint(await read_object(request)))
            case "DELETE", True:
                done = await self._edits.remove(_server(_named(workers, name)["url"]))
            case _:
                raise Refusal(405, "wrong_method", "Use GET or POST on /workers, and GET or DELETE on one.")
        return 202, {"status": "accepted", "worker_id": _id(done["url"]), **done}

    def _list(self, by_server: bool) -> list[dict[str, Any]]:
        now = self._state()
        models = {pool["name"]: pool["models"] for pool in now["pools"]}
        workers = [_worker(each, models[each["pool"]]) for each in now["endpoints"]]
        if not by_server:
            return workers
        return list({each["id"]: each | {"url": _server(each["url"])} for each in workers}.values())


def add_routes(admin: web.Application, workers: Workers, state: State) -> None:
    async def probe(request: web.Request) -> web.Response:
        good = request.path == "/liveness" or state()["ready"]
        return json_response({"status": "ok" if good else "not ready"}, 200 if good else 503)

    async def answer(request: web.Request) -> web.Response:
        status, value = await workers.answer(request)
        return json_response(value, status)

    admin.add_routes([web.get("/liveness", probe), web.get("/readiness", probe)])
    admin.add_routes([web.route("*", "/workers", answer), web.route("*", "/workers/{name:.+}", answer)])


def _named(workers: list[dict[str, Any]], name: str) -> dict[str, Any]:
    for worker in workers:
        if name in (worker["id"], worker["url"], _server(worker["url"])):
            return worker
    raise Refusal(404, "unknown_endpoint", "No such worker. GET /workers lists them.")


def _endpoint(worker: dict[str, Any]) -> dict[str, Any]:
    if worker.get("api_key"):
        raise Refusal(400, "invalid_request", "A pool has one key: leave `api_key` out, set engine_api_key.")
    kind = str(worker.get("worker_type") or "regular").lower()
    ours = {key: worker[key] for key in ("url", "bootstrap_port", "pool") if key in worker}
    return ours | {"role": "unsplit" if kind == "regular" else kind}


def _worker(endpoint: dict[str, Any], models: list[str]) -> dict[str, Any]:
    return {
        "id": _id(endpoint["url"]),
        "url": endpoint["url"],
        "model_id": next(iter(models), "unknown"),
        "worker_type": "regular" if endpoint["role"] == "unsplit" else endpoint["role"],
        "is_healthy": endpoint["healthy"],
        "load": endpoint["inflight_requests"],
    }


def _server(name: str) -> str:
    return name.rpartition("@")[0] or name


def _id(name: str) -> str:
    """A worker's id. The ranks of a server share one, since they are added and removed together."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, _server(name)))
