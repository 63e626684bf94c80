"""Helper calls, forwarded routes and slices obey the same limits as any other attempt."""

import asyncio
import json

import pytest

from pdproxy.apis.errors import Refusal
from pdproxy.flow import writer
from pdproxy.flow.context import replace
from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, body_for
from tests.support.rig import Rig


async def test_a_helper_call_that_stalls_has_the_streams_deadlines():
    async with Rig(first_token_timeout_s=0.5, max_attempts=2, disaggregate="always") as rig:
        rig.decode.inject("error", after_tokens=3)
        rig.prefill.inject("delay", seconds=0)
        stall = rig.prefill.inject("stall", times=None)
        request = rig.start(CHAT, body_for(CHAT, tokens=20, stream=True))
        answer = await asyncio.wait_for(request, 15)
        assert stall.reached.is_set() and "error" in answer.events[-1]


@pytest.mark.parametrize("max_attempts", [1, 2])
async def test_a_forwarded_route_gets_max_attempts(max_attempts):
    async with Rig(decodes=3, max_attempts=max_attempts) as rig:
        faults = [engine.inject("refuse", path="/tokenize", status=503, times=None) for engine in rig.engines]
        assert (await rig.post("/tokenize", body_for(COMPLETIONS))).status == 503
        assert sum(fault.reached.is_set() for fault in faults) == max_attempts
        assert len((await rig.report()).attempts) == max_attempts


async def test_an_observer_that_raises_costs_nobody_else_the_record(tmp_path):
    async with Rig(usage_file=tmp_path / "usage") as rig:
        rig.app.observers.insert(0, lambda record: 1 / 0)
        assert (await rig.post(CHAT, body_for(CHAT))).status == 200
        await rig.report()
    assert json.loads((tmp_path / "usage").read_text())["output_tokens"] == 6


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_whose_ending_is_refused_ends_in_that_error(stream):
    async def refuse(ending):
        assert b"[DONE]" in ending or not stream
        raise Refusal(503, "engine_busy", "It could not be stored.")

    async def prepare(context):
        return replace(context, finalize=refuse)

    async with Rig() as rig:
        rig.app.preparers.append(prepare)
        answer = await rig.post(CHAT, body_for(CHAT, stream=stream))
    assert b"[DONE]" not in answer.raw and b"could not be stored" in answer.raw
    assert expected_text(CHAT, body_for(CHAT)).startswith(answer.text) if stream else answer.status == 503


def test_a_response_cannot_start_twice_or_go_on_after_its_end():
    streaming = writer.BufferWriter()
    streaming.write(b"data: 1\n\n")
    assert not streaming.can_restart
    with pytest.raises(RuntimeError, match="STREAMING"):
        streaming.reply(200, b"{}")
    streaming.write(b"", last=True)
    with pytest.raises(RuntimeError, match="DONE"):
        streaming.write(b"data: 2\n\n")
