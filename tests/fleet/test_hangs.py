"""A hung engine is told from a quiet one. `hang_timeout_s` is a tenth of its default here."""

import asyncio
import contextlib

import pytest

from pdproxy.fleet import hangs
from pdproxy.fleet.hangs import FIRST_BATCH
from pdproxy.flow.attempts import concurrent
from pdsim.engine import expected_text
from tests.fleet import sick_fleet
from tests.handshakes.rigs import NAMES, rig_for
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

BODY = body_for(CHAT)
RIGHT = expected_text(CHAT, BODY)
QUICK = {"hang_timeout_s": 1, "prefill_policy": "round_robin", "decode_policy": "round_robin"}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {}}}]


@pytest.fixture(autouse=True)
def faster_prefills(monkeypatch):
    monkeypatch.setattr(hangs, "SLOWEST_TOKENS_PER_S", 10 * hangs.SLOWEST_TOKENS_PER_S)


@pytest.fixture(autouse=True)
def engines_start_warm(monkeypatch):
    monkeypatch.setattr(hangs, "FIRST_BATCH", 0)


async def together(story, *cases):
    """These tests mostly wait, so their cases run side by side."""
    await asyncio.gather(*(story(*case) for case in cases))


def probes(engine):
    return [each for each in engine.requests if b"Hello" in each.raw and each.body.get("max_tokens") == 1]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_stopped_core_costs_no_request_with_or_without_counters(engine):
    async def story(role, bare):
        run = await sick_fleet.run(
            engine, role, "stopped", requests=24, clients=12, bare=bare, hang_timeout_s=2
        )
        assert (run.succeeded, run.others_ejected) == (24, 0)

    await together(story, ("prefill", False), ("prefill", True), ("decode", False), ("decode", True))


async def test_streams_move_off_an_engine_that_stops_in_mid_answer_despite_its_keep_alives():
    async with Rig("vllm", 1, 2, **QUICK) as rig:
        quiet = rig.decode.inject("withhold", after_tokens=2, seconds=60, chunks=[": keep-alive\n\n"])
        requests = [rig.start(CHAT, BODY | {"stream": True, "temperature": 0}) for _ in range(2)]
        await quiet.reached.wait()
        rig.decode.sicken("stopped")
        assert {answer.text for answer in await asyncio.gather(*requests)} == {RIGHT}
        assert rig.state_of(rig.decode)["state"] == "hung"
        assert "no progress" in rig.state_of(rig.decode)["problem"]


async def test_a_hang_is_found_even_if_every_client_gives_up_early():
    async def story(engine):
        async with Rig(engine, **QUICK) as rig:
            rig.decode.sicken("stopped")
            for _ in range(3):
                request = rig.start(CHAT, BODY)
                await until(lambda: rig.decode.open_requests)
                request.cancel()
                await rig.idle()
            await until(lambda: rig.state_of(rig.decode)["state"] == "hung", 50)
            assert (await rig.get("/ready")).status == 503
            rig.decode.heal()
            await until(lambda: rig.pool.can_serve)
            assert (await rig.post(CHAT, BODY)).text == RIGHT

    await together(story, ("vllm",), ("sglang",))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_cold_fleet_has_time_for_its_first_batch_and_for_no_later_one(engine, monkeypatch):
    monkeypatch.setattr(hangs, "FIRST_BATCH", FIRST_BATCH)
    async with Rig(engine, disaggregate="always", hang_timeout_s=0.5, outage_wait_s=0) as rig:
        rig.decode.sicken("stopped")
        first = rig.start(CHAT, BODY)
        await until(lambda: "warming up" in (rig.state_of(rig.decode)["problem"] or ""))
        second = rig.start(CHAT, BODY)
        await asyncio.sleep(1)
        rig.decode.heal()
        assert {answer.text for answer in await asyncio.gather(first, second)} == {RIGHT}
        assert not rig.pool.monitor.ejections
        rig.decode.sicken("stopped")
        later = rig.start(CHAT, BODY)
        await until(lambda: rig.state_of(rig.decode)["state"] == "hung", 3)
        rig.decode.heal()
        await later


async def test_a_suspect_that_refuses_the_probe_in_the_end_is_not_left_out():
    async with Rig("vllm", 2, 1, disaggregate="always", **QUICK) as rig:
        await rig.make_bare(rig.prefills)
        for each in rig.prefills:
            each.inject("stall", containing="long")
        holds = [each.inject("hold", containing="Hello") for each in rig.prefills]
        request = rig.start(CHAT, body_for(CHAT, "long " * 20_000))
        await until(lambda: "suspect" in [rig.state_of(each)["state"] for each in rig.prefills])
        request.cancel()
        for each in rig.prefills:
            each.settings.model = "renamed"
        for hold in holds:
            hold.release.set()
        await until(lambda: {rig.state_of(each)["state"] for each in rig.prefills} == {"up"})


