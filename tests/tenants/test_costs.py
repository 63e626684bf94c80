"""Every route passes the tenant's limits before it costs anything, and every byte that is held counts."""

import asyncio
import socket
from collections import Counter

import pytest

from pdproxy.stored.in_memory import MemoryStore
from pdproxy.stored.turn import LOADS_AT_ONCE
from tests.sim.legs import CHAT, RESPONSES, body_for
from tests.support.rig import Rig, until
from tests.tenants.test_auth import bearing, tenants

KEY = bearing("a")


@pytest.fixture
def loads(monkeypatch):
    """The ids of the chains that were loaded. Each load takes a moment, as it does from Redis."""
    loaded, load = [], MemoryStore.load

    async def slow_load(store, tenant, response_id):
        loaded.append(response_id)
        await asyncio.sleep(0.02)
        return await load(store, tenant, response_id)

    monkeypatch.setattr(MemoryStore, "load", slow_load)
    return loaded


async def test_a_request_over_its_rate_is_refused_before_its_body_has_come():
    async with Rig(tenants=tenants(a={"requests_per_minute": 1})) as rig:
        assert (await rig.post(CHAT, b"not JSON", KEY)).status == 400
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.app.port)
        writer.write(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nX-Api-Key: a\r\nContent-Length: 999999\r\n\r\n")
        assert (await asyncio.wait_for(reader.readline(), 5)).startswith(b"HTTP/1.1 429")
        writer.close()
        assert (await rig.get("/v1/models", KEY)).status == 200


@pytest.mark.parametrize(
    ("terms", "model", "statuses", "most_loads"),
    [
        ({"requests_per_minute": 1}, "sim", {429}, 0),
        ({"models": ["sim"]}, "other", {404}, 0),
        ({"tokens_per_minute": 3000}, "sim", {200, 429}, LOADS_AT_ONCE + 1),
    ],
)
async def test_a_refused_request_loads_no_stored_chain(loads, terms, model, statuses, most_loads):
    async with Rig(store_responses=True, tenants=tenants(a=terms)) as rig:
        first = (await rig.post(RESPONSES, body_for(RESPONSES, "word " * 1600), KEY)).json["id"]
        body = body_for(RESPONSES, model=model, previous_response_id=first)
        answers = await asyncio.gather(*(rig.post(RESPONSES, body, KEY) for _ in range(50)))
        assert {each.status for each in answers} == statuses
        assert len(loads) <= most_loads


async def test_the_routes_of_stored_responses_count_against_the_request_rate():
    async with Rig(store_responses=True, tenants=tenants(a={"requests_per_minute": 3})) as rig:
        path = f"{RESPONSES}/{(await rig.post(RESPONSES, body_for(RESPONSES), KEY)).json['id']}"
        answers = [await rig.get(path + ending, KEY) for ending in ("", "/input_items") * 2]
        assert [each.status for each in answers] == [200, 200, 429, 429]


async def test_answers_that_are_never_read_are_counted_and_stop_their_connection():
    settings = {"store_responses": True, "tenants": tenants(a={"max_concurrent_requests": 1})}
    async with Rig(**settings, sim={"max_model_len": 10**6}) as rig:
        stored = (await rig.post(RESPONSES, body_for(RESPONSES, "word " * 200_000), KEY)).json["id"]
        request = f"GET {RESPONSES}/{stored}/input_items HTTP/1.1\r\nHost: x\r\nX-Api-Key: a\r\n\r\n"
        with socket.create_connection(("127.0.0.1", rig.app.port)) as client:
            client.sendall(request.encode() * 100)
            await until(lambda: rig.app.state()["buffered_bytes"] and not rig.app.state()["open_requests"])
            assert (await rig.post(CHAT, body_for(CHAT), KEY)).json["error"]["code"] == "concurrency_limit"
            assert Counter(each.method for each in rig.reports)["GET"] < 20
            assert 0 < rig.app.state()["buffered_bytes"] < 1_200_000
        await rig.idle()
        assert (await rig.post(CHAT, body_for(CHAT), KEY)).status == 200
