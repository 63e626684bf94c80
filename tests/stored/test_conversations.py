"""Stored Responses as a client sees them, through the official SDK."""

import asyncio
import json
import re
import secrets
from pathlib import Path

import openai
import pytest

from pdproxy.stored import in_redis, turn
from tests.fleet.world import World
from tests.sim.legs import RESPONSES, body_for
from tests.stored.sdk import LONG, answer_to, client_of, respond
from tests.support.redis import RedisServer
from tests.support.rig import until

TENANTS = {"a": {"keys": ["key-a"]}, "b": {"keys": ["key-b"]}}
TOOLS = [{"type": "function", "name": "look", "description": "Look it up. " * 500, "parameters": {}}]


async def start(site, engine="vllm", prefills=1, replicas=1, sim=None, **settings):
    """Returns a client of each replica. `site` is given the engines and the replicas."""
    sim = {"answer_tokens": 6} | (sim or {})
    site.prefills = [await site.engine("prefill", engine, **sim) for _ in range(prefills)]
    site.decode = await site.engine("decode", engine, **sim)
    settings = {
        "engine": engine,
        "prefill": [{"url": each.url, "bootstrap_port": each.bootstrap_port} for each in site.prefills],
        "decode": [site.decode.url],
        "store_responses": True,
        "redis_prefix": secrets.token_hex(4),
    } | settings
    site.replicas = [await site.replica(**settings) for _ in range(replicas)]
    clients = [client_of(site, replica, "key-a") for replica in site.replicas]
    return clients[0] if replicas == 1 else clients


async def records(site, count):
    def served():
        return [each for replica in site.replicas for each in replica.reports if each.route == RESPONSES]

    await until(lambda: len(served()) >= count)
    return sorted(served(), key=lambda record: record.arrived_at)


async def assert_unknown(client, response_id):
    with pytest.raises(openai.BadRequestError) as caught:
        await respond(client, "More.", response_id)
    assert caught.value.body == {
        "message": f"Previous response with id '{response_id}' not found.",
        "type": "invalid_request_error",
        "param": "previous_response_id",
        "code": "previous_response_not_found",
    }
    for call in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="not found"):
            await call(response_id)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_conversation_moves_between_replicas_and_stays_on_its_cache(
    site, redis_server, engine, stream
):
    clients = await start(
        site, engine, prefills=3, replicas=2, redis_url=redis_server.url, disaggregate="always"
    )
    said, response = [], None
    for number in range(5):
        said.append(f"Question {number}. {LONG}")
        before, response = response, await respond(clients[number % 2], said[-1], response, stream=stream)
        assert response.output_text == answer_to(*said)
        assert (response.store, response.previous_response_id) == (True, before and before.id)
        if before:
            assert response.usage.input_tokens_details.cached_tokens > before.usage.input_tokens - 32
        assert await clients[1 - number % 2].responses.retrieve(response.id) == response
        said.append(response.output_text)
    assert len({(record.session, record.prefill) for record in await records(site, 5)}) == 1
    for request in site.decode.requests:
        assert (request.body["store"], "previous_response_id" in request.body) == (False, False)


async def test_only_items_carry_over_and_a_turn_stores_only_what_is_new(site, redis_server):
    client = await start(site, redis_url=redis_server.url, redis_prefix="new")
    settings = {"instructions": "Be brief. " * 500, "tools": TOOLS}
    first = await respond(client, LONG, temperature=0.5, **settings)
    second = await respond(client, "Two.", first, **settings)
    third = await respond(client, "Three.", second)
    assert third.output_text == answer_to(LONG, first.output_text, "Two.", second.output_text, "Three.")
    assert not {"instructions", "tools", "temperature"} & site.decode.requests[-1].body.keys()
    sizes = [redis_server.client.strlen(f"new:v1:{{responses/}}:{each.id}") for each in (first, second)]
    assert sizes[0] > 15_000 > 2000 > sizes[1] > 0
    for response in (first, second, third):
        assert await client.responses.retrieve(response.id) == response


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_and_reasoning_are_given_back_to_the_engine(site, stream):
    client = await start(site, sim={"reasoning_tokens": 2, "reasoning_parser": "shown"})
    first = await respond(client, "Look.", tools=TOOLS, tool_choice="required", stream=stream)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Found."}
    await respond(client, [result], first, tools=TOOLS, stream=stream)
    question, *output, given = site.decode.requests[-1].body["input"]
    assert (question, given) == ({"role": "user", "content": "Look."}, result)
    assert output == [item.to_dict() for item in first.output]
    assert output[-1]["type"] == "function_call"


