"""The limits on waiting apply to every kind of request."""

import asyncio

from tests.sim.legs import CHAT, MESSAGES, body_for
from tests.support.rig import Rig, until

FORWARDED = {
    "/tokenize": {"model": "sim", "prompt": "Hello"},
    "/v1/messages/count_tokens": body_for(MESSAGES),
    "/v1/responses/input_tokens": {"model": "sim", "input": "Hello"},
}


async def lose_every_engine(rig):
    for engine in rig.engines:
        await engine.kill()
    await until(lambda: not any(rig.pool.usable.values()))


async def test_the_request_timeout_ends_an_unstreamed_wait_in_the_queue_but_no_stream():
    async with Rig(request_timeout_s=0.1, outage_wait_s=600) as rig:
        await lose_every_engine(rig)
        stream = rig.start(CHAT, body_for(CHAT, stream=True))
        async with asyncio.timeout(10):
            answer = await rig.post(CHAT, body_for(CHAT))
            assert (answer.status, answer.json["error"]["code"]) == (504, "timeout")
            assert (await rig.post("/tokenize", FORWARDED["/tokenize"])).status == 503
        await rig.decode.restart()
        assert (await stream).text


async def test_requests_that_generate_nothing_wait_through_a_short_outage():
    async with Rig(outage_wait_s=600) as rig:
        await lose_every_engine(rig)
        held = [rig.start(path, body) for path, body in FORWARDED.items()]
        await until(lambda: rig.app.state()["open_requests"] == len(held) or rig.reports)
        await rig.prefill.restart()
        assert [answer.status for answer in await asyncio.gather(*held)] == [200] * len(held)


async def test_they_are_refused_once_the_outage_is_old():
    async with Rig(outage_wait_s=0.1) as rig:
        await lose_every_engine(rig)
        for _ in range(2):
            answer = await rig.post("/tokenize", FORWARDED["/tokenize"])
            assert (answer.status, answer.json["error"]["code"]) == (503, "no_endpoint")
