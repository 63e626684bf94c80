"""What every handshake must do, against an engine that is as strict as the real one."""

import asyncio
import json

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.engines.private import ANSWER_FIELDS, REQUEST_FIELDS
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.handshakes.rigs import NAMES, counts, generations, paths_of, request, rig_for, right_text
from tests.sim.legs import CHAT, COMPLETIONS, Answer
from tests.support.rig import until

pytestmark = pytest.mark.parametrize("name", NAMES)


def can_split(rig, path, body):
    return rig.pool.handshake.can_split(APIS[path], Body.parse(json.dumps(body).encode()))


async def ask(rig, path, body):
    answer = await rig.post(path, body)
    assert (answer.status, answer.text) == (200, right_text(rig, path, body))
    return answer


async def settled(rig):
    """Nothing is booked, open or pinned."""
    await rig.idle()
    await until(lambda: not any(engine.pinned for engine in rig.engines))
    assert not next(iter(rig.app.pools.flows.values())).dispatcher.ledger.bookings


async def test_every_api_gets_the_right_text_from_prefills_kv_and_prefills_hit_as_usage(name, tmp_path):
    async with rig_for(name, tmp_path, {"scale_out": True}) as rig:
        for path, stream in ((path, stream) for path in paths_of(rig) for stream in (False, True)):
            body = request(path, stream=stream)
            prompt = expected_prompt_tokens(path, body, rig.engine)
            split = can_split(rig, path, body)
            assert split or (name, path) == ("llamacpp", "/v1/messages")
            source = rig.prefill if split else rig.decode
            for turn in ("cold", "warm"):
                hits, computed = source.counters["cached_tokens"], rig.decode.counters["computed_tokens"]
                answer = await ask(rig, path, body)
                hit = source.counters["cached_tokens"] - hits
                assert counts(path, answer) == (prompt, hit, 6)
                assert (hit > prompt / 2) == (turn == "warm")
                if split:  # At most a block is left over for decode.
                    assert rig.decode.counters["computed_tokens"] - computed <= 16
                    report = await rig.report()
                    assert (report.mode, report.retries, report.anomalies) == ("split", [], [])
        await settled(rig)