async def test_input_items_are_listed_in_pages(site):
    client = await start(site)
    first = await respond(client, [{"role": "user", "content": str(n), "id": "msg_same"} for n in range(24)])
    second = await respond(client, "Last.", first)
    texts = [*map(str, range(24)), first.output_text, "Last."]
    page = await client.responses.input_items.list(second.id)
    assert ([item.content[0].text for item in page.data], page.has_more) == (texts[::-1][:20], True)
    items = [item async for item in client.responses.input_items.list(second.id, order="asc", limit=7)]
    assert [item.content[0].text for item in items] == texts
    assert (items[-2].id, items[-1].content[0].type) == (first.output[0].id, "input_text")
    for wrong in ({"limit": 0}, {"limit": 101}, {"order": "up"}, {"after": "msg_none"}):
        with pytest.raises(openai.BadRequestError) as caught:
            await client.responses.input_items.list(second.id, **wrong)
        assert caught.value.param in wrong


async def test_unknown_foreign_deleted_unstored_and_expired_ids_all_look_the_same(site):
    client = await start(site, tenants=TENANTS)
    kept, deleted = await respond(client, "One."), await respond(client, "Two.")
    unstored = await respond(client, "Three.", kept, store=False)
    assert (unstored.store, unstored.previous_response_id) == (False, kept.id)
    assert unstored.output_text == answer_to("One.", kept.output_text, "Three.")
    await client.responses.delete(deleted.id)
    await assert_unknown(client_of(site, site.replicas[0], "key-b"), kept.id)
    for response_id in (deleted.id, unstored.id, "resp_" + "0" * 48, "links", "{a}:b"):
        await assert_unknown(client, response_id)
    with pytest.raises(openai.AuthenticationError):
        await client_of(site, site.replicas[0], "wrong").responses.retrieve(kept.id)
    assert await client.responses.retrieve(kept.id) == kept

    brief = await start(site, responses_ttl_s=0.01)
    expired = await respond(brief, "One.")
    await asyncio.sleep(0.02)
    await assert_unknown(brief, expired.id)


async def test_a_conversation_outlives_the_deletion_of_its_earlier_responses(site):
    client = await start(site)
    first = await respond(client, "One.")
    hold = site.decode.inject("hold")
    running = asyncio.create_task(respond(client, "Two.", first))
    await hold.reached.wait()
    await client.responses.delete(first.id)  # While its only continuation is being generated.
    hold.release.set()
    second = await running
    third = await respond(client, "Three.", second)
    await client.responses.delete(second.id)
    said = ["One.", first.output_text, "Two.", second.output_text, "Three.", third.output_text, "Four."]
    assert (await respond(client, "Four.", third)).output_text == answer_to(*said)


async def test_a_very_long_chain_starts_afresh_with_its_whole_conversation(site, monkeypatch):
    monkeypatch.setattr(turn, "MAX_LENGTH", 2)
    client, said, response = await start(site), [], None
    for number in range(5):
        said.append(f"Question {number}.")
        response = await respond(client, said[-1], response, instructions="Be brief.")
        assert response.output_text == answer_to(*said, instructions="Be brief.")
        assert await client.responses.retrieve(response.id) == response
        said.append(response.output_text)


