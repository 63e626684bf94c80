"""What the real clients do behind pdproxy. The engines are simulated, and their model follows a script."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise

import pytest

from pdproxy.apis.body import Body
from pdsim.engine.faults import Fault
from tests.agents.clients import KEY, MODEL, AgentsSdk, ClaudeCode, Codex, OpenCode, VercelSdk
from tests.agents.model import Says, scripted
from tests.sim.legs import CHAT, RESPONSES
from tests.support.rig import Rig, until

COMMAND = "echo RESULT-$((6 * 7)) | tee -a ran.txt"
DONE = "The work is finished."
LATE_S = 0.6
"""Long enough for the proxy to have sent the stream's headers and a keep-alive comment."""


class World:
    """One client, in front of a proxy with three prefill and two decode engines."""

    def __init__(self, client, folder, stack):
        self._client, self._folder, self._stack = client, folder, stack
        self.script = lambda prompt: Says(DONE)
        self.prompts = []
        """Those that the model answered."""

    async def start(self, **settings):
        sim = {"model": MODEL, "answer_tokens": 8}
        settings |= {"store_responses": issubclass(self._client, AgentsSdk), "disaggregate": "always"}
        self.rig = await self._stack.enter_async_context(Rig(prefills=3, decodes=2, sim=sim, **settings))
        self.agent = self._client(self.rig.url, self._folder)
        return self.agent

    def answer(self, call):
        self.prompts.append(call.choices[0].prompt.decode())
        return self.script(self.prompts[-1])

    @property
    def requests(self):
        """The records of the client's requests to generate."""
        return [record for record in self.rig.reports if record.session]

    def use_a_tool(self, prompt):
        return Says(DONE) if "RESULT-42" in prompt else self.agent.shell(COMMAND)

    def assert_done(self, run):
        assert (run.status, DONE in run.output) == (0, True)

    def assert_tool_ran_once(self):
        assert (self.agent.work / "ran.txt").read_text() == "RESULT-42\n"

    def assert_stayed_on_its_cache(self, requests=None):
        """One session, whose every turn went to one prefill engine and found the turn before it there."""
        served = [record for record in requests or self.requests if record.status == 200]
        assert len(served) > 1
        assert len({(record.session, record.prefill) for record in served}) == 1
        for before, after in pairwise(served):
            assert after.usage.cached >= 0.95 * before.usage.prompt


@pytest.fixture(params=[ClaudeCode, OpenCode, Codex, AgentsSdk])
async def world(request, tmp_path, monkeypatch):
    async with AsyncExitStack() as stack:
        world = World(request.param, tmp_path, stack)
        monkeypatch.setattr("pdsim.engine.server.Generation", scripted(world.answer))
        yield world


async def test_a_tool_call_and_a_second_turn(world):
    agent = await world.start()
    world.script = world.use_a_tool
    world.assert_done(await agent.ask("Run the command."))
    world.assert_done(await agent.ask("Thank you."))
    world.assert_tool_ran_once()
    assert [record.status for record in world.requests] == [200] * 3
    world.assert_stayed_on_its_cache()


async def test_a_sub_agent_is_a_session_of_its_own(world):
    def script(prompt):
        if "MAIN-TASK" not in prompt:  # The sub-agent's.
            return Says("HELPER-REPORT") if "RESULT-42" in prompt else agent.shell(COMMAND)
        if "HELPER-REPORT" in prompt:
            return Says(DONE)
        return agent.wait_for_helper(prompt) if "SIDE-TASK" in prompt else agent.delegate("SIDE-TASK")

    agent = await world.start()
    world.script = script
    world.assert_done(await agent.ask("MAIN-TASK"))
    world.assert_tool_ran_once()
    main = world.requests[0].session
    world.assert_stayed_on_its_cache([record for record in world.requests if record.session == main])
    if not isinstance(agent, AgentsSdk):  # Its sub-agents send their whole input, and name no session.
        world.assert_stayed_on_its_cache([record for record in world.requests if record.session != main])


@pytest.mark.parametrize("late", [False, True], ids=["before_keep_alive", "after_keep_alive"])
async def test_the_client_recognises_an_overflow(world, late):
    agent = await world.start(keep_alive_s=0.1 if late else 60)
    world.script = lambda prompt: Says(f"SUMMARY {DONE}" if "summary" in prompt[-8000:].lower() else DONE)
    world.assert_done(await agent.ask("OLD-TEXT " + "alpha beta " * 9000))
    world.assert_done(await agent.ask("MORE-TEXT " + "epsilon zeta " * 5000))
    world.assert_stayed_on_its_cache()
    for engine in world.rig.engines:  # The client believes that the model has room for 200,000 tokens.
        engine.settings.max_model_len = world.requests[-1].usage.prompt + 3000
        if late and engine.role == "prefill":
            engine.inject("delay", seconds=LATE_S, times=None)

    run = await agent.ask("NEW-TEXT " + "gamma delta " * 1500)
    assert world.requests[2].status == 400
    if isinstance(agent, Codex | AgentsSdk):  # They stop at once, and leave the decision to their user.
        assert (
            "ran out of room" if isinstance(agent, Codex) else "code context_length_exceeded"
        ) in run.output
        assert len(world.requests) == 3
        return
    assert DONE in run.output  # OpenCode finishes too, but then exits with status 1.
    assert "SUMMARY" in world.prompts[-1]
    assert len(world.prompts[-1]) < len(world.prompts[1])


