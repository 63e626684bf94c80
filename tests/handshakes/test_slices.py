"""Slices are true prefixes of the real prompt, on every engine and API, and change nothing for the client."""

from contextlib import asynccontextmanager

import pytest

from pdproxy.apis import APIS
from pdsim.engine import expected_prompt_tokens, expected_text, model
from tests.handshakes.rigs import counts, rig_for
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKEN_IDS, body_for
from tests.support.agent_talk import talk
from tests.support.rig import until

TEMPLATE = {"drops_old_reasoning": True}
PAGE = "A line of some source file. " * 150
BLOCK_TOKENS = 16
ENGINES = {
    "vllm with render routes": ("vllm", {"scale_out": True}),
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {"ranks": 2, "lockstep": False}),
    "older sglang": ("sglang", {"ranks": 2, "lockstep": False, "answers_alone": False}),
}
every_engine = pytest.mark.parametrize("engine", ENGINES)


@asynccontextmanager
async def slicing(engine, folder, **sim):
    """A pool that slices prompts of over 4,500 tokens, at about every 1,500."""
    name, options = ENGINES[engine]
    rig = rig_for(name, folder, sim=TEMPLATE | options | sim)
    async with rig.prefill, rig.decode:
        rig.engines = []
        rig.settings["prefill"] = [{"url": rig.prefill.url, "tokens_per_s": 1000}]
        async with rig:
            await until(lambda: rig.app.clients.ready)
            for _ in range(4):  # Only a pool with traffic slices.
                await rig.post(CHAT, body_for(CHAT))
            for each in (rig.prefill, rig.decode):
                each.counters.clear()
                each.requests.clear()
            yield rig
            await rig.prefill.idle()


def long_request(path, text=PAGE, calls=(2, 2, 6), **more):
    body = body_for(path, text * sum(calls), cache_salt=path, **more)
    return body | talk(path, text, calls) if APIS[path].turns_field else body


def served_paths(rig):
    return sorted(rig.pool.handshake.paths - (set() if rig.prefill.settings.scale_out else {TOKEN_IDS}))


def prompt_of(rig, path, body):
    return rig.prefill.dialect.parse(APIS[path].name, body).choices[0].prompt


def slices_sent(rig):
    """Prefill's answered generation requests, less the real one."""
    return [each for each in rig.prefill.requests if each.path in APIS and each.status == 200][:-1]


async def assert_served_well(rig, path, body, cached=0):
    """Returns the number of slices."""
    rig.prefill.requests.clear()
    rig.prefill.counters.clear()
    answer, prompt = await rig.post(path, body), expected_prompt_tokens(path, body, rig.engine, **TEMPLATE)
    assert answer.text == expected_text(path, body, dialect=rig.engine, **TEMPLATE)
    assert counts(path, answer)[:2] == (prompt, cached)
    slices, real = slices_sent(rig), prompt_of(rig, path, body)
    for each in slices:
        assert real.startswith(prompt_of(rig, each.path, each.body).removesuffix(b"<|assistant|>\n"))
    assert rig.prefill.counters["computed_tokens"] <= prompt - cached + 2 * BLOCK_TOKENS * len(slices)
    assert (await rig.report()).slices == len(slices)
    return len(slices)


@every_engine
async def test_a_cold_prompt_is_computed_once_in_true_prefixes(engine, tmp_path):
    async with slicing(engine, tmp_path) as rig:
        for path in served_paths(rig):
            assert await assert_served_well(rig, path, long_request(path)) >= 2, path
            assert bool(len(rig.decode.requests) > 1) == (engine == "older sglang")
            rig.decode.requests.clear()


@pytest.mark.parametrize("engine", ["vllm with render routes", "vllm", "sglang"])
async def test_the_warm_start_of_a_sliced_prompt_is_reported_as_cached(engine, tmp_path):
    async with slicing(engine, tmp_path, ranks=1) as rig:
        for path in (CHAT, MESSAGES, RESPONSES):
            warm = counts(path, await rig.post(path, long_request(path, calls=(2,))))[0]
            body = long_request(path, calls=(10,))
            assert await assert_served_well(rig, path, body, cached=warm - warm % BLOCK_TOKENS) >= 2


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_slices_by_ids_tokenize_once_and_keep_the_cache_key(engine, tmp_path):
    async with slicing(engine, tmp_path) as rig:
        await assert_served_well(rig, CHAT, long_request(CHAT, priority=3))
        assert [each.path for each in rig.prefill.requests].count("/tokenize") == 1
        for each in slices_sent(rig):
            assert (each.body["model"], each.body["cache_salt"], each.body["priority"]) == ("sim", CHAT, 3)
            assert len(each.body["prompt"]) % BLOCK_TOKENS == 1, (
                "with drafts, the last page needs a token after it"
            )