async def test_branches_are_sessions_of_their_own_and_a_header_wins(site):
    client = await start(site)
    root = await respond(client, LONG)
    for number in range(3):
        branch = await respond(client, f"Branch {number}.", root)
        assert branch.output_text == answer_to(LONG, root.output_text, f"Branch {number}.")
    named = await respond(client, "Named.", branch, extra_headers={"x-session-id": "mine"})
    await respond(client, "Unnamed.", named)
    one, two, three, four, five, six = (record.session for record in await records(site, 6))
    assert (one == two, five == six, len({two, three, four, five})) == (True, True, 4)


async def test_a_retry_keeps_the_session_and_simultaneous_branches_part_at_their_next_turn(site):
    client = await start(site)
    root = await respond(client, LONG)
    with pytest.raises(openai.BadRequestError):
        await respond(client, "Refused.", root, temperature="hot")
    hold = site.decode.inject("hold", times=3)
    branches = asyncio.gather(*(respond(client, f"Branch {number}.", root) for number in range(3)))
    await until(lambda: site.decode.open_requests == 3)
    hold.release.set()
    for branch in await branches:
        await respond(client, "Next.", branch)
    sessions = [record.session for record in await records(site, 8)]
    assert (len(set(sessions[:5])), len(set(sessions[5:])), sessions[0] in sessions[5:]) == (1, 3, True)


async def test_a_resumed_stream_is_stored_whole_and_a_failed_one_not_at_all(site, redis_server):
    client = await start(site, redis_url=redis_server.url, redis_prefix="cut", max_attempts=2)
    site.decode.inject("reset", after_tokens=3)
    resumed = await respond(client, "One.", stream=True, temperature=0)
    assert (await client.responses.retrieve(resumed.id)).output_text == answer_to("One.")
    site.decode.inject("reset", after_tokens=3, times=None, streams_only=True)
    failed = await site.replicas[0].post(
        path=RESPONSES, stream=True, previous_response_id=resumed.id, tokens=99
    )
    assert failed.events[-1]["type"] == "response.failed"
    assert len(redis_server.client.keys("cut:*:resp_*")) == 1


async def test_the_stored_input_counts_against_the_token_rate(site):
    client = await start(site, tenants={"a": {"keys": ["key-a"], "tokens_per_minute": 2000}})
    second = await respond(client, "Two.", await respond(client, LONG))
    with pytest.raises(openai.RateLimitError):
        await respond(client, "Three.", second)


async def test_a_response_that_does_not_fit_says_that_it_is_not_stored(site, logged):
    client = await start(site, responses_max_bytes=8000)
    first = await respond(client, LONG)
    second = await respond(client, LONG, first)
    assert (first.store, second.store) == (True, False)
    assert len(logged("response_not_stored")) == 1
    await assert_unknown(client, second.id)


@pytest.mark.parametrize("outage", ["kill", "freeze"])
async def test_without_redis_only_requests_that_need_it_fail(site, redis_server, outage, monkeypatch):
    own = site.enter_context(RedisServer())
    client = await start(site, redis_url=redis_server.url, responses_redis_url=own.url, redis_prefix="apart")
    first = await respond(client, "One.")
    assert (len(own.client.keys("*resp_*")), redis_server.client.keys("apart:*resp_*")) == (1, [])
    getattr(own, outage)()
    with monkeypatch.context() as patch:
        patch.setattr(in_redis, "TIMEOUT_S", 0.05)
        for stream in (False, True):
            unstored = await respond(client, "One.", stream=stream)
            assert (unstored.output_text, unstored.store) == (first.output_text, False)
        for call in (
            client.responses.retrieve,
            client.responses.delete,
            lambda id: respond(client, "Two.", id),
        ):
            with pytest.raises(openai.InternalServerError) as caught:
                await call("resp_" + "0" * 48)
            assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
            assert caught.value.code == "store_unavailable"
    own.start() if outage == "kill" else own.thaw()
    assert (await respond(client, "Two.", await respond(client, "One."))).store is True


