"""Full collections are rare, so a request must free its prompt without one."""

import asyncio
import gc
import sys
import weakref

import pytest

from pdproxy.apis.body import Body
from pdproxy.flow.context import RequestContext
from pdproxy.process import garbage
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until


@pytest.fixture(autouse=True)
def no_automatic_collection():
    gc.collect()
    gc.disable()
    yield
    gc.unfreeze()
    gc.enable()


def calls():
    return sum(type(each) is RequestContext for each in gc.get_objects())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_request_that_has_ended_holds_nothing(engine):
    before = calls()
    async with Rig(engine, decodes=2) as rig:
        for fault in (None, "reset", "error"):
            for stream in (False, True):
                if fault:
                    for decode in rig.decodes:
                        decode.inject(fault, after_tokens=2 * stream)
                assert (await rig.post(CHAT, body_for(CHAT) | {"stream": stream})).status == 200
        assert (await rig.post(CHAT, body_for(CHAT) | {"max_tokens": -1})).status == 400
        hold = rig.prefill.inject("hold")
        request = rig.start(CHAT, body_for(CHAT))
        await hold.reached.wait()
        assert calls() > before
        request.cancel()
        await rig.idle()
        await until(lambda: calls() == before, 3)


async def test_an_open_request_holds_its_prompt_only_once(monkeypatch):
    bodies, parse = [], Body.parse
    monkeypatch.setattr(Body, "parse", lambda raw: bodies.append(raw) or parse(raw))
    async with Rig() as rig:
        hold = rig.decode.inject("hold")
        request = rig.start(CHAT, body_for(CHAT, "A long prompt. " * 2000))
        await hold.reached.wait()
        bodies.append(bytes(100))
        references = [sys.getrefcount(each) for each in bodies]
        request.cancel()
    assert references[0] == references[-1]


async def test_old_cycles_are_collected_once_open_requests_do_not_explain_the_memory(monkeypatch):
    class Node:
        pass

    monkeypatch.setattr(garbage, "_YOUNG_EVERY_S", 0)
    monkeypatch.setattr(garbage, "_YOUNG_PER_LOOK", 1)
    blocks, open_requests = 1000, 100
    monkeypatch.setattr(garbage.sys, "getallocatedblocks", lambda: blocks)
    collecting = asyncio.create_task(garbage.collect_garbage(lambda: open_requests))
    await asyncio.sleep(0.01)
    node = Node()
    node.cycle, alive, blocks = node, weakref.ref(node), 50_000
    await asyncio.sleep(0.01)
    del node
    await asyncio.sleep(0.01)
    assert alive()
    open_requests = 0
    await until(lambda: not alive())
    collecting.cancel()
