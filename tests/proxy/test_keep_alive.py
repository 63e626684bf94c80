"""A quiet stream gets signs of life that its client sees, and that the official SDKs accept."""

import anthropic
import openai
import pytest
from openai.types.responses import ResponseCreatedEvent

from pdproxy.front.headers import session
from pdsim.engine import expected_text
from tests.fleet.site import Site
from tests.fleet.world import World
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

QUIET_S = 0.01
WAIT = {"kind": "delay", "seconds": 0.06}


async def stream_with_sdk(rig, path, body):
    """The text, by way of the SDK's helper that checks the order of the events."""
    if path == MESSAGES:
        async with rig.anthropic().messages.stream(extra_body={"temperature": 0}, **body) as stream:
            return await stream.get_final_text()
    client, body = rig.openai(), body | {"temperature": 0}
    if path == COMPLETIONS:
        chunks = await client.completions.create(**body, stream=True)
        return "".join([chunk.choices[0].text async for chunk in chunks])
    if path == CHAT:
        async with client.chat.completions.stream(**body) as stream:
            return "".join([event.delta async for event in stream if event.type == "content.delta"])
    async with client.responses.stream(**body) as stream:
        events = [event async for event in stream]
    assert_one_response([event.to_dict(warnings=False) for event in events])
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def assert_one_response(events):
    kinds = [event["type"] for event in events]
    assert (kinds[0], kinds.count("response.created")) == ("response.created", 1)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_the_sdks_get_the_whole_answer_after_a_wait_a_retry_or_a_resume(engine):
    stories = [
        [WAIT],
        [WAIT | {"after_tokens": 2}],
        [WAIT, {"kind": "refuse", "status": 500}],
        [WAIT, {"kind": "reset", "after_tokens": 2}],
    ]
    for number, faults in enumerate(stories):
        async with Rig(engine, keep_alive_s=QUIET_S, disaggregate="always") as rig:
            for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
                for engine_at_fault, fault in zip((rig.prefill, rig.decode), faults, strict=False):
                    (rig.decode if number == 1 else engine_at_fault).inject(**fault)
                body = body_for(path)
                assert await stream_with_sdk(rig, path, body) == expected_text(path, body)
                assert len((await rig.report()).retries) == len(faults) - 1


async def test_the_sdks_raise_the_error_that_follows_a_wait():
    async with Rig(keep_alive_s=QUIET_S, disaggregate="always") as rig:
        for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
            rig.prefill.inject(**WAIT)
            rig.decode.inject("refuse", status=400, body={"error": {"message": "too hot"}})
            with pytest.raises((openai.APIError, anthropic.APIStatusError), match="too hot"):
                await stream_with_sdk(rig, path, body_for(path))
        rig.prefill.inject(**WAIT)
        rig.decode.inject("refuse", status=400)
        assert_one_response((await rig.post(RESPONSES, body_for(RESPONSES, stream=True))).events)


@pytest.mark.parametrize(
    ("path", "kinds"),
    [(RESPONSES, [b"response.created", b"keepalive", b"keepalive"]), (MESSAGES, [b"ping"] * 3)],
)
async def test_events_with_data_arrive_while_the_engine_is_still_silent(path, kinds):
    async with Rig(keep_alive_s=QUIET_S) as rig:
        hold = rig.prefill.inject("hold")
        async with rig.http.post(rig.url + path, json=body_for(path, stream=True)) as response:
            for kind in kinds:
                assert (await response.content.readuntil(b"\n\n")).startswith(b"event: %b\ndata: {" % kind)
            hold.release.set()
            await response.read()


async def test_a_response_that_the_proxy_opened_is_stored_under_that_id():
    async with Rig(keep_alive_s=QUIET_S, store_responses=True) as rig:
        rig.prefill.inject(**WAIT)
        answer = await rig.post(RESPONSES, body_for(RESPONSES, stream=True))
        assert_one_response(answer.events)
        assert answer.events[1]["type"] == "keepalive"
        created = ResponseCreatedEvent.model_validate(answer.events[0])
        assert (await rig.get(f"{RESPONSES}/{created.response.id}")).json == answer.events[-1]["response"]


async def test_a_response_is_opened_once_when_another_region_serves_it():
    async with Site() as site:
        world = await World.start(site, lambda name: {"keep_alive_s": 0.05})
        regions = world["us"].app.pools.regions
        name = next(str(n) for n in range(999) if regions.home(session(str(n), {}, "", "sim")) == "eu")
        for engine in world.engines["eu"]:
            engine.inject("delay", seconds=0.2)
        answer = await world["us"].post({"x-session-id": name}, RESPONSES, stream=True)
        assert_one_response(answer.events)
        assert "keepalive" in [event["type"] for event in answer.events]
        assert answer.text and not any(engine.requests for engine in world.engines["us"])