async def test_a_region_that_hangs_does_not_hold_up_the_conversations_of_this_one(site, monkeypatch):
    world = await World.start(site, lambda name: {"store_responses": True}, answer_tokens=6)
    client, asked = client_of(site, world["us"]), asyncio.Event()
    ours, theirs = [await respond(client_of(site, world[name]), "One.") for name in ("us", "eu")]

    async def hang(*_):
        asked.set()
        await asyncio.Future()

    monkeypatch.setattr("pdproxy.stored.turn.LOADS_AT_ONCE", 1)
    monkeypatch.setattr("pdproxy.stored.in_region.RegionStore.load", hang)
    waiting = asyncio.create_task(respond(client, "Two.", theirs))
    await asked.wait()
    assert (await respond(client, "Two.", ours)).store
    waiting.cancel()


async def test_a_conversation_is_reachable_from_every_region(site):
    def own(name):
        return {"store_responses": True, "tenants": TENANTS}

    world = await World.start(site, own, answer_tokens=6)
    clients = {name: client_of(site, replica, "key-a") for name, replica in world.items()}
    said, response = [], None
    for number, name in enumerate(["eu", "us", "ap", "eu", "us"]):
        said.append(f"Question {number}. {LONG}")
        response = await respond(clients[name], said[-1], response, stream=number % 2 == 1)
        assert (response.output_text, response.store) == (answer_to(*said), True)
        assert await clients["ap"].responses.retrieve(response.id) == response
        said.append(response.output_text)
    assert [len(decode.requests) for _, decode in world.engines.values()] == [0, 5, 0]
    assert len((await clients["us"].responses.input_items.list(response.id)).data) == 9
    await assert_unknown(client_of(site, world["us"], "key-b"), response.id)
    as_a_client = await world["eu"].call("POST", "/pdproxy/v1/responses", {}, {"x-api-key": "key-a"})
    assert as_a_client.status == 401

    await clients["ap"].responses.delete(response.id)
    await assert_unknown(clients["eu"], response.id)
    await world["eu"].stop()
    with pytest.raises(openai.InternalServerError, match="cannot be reached"):
        await respond(clients["us"], "More.", response.previous_response_id)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_without_the_flag_nothing_claims_to_be_stored_and_the_errors_name_it(site, engine):
    client = await start(site, engine, store_responses=False)
    for stream in (False, True):
        response = await respond(client, "One.", stream=stream)
        assert not getattr(response, "store", False)
    with pytest.raises(openai.BadRequestError, match="--store-responses"):
        await respond(client, "Two.", response)
    with pytest.raises(openai.NotFoundError, match="--store-responses"):
        await client.responses.retrieve(response.id)


@pytest.mark.parametrize(
    "field", [{"input": 5}, {"previous_response_id": 5}, {"conversation": "conv_1"}, {"background": True}]
)
async def test_what_cannot_be_served_is_refused_by_name(site, field):
    await start(site)
    answer = await site.replicas[0].post(path=RESPONSES, **field)
    assert (answer.status, answer.json["error"]["param"]) == (400, *field)


async def test_input_is_stored_in_the_bytes_that_were_sent(site):
    client = await start(site)
    text = "A lone \ud800, a line\nbreak, and ] , [ brackets."
    body = json.dumps(body_for(RESPONSES, [{"role": "user", "content": text}]), indent=2).encode()
    async with site.http.post(site.replicas[0].url + RESPONSES, data=body) as answer:
        first = await answer.json()
    second = await respond(client, [], first["id"])
    assert site.decode.requests[-1].body["input"][0]["content"] == text
    assert (await client.responses.input_items.list(second.id)).data[-1].content[0].text == text