async def test_decode_gets_the_clients_request_and_prefill_generates_one_token(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        limits = {"max_completion_tokens": 9, "min_tokens": 3}
        body = request(CHAT, "naïve 山", stream=True, temperature=0.25, seed=2**62 + 1, stop=["?"], **limits)
        await ask(rig, CHAT, body)
        (leg,) = generations(rig.decode)
        assert {key: leg.body[key] for key in body} == body
        assert generations(rig.prefill)[0].body["messages"] == body["messages"]
        assert rig.prefill.counters["output_tokens"] == 1


async def test_private_fields_pass_neither_way(name, tmp_path):
    async with rig_for(name, tmp_path, {"scale_out": True}) as rig:
        for path, stream in ((path, stream) for path in paths_of(rig) for stream in (False, True)):
            body = request(path, stream=stream)
            answer = await rig.post(path, body | dict.fromkeys(REQUEST_FIELDS, "forged"))
            assert answer.text == right_text(rig, path, body)
            assert not [field for field in ANSWER_FIELDS if field.encode() in answer.raw]
        assert not [leg for engine in rig.engines for leg in engine.requests if b"forged" in leg.raw]


async def test_requests_at_once_each_get_their_own_kv(name, tmp_path):
    async with rig_for(name, tmp_path, prefills=2, decodes=2, sim={"slots": 2}) as rig:
        bodies = [request(CHAT, f"topic {number}", stream=number % 2 == 0) for number in range(16)]
        await asyncio.gather(*(ask(rig, CHAT, body) for body in bodies))
        assert sum(engine.counters["computed_tokens"] for engine in rig.decodes) <= 16 * len(bodies)
        await settled(rig)


async def test_several_samples_and_several_prompts_are_all_right(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        prompts = ["One " * 30, "Two " * 30]
        for body in (request(COMPLETIONS, n=2), request(COMPLETIONS, prompt=prompts)):
            answer = await rig.post(COMPLETIONS, body)
            if name == "declared-concurrent" and "n" not in body:  # Nothing can serve it whole.
                assert answer.status == 400
                continue
            texts = [choice["text"] for choice in answer.json["choices"]]
            assert texts == [expected_text(COMPLETIONS, body, index) for index in (0, 1)]
        await settled(rig)


async def test_a_hang_up_at_any_stage_ends_the_work(name, tmp_path):
    async with rig_for(name, tmp_path, sim={"lease_s": 0.3}) as rig:
        stages = [(rig.prefill, None), (rig.decode, None), (rig.decode, 0), (rig.decode, 3)]
        for stage, (engine, after_tokens) in enumerate(stages):
            stall = engine.inject("stall", after_tokens=after_tokens)
            client = rig.start(CHAT, request(CHAT, f"stage {stage}", stream=True))
            await stall.reached.wait()
            client.cancel()
            await rig.idle()
            assert generations(engine)[-1].hung_up
        await settled(rig)
        rig.prefill.settings.lease_s = 30
        await ask(rig, CHAT, request(CHAT))


async def test_a_failure_before_the_first_token_is_retried_unseen(name, tmp_path):
    async with rig_for(name, tmp_path, prefills=2, decodes=2) as rig:
        faults = [
            (rig.prefills, "reset", None),
            (rig.prefills, "error", None),
            (rig.decodes, "reset", None),
            (rig.decodes, "error", 0),
        ]
        for number, (engines, kind, after_tokens) in enumerate(faults):
            injected = [engine.inject(kind, after_tokens=after_tokens) for engine in engines]
            body = request(CHAT, f"fault {number}", stream=True)
            asking = asyncio.create_task(ask(rig, CHAT, body))
            # Only the first engine fails. The same failure on both would be the request's own fault.
            reached = [asyncio.create_task(fault.reached.wait()) for fault in injected]
            await asyncio.wait(reached, return_when=asyncio.FIRST_COMPLETED)
            for engine, waiting in zip(engines, reached, strict=True):
                if waiting.cancel():
                    engine.heal()
            answer = await asking
            assert (await rig.report()).retries
            assert counts(CHAT, answer)[::2] == (expected_prompt_tokens(CHAT, body), 6)
            for engine in engines:
                engine.heal()
        assert not any(engine.counters["stale_reads"] for engine in rig.engines)


async def test_a_stream_whose_decode_dies_goes_on_elsewhere(name, tmp_path):
    async with rig_for(name, tmp_path, decodes=2) as rig:
        holds = {engine: engine.inject("hold", after_tokens=3) for engine in rig.decodes}
        body = request(CHAT, stream=True, temperature=0)
        async with rig.http.post(rig.url + CHAT, json=body) as response:
            start = await response.content.readuntil(b'"content":" ')
            await until(lambda: any(hold.reached.is_set() for hold in holds.values()))
            doomed, other = sorted(holds, key=lambda engine: not holds[engine].reached.is_set())
            other.heal()
            await doomed.kill()
            raw = start + await response.read()
        assert Answer(200, raw).text == right_text(rig, CHAT, body)
        assert (await rig.report()).resumes


async def test_a_request_that_prefill_refuses_gets_its_400_once(name, tmp_path):
    async with rig_for(name, tmp_path, sim={"max_model_len": 50}) as rig:
        for number, stream in enumerate((False, True), 1):
            assert (await rig.post(CHAT, request(CHAT, stream=stream))).status == 400
            assert not (await rig.report()).retries
            assert len(rig.prefill.requests) <= number
        await settled(rig)


async def test_kv_that_no_decode_was_asked_for_is_freed(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        if rig.pool.handshake.concurrent or rig.pool.handshake.lease_s is None:
            pytest.skip("prefill holds nothing once it has answered")
        rig.pool.handshake.lease_s = 0  # Every handoff is too old to use.
        assert (await rig.post(CHAT, request(CHAT))).status == 502
        await settled(rig)
        counters = rig.prefill.counters
        assert counters["released"] + counters["collected"] == counters["requests"] > 0