@pytest.mark.parametrize("late", [False, True], ids=["before_keep_alive", "after_keep_alive"])
async def test_busy_engines_make_the_client_back_off_and_retry(world, late):
    agent = await world.start(keep_alive_s=0.1 if late else 60, max_attempts=1)
    world.script = world.use_a_tool
    for engine in world.rig.prefills:
        if late:  # A stream that begins with an error.
            chunks = [": busy\n\n"] * 3
            engine.inject("raw", status=503, chunks=chunks, seconds=LATE_S / 3, times=None)
        else:
            engine.inject("refuse", status=503, times=None)
    running = asyncio.create_task(agent.ask("Run the command."))
    await until(lambda: len(world.requests) == 2 or running.done(), 90)
    for engine in world.rig.prefills:
        engine.heal()
    if late and isinstance(agent, AgentsSdk):
        assert "APIError with code server_error" in (await running).output
        return
    world.assert_done(await running)
    refused, again, *_ = world.requests
    assert (refused.status, again.status) == (503, 503)
    assert again.arrived_at - refused.ended_at > 0.1
    world.assert_tool_ran_once()
    world.assert_stayed_on_its_cache()


async def test_a_client_waits_through_a_long_silence_before_the_first_token(world):
    agent = await world.start(keep_alive_s=0.2)
    if isinstance(agent, Codex):  # The default is 300 s, which comments do not extend.
        agent.provider_options = "stream_idle_timeout_ms = 1500"
    world.script = lambda prompt: Says(DONE)
    for engine in world.rig.prefills:
        engine.inject("delay", seconds=4, times=None)
    world.assert_done(await agent.ask("Say that you are done."))
    assert {record.status for record in world.requests} == {200}


async def test_a_rate_limit_makes_the_client_wait_and_retry(world):
    agent = await world.start(tenants={"team": {"keys": [KEY], "requests_per_minute": 30}})
    world.script = world.use_a_tool

    async def use_up_the_rate():
        """As a colleague with the same key. The engine refuses these requests, so the model sees none."""
        while (
            await world.rig.post(CHAT, {"model": MODEL}, {"Authorization": f"Bearer {KEY}"})
        ).status != 429:
            pass

    await use_up_the_rate()
    running = asyncio.create_task(agent.ask("Run the command."))
    while not (running.done() or any(record.status == 429 for record in world.requests)):
        await use_up_the_rate()
        await asyncio.sleep(0.02)
    world.assert_done(await running)
    statuses = [record.status for record in world.requests]
    refused, again, *_ = world.requests[statuses.index(429) :]
    assert again.arrived_at - refused.ended_at > 0.9
    world.assert_tool_ran_once()
    world.assert_stayed_on_its_cache()


async def test_a_stream_cut_in_a_tool_call_runs_the_tool_once(world):
    def script(prompt):
        cut = Fault("reset", after_tokens=4) if len(world.prompts) == 1 else None
        return replace(world.use_a_tool(prompt), fault=cut)

    agent = await world.start()
    world.script = script
    run = await agent.ask("Run the command.")
    assert world.requests[0].outcome == "stream_broken"
    if isinstance(agent, AgentsSdk):  # It does not retry an error inside a stream, so its user does.
        assert "APIError with code server_error" in run.output
        assert not (agent.work / "ran.txt").exists()
        run = await agent.ask("Run the command.")
    world.assert_done(run)
    world.assert_tool_ran_once()
    world.assert_stayed_on_its_cache()


@pytest.mark.parametrize("world", [Codex], indirect=True)
async def test_codex_leaves_websockets_at_the_first_refusal(world):
    agent = await world.start()
    agent.provider_options = "supports_websockets = true"
    world.assert_done(await agent.ask("Hello."))
    assert [record.status for record in world.rig.reports if record.route == RESPONSES] == [426, 200]


@pytest.mark.parametrize("world", [VercelSdk], indirect=True)
async def test_vercels_sdk_refers_to_stored_items_in_a_tool_loop(world, monkeypatch):
    bodies, parse = [], Body.parse
    monkeypatch.setattr(Body, "parse", lambda raw: bodies.append(raw) or parse(raw))
    agent = await world.start()
    world.script = lambda prompt: (
        world.use_a_tool(prompt) if "Run the command." in prompt else Says("FIRST-ANSWER")
    )
    world.assert_done(await agent.ask("Hello.\nRun the command.\nThank you."))
    world.assert_tool_ran_once()
    assert [record.status for record in world.rig.reports] == [200] * 4
    assert sum(b'"item_reference"' in body for body in bodies) == 3
    assert all(text in world.prompts[-1] for text in ("FIRST-ANSWER", "tee -a ran.txt", "RESULT-42", DONE))