@pytest.mark.parametrize(("engine", "sim"), [("vllm", {}), ("vllm", {"scale_out": True}), ("sglang", {})])
async def test_input_tokens_are_counted_as_the_engine_will_count_them(site, engine, sim):
    client = await start(site, engine, sim=sim)
    first = await respond(client, LONG)
    request = {"model": "sim", "input": "Two.", "instructions": "Be brief.", "previous_response_id": first.id}
    counted = await client.responses.input_tokens.count(**request)
    assert counted.input_tokens == (await client.responses.create(**request)).usage.input_tokens
    assert len({record.session for record in await records(site, 2)}) == 1


async def test_an_engine_that_cannot_count_says_so(site):
    client = await start(site, "trtllm", store_responses=False)
    with pytest.raises(openai.BadRequestError, match="cannot count"):
        await client.responses.input_tokens.count(model="sim", input="One.")


async def test_the_example_in_the_docs(site, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/responses.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.setenv("PROXY_KEY", "a-key")
    await start(site, sim={"model": "coder"})
    await asyncio.to_thread(exec, example.replace("http://proxy:8000", site.replicas[0].url), {})
    assert len(site.decode.requests[-1].body["input"]) == 3


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reference_stands_for_the_stored_item(site, stream):
    prefill, decode = await site.pair()
    known = {"a": {"keys": "none"}, "b": {"keys": "other"}}
    replica = await site.replica(
        prefill=[prefill.url], decode=[decode.url], store_responses=True, tenants=known
    )
    client, items, texts = client_of(site, replica), [], []
    for number in range(3):
        items.append({"role": "user", "content": f"Question {number}."})
        texts.append(items[-1]["content"])
        answer = await replica.call(
            "POST", RESPONSES, body_for(RESPONSES, items, stream=stream), {"x-api-key": "none"}
        )
        assert answer.text == answer_to(*texts, max_output_tokens=6)
        (item,) = (answer.events[-1]["response"] if stream else answer.json)["output"]
        streamed = {each.get("item_id") or each.get("item", item)["id"] for each in answer.events}
        assert streamed <= {item["id"]}
        items.append(dict([("type", "item_reference"), ("id", item["id"])][:: 1 if number else -1]))
        texts.append(answer.text)
    await respond(client, [*items, items[0]], store=False)
    unknown = [{"type": "item_reference", "id": "msg_0"}]
    for asking, given in ((client_of(site, replica, "other"), items), (client, unknown)):
        with pytest.raises(openai.BadRequestError, match="Item with id") as caught:
            await respond(asking, given)
        assert caught.value.code == "item_not_found"


async def test_without_storing_a_reference_is_refused_with_the_remedy(site):
    engine = await site.engine("whole")
    client = client_of(site, await site.replica(unsplit=[engine.url]))
    with pytest.raises(openai.BadRequestError, match=r"--store-responses.*store: false"):
        await respond(client, [{"type": "item_reference", "id": "msg_0"}])
    await respond(client, 'What is {"type": "item_reference", "id": "x"}?')


async def test_calls_that_the_engine_made_itself_are_kept_but_not_replayed(site):
    engine = await site.engine("whole")
    client = client_of(site, await site.replica(unsplit=[engine.url], store_responses=True))
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "No mcp_call."}],
    }
    output = [{"type": "mcp_call", "name": "f", "arguments": "{}"}, {"type": "web_search_call"}, said]
    usage = {"input_tokens": 5, "output_tokens": 5}
    engine.inject("refuse", status=200, body={"status": "completed", "output": output, "usage": usage})
    first = await respond(client, "Look it up.")
    assert len((await client.responses.retrieve(first.id)).output) == 3
    wanted = answer_to("Look it up.", "No mcp_call.", "Why?", max_output_tokens=6)
    assert (await respond(client, "Why?", first, max_output_tokens=6)).output_text == wanted
    items = [{"role": "user", "content": "Look it up."}]
    items += [{"type": "item_reference", "id": item.id} for item in first.output]
    assert (
        await respond(client, [*items, {"role": "user", "content": "Why?"}], max_output_tokens=6)
    ).output_text == wanted
