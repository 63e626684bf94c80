"""The admin routes that sglang-router, SMG and vllm-router have, for the scripts that call them."""

import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiohttp import web

from pdproxy.apis.errors import Refusal
from pdproxy.fleet.edits import Edits
from pdproxy.front.admin import json_response, read_object


def add_routes(admin: web.Application, edits: Edits, state: Callable[[], dict[str, Any]]) -> None:
    def workers() -> list[dict[str, Any]]:
        now = state()
        models = {pool["name"]: pool["models"] for pool in now["pools"]}
        return [_worker(each, models[each["pool"]]) for each in now["endpoints"]]

    def named(request: web.Request) -> dict[str, Any]:
        name = request.match_info["name"].rstrip("/")
        for worker in workers():
            if name in (worker["id"], worker["url"], _server(worker["url"])):
                return worker
        raise Refusal(404, "unknown_endpoint", "No such worker. GET /workers lists them.")

    async def probe(request: web.Request) -> web.Response:
        good = request.path == "/liveness" or state()["ready"]
        return json_response({"status": "ok" if good else "not ready"}, 200 if good else 503)

    async def list_all(request: web.Request) -> web.Response:
        listed = workers()
        counts = Counter(worker["worker_type"] for worker in listed)
        stats = {f"{kind}_count": counts[kind] for kind in ("prefill", "decode", "regular")}
        return json_response({"workers": listed, "total": len(listed), "stats": stats})

    async def get(request: web.Request) -> web.Response:
        return json_response(named(request))

    async def add(request: web.Request) -> web.Response:
        body = await read_object(request)
        if body.get("api_key"):
            raise Refusal(
                400, "invalid_request", "A pool has one key: leave `api_key` out, set engine_api_key."
            )
        kind = str(body.get("worker_type") or "regular").lower()
        ours = {key: body[key] for key in ("url", "bootstrap_port", "pool") if key in body}
        added = await edits.add(ours | {"role": "unsplit" if kind == "regular" else kind})
        return json_response({"status": "accepted", "worker_id": _id(added["url"]), **added}, 202)

    async def remove(request: web.Request) -> web.Response:
        removed = await edits.remove(_server(named(request)["url"]))
        return json_response({"status": "accepted", "worker_id": _id(removed["url"]), **removed}, 202)

    admin.add_routes([web.get("/liveness", probe), web.get("/readiness", probe)])
    admin.add_routes([web.get("/workers", list_all), web.post("/workers", add)])
    admin.add_routes([web.get("/workers/{name:.+}", get), web.delete("/workers/{name:.+}", remove)])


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