@every_engine
async def test_a_prompt_that_is_too_long_gets_the_engines_400_before_any_slice(engine, tmp_path):
    async with slicing(engine, tmp_path) as rig:
        for path in served_paths(rig):
            body = long_request(path, stream=True)
            tokens = expected_prompt_tokens(path, body, rig.engine, **TEMPLATE)
            await set_context(rig, int(tokens / 1.04))
            answer = await rig.post(path, body)
            assert (answer.status, str(tokens).encode() in answer.raw) == (400, True), path
        assert not rig.prefill.counters["computed_tokens"]


@pytest.mark.parametrize(("engine", "limit"), [("sglang", 2000), ("vllm", 20_000)])
async def test_so_does_an_output_limit_that_the_engine_would_refuse(engine, limit, tmp_path):
    async with slicing(engine, tmp_path, max_model_len=12_000) as rig:
        assert (await rig.post(CHAT, long_request(CHAT, max_tokens=limit))).status == 400
        assert not rig.prefill.counters["computed_tokens"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_prompt_that_only_just_fits_is_still_sliced(engine, tmp_path):
    async with slicing(engine, tmp_path) as rig:
        body = long_request(RESPONSES)
        await set_context(rig, expected_prompt_tokens(RESPONSES, body, rig.engine, **TEMPLATE) + 10)
        assert await assert_served_well(rig, RESPONSES, body) >= 2


async def set_context(rig, tokens):
    rig.prefill.settings.max_model_len = rig.decode.settings.max_model_len = tokens
    facts = lambda: [each.facts for each in rig.pool.endpoints.values()]  # noqa: E731
    await until(lambda: all(tokens - 1 <= (each.context_tokens or 0) <= tokens for each in facts()))


async def test_ids_that_were_not_the_real_prompts_are_not_used_again(tmp_path):
    async with slicing("vllm", tmp_path) as rig:
        body = long_request(CHAT)
        other_rendering = model.to_ids(b"<other>\n" + prompt_of(rig, CHAT, body))
        rig.prefill.inject(
            "refuse", path="/tokenize", status=200, body={"tokens": other_rendering}, times=None
        )
        assert (await rig.post(CHAT, body)).text == expected_text(CHAT, body, **TEMPLATE)
        assert "slice_mismatch" in (await rig.report()).anomalies
        await rig.post(CHAT, body)  # A hit shows routing that the endpoint does keep a cache.
        assert await assert_served_well(rig, CHAT, body | {"cache_salt": "cold"}) >= 2


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_after_a_refused_slice_the_rest_is_sent_in_full(status, tmp_path):
    async with slicing("vllm", tmp_path) as rig:
        rig.prefill.inject("refuse", status=status, path=COMPLETIONS, times=None)
        body = long_request(CHAT)
        assert (await rig.post(CHAT, body)).text == expected_text(CHAT, body, **TEMPLATE)
        assert [each.path for each in rig.prefill.requests].count(COMPLETIONS) == 1


async def test_a_split_slice_does_not_wait_for_a_decode_that_has_failed(tmp_path):
    async with slicing("older sglang", tmp_path) as rig:
        rig.decode.inject("refuse", status=503)
        body = long_request(CHAT)
        assert (await rig.post(CHAT, body)).text == expected_text(CHAT, body, dialect="sglang", **TEMPLATE)


@pytest.mark.parametrize("path", ["/tokenize", COMPLETIONS])
async def test_a_hang_up_ends_the_call_in_progress(path, tmp_path):
    async with slicing("sglang", tmp_path) as rig:
        stall = rig.prefill.inject("stall", path=path)
        client = rig.start(CHAT, long_request(CHAT))
        await stall.reached.wait()
        client.cancel()
        await rig.prefill.idle(5)
        assert not rig.decode.requests


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_prefill_that_restarts_between_slices_costs_neither_the_answer_nor_an_honest_bill(
    engine, tmp_path
):
    async with slicing(engine, tmp_path, ranks=1) as rig:
        rig.prefill.inject("delay", times=2, path=COMPLETIONS)
        third = rig.prefill.inject("stall", path=COMPLETIONS)
        body = long_request(CHAT, stream=True, stream_options={"include_usage": True})
        client = rig.start(CHAT, body)
        await third.reached.wait()
        await rig.prefill.restart()
        answer = await client
        assert answer.text == expected_text(CHAT, body, dialect=rig.engine, **TEMPLATE)
        assert counts(CHAT, answer)[1] == 0
        assert "slice_mismatch" not in (await rig.report()).anomalies


async def test_several_samples_of_a_sliced_prompt_are_not_billed_as_cached(tmp_path):
    async with slicing("sglang", tmp_path, ranks=1) as rig:
        answer = await rig.post(CHAT, long_request(CHAT, n=3))
        assert (len(answer.json["choices"]), counts(CHAT, answer)[1]) == (3, 0)
        assert rig.prefill.counters["computed_tokens"] < 1.1 * counts(CHAT, answer)[0]


async def test_a_route_that_is_turned_off_is_asked_only_once(tmp_path):
    async with slicing("vllm", tmp_path) as rig:
        for salt in "abc":
            await rig.post(CHAT, long_request(CHAT) | {"cache_salt": salt})
        assert [each.status for each in rig.prefill.requests if each.status != 200] == [403]
