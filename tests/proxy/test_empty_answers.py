"""A 200 counts as a success only if a complete answer is in it."""

import json

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support import wire
from tests.support.rig import Rig

ANSWER = {
    "choices": [{"index": 0, "message": {"content": "Half"}, "finish_reason": "stop"}],
    "usage": wire.usage(),
}


@pytest.mark.parametrize(
    ("path", "empty"), [(CHAT, {"choices": []}), (COMPLETIONS, []), (RESPONSES, {}), (MESSAGES, {})]
)
async def test_an_empty_answer_from_either_leg_is_retried(path, empty):
    async with Rig(disaggregate="always") as rig:
        for engine in rig.engines:
            engine.inject("refuse", status=200, body=empty)
        assert (await rig.post(path, body_for(path))).text == expected_text(path, body_for(path))
        assert len((await rig.report()).retries) == 2


@pytest.mark.parametrize("path", ["/tokenize", "/v1/embeddings"])
async def test_an_empty_answer_on_a_forwarded_route_is_a_failure(path):
    async with Rig(max_attempts=1) as rig:
        for engine in rig.engines:
            engine.inject("refuse", path=path, status=200, body={}, times=None)
        assert (await rig.post(path, body_for(COMPLETIONS))).status == 502


async def test_a_stream_that_only_ends_is_retried():
    async with Rig(disaggregate="always") as rig:
        rig.decode.inject("raw", chunks=[wire.chunk(delta={"role": "assistant"}), wire.DONE])
        assert (await rig.post(CHAT, body_for(CHAT, stream=True))).text == expected_text(CHAT, body_for(CHAT))


@pytest.mark.parametrize("kept_alive", [False, True])
async def test_json_in_place_of_a_stream_is_an_error(kept_alive):
    async with Rig(keep_alive_s=0.02 if kept_alive else 60, max_attempts=1, disaggregate="always") as rig:
        pieces = [" "] * 4 + [json.dumps(ANSWER)]
        rig.decode.inject("raw", content_type="application/json", chunks=pieces, seconds=0.03)
        answer = await rig.post(CHAT, body_for(CHAT, stream=True))
    assert b"HTTP/1.1" not in answer.raw and b"Half" not in answer.raw
    error = answer.events[-1] if kept_alive else answer.json
    assert (answer.status, error["error"]["code"]) == (200 if kept_alive else 502, "engine_failed")


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_was_cut_by_preemption_is_not_a_success(stream):
    body = body_for(CHAT, stream=stream, temperature=0)
    choice = {"index": 0, "finish_reason": "stop", "stop_reason": "recomputed"}
    async with Rig(disaggregate="always") as rig:
        if stream:
            start = wire.chunk(delta={"role": "assistant"}) + wire.chunk(expected_text(CHAT, body)[:4])
            rig.decode.inject(
                "raw", chunks=[start, wire.event({"choices": [choice | {"delta": {}}]}), wire.DONE]
            )
        else:
            rig.decode.inject(
                "refuse", status=200, body=ANSWER | {"choices": [ANSWER["choices"][0] | choice]}
            )
        answer = await rig.post(CHAT, body)
    assert b"recomputed" not in answer.raw and answer.text == expected_text(CHAT, body)


async def test_a_message_that_was_cut_by_preemption_is_not_a_success():
    body, cut = body_for(MESSAGES), {"stop_reason": "stop_sequence", "stop_sequence": "recomputed"}
    async with Rig(disaggregate="always") as rig:
        message = {"type": "message", "content": [{"type": "text", "text": "Cut"}], **cut}
        rig.decode.inject("refuse", status=200, body=message)
        assert (await rig.post(MESSAGES, body)).text == expected_text(MESSAGES, body)