async def test_a_request_is_blamed_for_two_hangs_only_while_other_engines_work():
    async def story(decodes, code):
        async with Rig("vllm", 1, decodes, disaggregate="always", outage_wait_s=0, **QUICK) as rig:
            for each in rig.decodes:
                each.sicken("stopped")
            assert (await rig.post(CHAT, BODY)).json["error"]["code"] == code
            for each in rig.decodes:
                each.heal()

    await together(story, (3, "engines_died"), (2, "no_endpoint"))


async def test_a_false_alarm_on_decode_does_not_hide_a_hung_prefill():
    async with Rig("vllm", 1, 2, disaggregate="always", **QUICK) as rig:
        rig.decode.sicken("stopped")
        requests = [rig.start(CHAT, BODY) for _ in range(2)]
        await until(lambda: rig.decode.open_requests and any(each.done() for each in requests))
        rig.prefill.inject("stall", times=None, containing=BODY["messages"][-1]["content"])
        await until(lambda: rig.state_of(rig.decode)["state"] == "hung", 50)
        rig.decode.heal()
        rig.prefill.sicken("stopped")
        await until(lambda: rig.state_of(rig.prefill)["state"] == "hung", 50)
        assert {answer.text for answer in await asyncio.gather(*requests)} == {RIGHT}
        rig.prefill.heal()


async def test_a_sleeping_engine_is_taken_out_before_it_gets_a_request():
    async with Rig("vllm", 1, 2, probe_interval_s=0.01, **QUICK) as rig:
        rig.decode.sicken("asleep")
        await until(lambda: rig.state_of(rig.decode)["state"] == "asleep")
        assert {(await rig.post(CHAT, BODY)).text for _ in range(2)} == {RIGHT}
        assert not rig.decode.requests
        rig.decode.heal()
        await until(lambda: rig.state_of(rig.decode)["healthy"])


async def test_a_tool_call_that_is_held_back_for_longer_than_every_deadline_is_not_cut():
    async def story(engine, bare, after_tokens, chunks):
        async with Rig(engine, 1, 2, silence_timeout_s=1, first_token_timeout_s=1, **QUICK) as rig:
            await rig.make_bare(rig.decodes if bare else [])
            for each in rig.decodes:
                each.inject(
                    "withhold", after_tokens=after_tokens, seconds=2, chunks=chunks, containing="write"
                )
            answer = await rig.post(CHAT, BODY | {"stream": True, "tools": TOOLS})
            assert answer.raw.endswith(b"[DONE]\n\n") and b"error" not in answer.raw
            assert not (await rig.report()).retries and not rig.pool.monitor.ejections

    await together(
        story, ("vllm", False, 2, []), ("vllm", True, 2, [": keep-alive\n\n"]), ("vllm", True, 0, []),
        ("sglang", False, 2, []), ("sglang", True, 2, []),
    )  # fmt: skip


async def test_a_long_cold_prefill_is_not_a_hang_and_a_short_request_behind_it_moves():
    async def story(engine, bare):
        async with Rig(engine, 2, 2, sim={"speed": 1, "step_s": 0.001}, **QUICK) as rig:
            await rig.make_bare(rig.engines if bare else [])
            long = body_for(CHAT, "long " * 20_000)
            request = rig.start(CHAT, long)
            await until(lambda: any(each.open_requests for each in rig.prefills))
            short = await asyncio.gather(*(rig.post(CHAT, BODY) for _ in range(2)))
            assert {answer.text for answer in short} == {RIGHT}
            assert (await request).text == expected_text(CHAT, long)
            assert not max(rig.reports, key=lambda record: record.usage.prompt).retries
            assert not rig.pool.monitor.ejections
            await until(lambda: {rig.state_of(each)["state"] for each in rig.engines} == {"up"})

    await together(story, ("vllm", False), ("vllm", True), ("sglang", False), ("sglang", True))


async def test_the_time_allowed_for_a_prompt_follows_the_speed_that_routing_has_measured():
    sim = {"speed": 1, "prefill_tokens_per_s": 4000, "prefill_overhead_s": 0}
    async with Rig(sim=sim, disaggregate="always") as rig:
        prefill, longest_s = rig.pool.endpoints[rig.prefill.url], rig.pool.hangs.longest_prefill_s
        assert longest_s(prefill, 50_000) == 50_000 / hangs.SLOWEST_TOKENS_PER_S
        await rig.post(CHAT, body_for(CHAT, "word " * 1600, tokens=1))
        assert 50 <= longest_s(prefill, 50_000) < 100
        prefill.progress.counts_chunks = True
        assert longest_s(prefill, 1_000_000) == longest_s(prefill, 32_768)


async def test_a_rank_that_waits_for_another_ranks_long_step_is_not_hung():
    async with Rig(
        "vllm", 1, 1, sim={"speed": 1, "ranks": 2, "lockstep": True}, disaggregate="always", **QUICK
    ) as rig:
        await until(lambda: len(rig.pool.endpoints) == 4)
        await rig.make_bare([rig.prefill])
        long = rig.start(CHAT, body_for(CHAT, "long " * 20_000, tokens=2))
        await until(lambda: rig.prefill.open_requests)
        assert (await rig.post(CHAT, body_for(CHAT, tokens=2))).status == (await long).status == 200
        assert not rig.pool.monitor.ejections


async def test_a_hung_rank_is_taken_out_alone():
    async with Rig("vllm", 1, 1, sim={"ranks": 2}, **QUICK) as rig:
        await until(lambda: len(rig.pool.endpoints) == 4)
        place = rig.decode.dialect.loaded

        def loaded(call):
            return hang() if call.rank == 1 else place(call)

        @contextlib.asynccontextmanager
        async def hang():
            yield await asyncio.Event().wait()

        rig.decode.dialect.loaded = loaded
        assert {a.text for a in await asyncio.gather(*(rig.post(CHAT, BODY) for _ in range(4)))} == {RIGHT}
        assert [rig.pool.endpoints[f"{rig.decode.url}@{rank}"].health.state for rank in (0, 1)] == [
            "up",
            "hung",
        ]
        rig.decode.dialect.loaded = place


@pytest.mark.parametrize("name", NAMES)
async def test_the_probe_works_with_every_handshake_and_leaves_nothing_pinned(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        pool = rig.pool
        prefill, decode = (pool.endpoints[each.url] for each in rig.engines)
        for endpoint, partner in ((prefill, decode), (decode, prefill)):
            assert await pool.monitor.is_sound(endpoint, None)
            assert await pool.monitor.is_sound(endpoint, partner)
        await until(lambda: not any(each.pinned for each in rig.engines))
        rig.decode.sicken("empty")
        assert not await pool.monitor.is_sound(decode, prefill)


async def test_a_prefill_that_hands_its_kv_over_but_never_answers_does_not_pass_a_probe(monkeypatch):
    monkeypatch.setattr(concurrent, "LATE_PREFILL_S", 0.05)
    async with Rig("sglang") as rig:
        prefill, decode = (rig.pool.endpoints[each.url] for each in rig.engines)
        rig.prefill.inject("stall", times=None)
        rig.decode.inject("refuse", status=200, body={"choices": [{"index": 0, "text": "a"}]}, times=None)
        assert not await rig.pool.monitor.passes_probe(prefill)
        assert await rig.pool.monitor.passes_probe(decode)


async def test_a_request_that_stalls_alone_is_retried_once_it_has_outlasted_its_output_limit():
    async def story(fields):
        async with Rig(first_token_timeout_s=0.5, silence_timeout_s=0.2, tpot_target=0.001) as rig:
            rig.decode.inject("stall", after_tokens=0)
            assert (await rig.post(CHAT, body_for(CHAT, tokens=8, **fields))).status == 200
            assert "timeout" in (await rig.report()).retries

    await together(story, ({},), ({"stream": True, "tools": TOOLS},))


async def test_an_engine_whose_counters_move_gets_no_probe():
    async with Rig(sim={"speed": 1, "step_s": 0.03}, hang_timeout_s=3) as rig:
        assert (await rig.post(CHAT, body_for(CHAT, tokens=64))).status == 200
        assert not probes(rig.decode)
        assert sum(probe.path == "/metrics" for probe in rig.decode.probes) > 2


async def test_an_unstreamed_request_that_stalls_in_prefill_is_retried_and_holds_up_nobody():
    async with Rig(first_token_timeout_s=1) as rig:
        stall = rig.prefill.inject("stall")
        long = body_for(CHAT, "long " * 9600)
        request = rig.start(CHAT, long)
        await stall.reached.wait()
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert (await request).text == expected_text(CHAT, long)
        assert [record.retries for record in rig.reports if record.retries] == [["timeout"]]
