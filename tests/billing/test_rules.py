"""The four rules of docs/tenants.md, on the paths where they are hardest to keep."""

import asyncio
import json
from functools import partial

import pytest

from pdproxy.apis import APIS, last_resort
from pdproxy.apis.body import Body
from pdproxy.flow import counting
from pdproxy.flow.attempts import generation
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for, post
from tests.support import wire
from tests.support.rig import Rig, until

GENERATE = "/generate"
PRICES = {"*": {"input": 1, "cached_input": 0.1, "output": 4}}
HISTORY = " ".join(f"Entry {number} of the lighthouse diary." for number in range(600))
SESSION = {"x-session-id": "keeper"}


def billed(engine="vllm", **settings):
    return Rig(engine, **{"prices": PRICES, "disaggregate": "always"} | settings)


def unsplit(endpoints=2, **settings):
    return Rig("vllm", 0, 0, wholes=endpoints, **{"prices": PRICES} | settings)


def turn(number, **more):
    messages = [{"role": "user", "content": HISTORY}]
    for earlier in range(number):
        messages += [
            {"role": "assistant", "content": "Noted."},
            {"role": "user", "content": f"Then {earlier}? " * 60},
        ]
    return body_for(CHAT, tokens=20, temperature=0, messages=messages, **more)


async def charge(rig, path, body, headers=None):
    before = len(rig.reports)
    await rig.post(path, body, headers)
    await until(lambda: len(rig.reports) > before)
    return rig.reports[-1].charge


async def hang_up(rig, hold, path, body, headers=None):
    before = len(rig.reports)
    request = rig.start(path, body, headers)
    await asyncio.wait_for(hold.reached.wait(), 15)
    request.cancel()
    await until(lambda: len(rig.reports) > before)
    await until(lambda: not any(engine.open_requests for engine in rig.engines))
    return rig.reports[-1].charge


# Our faults never change a bill.


@pytest.mark.parametrize("after_tokens", [None, 5], ids=["retried", "resumed"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
async def test_a_warm_turn_that_moves_to_a_cold_endpoint_keeps_its_discount(after_tokens, split):
    charges = []
    for fails in (False, True):
        async with billed(prefills=2) if split else unsplit() as rig:
            await charge(rig, CHAT, turn(0, stream=True), SESSION)
            if fails:
                warm = next(engine for engine in rig.engines if engine.requests)
                (rig.decode if split and after_tokens else warm).inject("error", after_tokens=after_tokens)
            charges.append(await charge(rig, CHAT, turn(1, stream=True), SESSION))
            assert bool(rig.reports[-1].retries) == fails
    undisturbed, disturbed = charges
    assert undisturbed.cached_tokens > 0.9 * undisturbed.input_tokens
    assert (disturbed.input_tokens, disturbed.output_tokens) == (undisturbed.input_tokens, 20)
    assert disturbed.cached_tokens == pytest.approx(undisturbed.cached_tokens, abs=16)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cold_prompt_that_is_retried_gets_no_discount_for_our_own_work(stream):
    async with unsplit(1) as rig:
        rig.decode.inject("error", after_tokens=5)
        body = turn(0, stream=stream)
        assert await charge(rig, CHAT, body) == (expected_prompt_tokens(CHAT, body), 0, 20, False)
        assert rig.decode.counters["cached_tokens"] > 1000


async def test_a_stream_that_is_cut_just_before_its_usage_keeps_its_discount():
    async with unsplit(1) as rig:
        earlier = await charge(rig, CHAT, turn(0, stream=True))
        rig.decode.inject("eof", after_tokens=20)
        got = await charge(rig, CHAT, turn(1, stream=True))
        assert (rig.reports[-1].outcome, rig.reports[-1].retries, got.estimated) == ("ok", [], True)
    assert got.cached_tokens == pytest.approx(earlier.input_tokens, abs=16)


async def test_a_hit_that_routing_did_not_expect_is_kept_when_the_first_attempt_computed_nothing():
    async with unsplit(1) as rig:
        await post(rig.decode, CHAT, turn(0))  # Behind the proxy's back.
        rig.decode.inject("refuse", status=503)
        got = await charge(rig, CHAT, turn(0))
    assert got.cached_tokens > 0.99 * got.input_tokens and not got.estimated


@pytest.mark.parametrize("fault", [None, "error"])
async def test_a_batch_is_billed_for_every_prompt_streamed_or_not(fault):
    charges = []
    for stream in (False, True):
        async with billed("sglang") as rig:
            if fault:
                rig.decode.inject(fault, after_tokens=0)
            texts = [f"{number} {HISTORY[:2000]}" for number in range(10)]
            charges.append(await charge(rig, GENERATE, body_for(GENERATE, texts, tokens=30, stream=stream)))
    prompts = sum(expected_prompt_tokens(GENERATE, body_for(GENERATE, text)) for text in texts)
    assert charges == [(prompts, 0, 300, False)] * 2


# Work done for a client is billed, and limited, even if it hangs up.


async def test_the_slices_that_were_computed_are_billed():
    body = body_for(CHAT, "Words and more words. " * 10_000)
    async with billed() as rig:
        await charge(rig, CHAT, body_for(CHAT))  # Only a pool with traffic slices.
        hold = rig.prefill.inject("hold", containing="do_remote_decode")
        first = await hang_up(rig, hold, CHAT, body)
        assert rig.reports[-1].slices
        second = await charge(rig, CHAT, body)
    paid_in_full = first.input_tokens - first.cached_tokens + second.input_tokens - second.cached_tokens
    assert paid_in_full == pytest.approx(expected_prompt_tokens(CHAT, body), rel=0.01)


async def leave_when(rig, condition, body):
    before, request = len(rig.reports), rig.start(CHAT, body)
    await until(condition)
    request.cancel()
    await until(lambda: len(rig.reports) > before)
    return rig.reports[-1].charge


def slow(engine="vllm", **settings):
    return billed(engine, sim={"speed": 1, "prefill_tokens_per_s": 1000, "step_tokens": 100}, **settings)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_prompt_that_an_engine_has_begun_is_billed_and_one_behind_it_is_not(engine):
    async with slow(engine, prefill_policy="round_robin") as rig:
        body = body_for(CHAT, HISTORY[:12_000])
        first = rig.start(CHAT, body)
        await until(lambda: rig.prefill.dialect.gpu.begun)
        second = body_for(CHAT, "A short question.")
        assert not any(await leave_when(rig, lambda: rig.prefill.open_requests == 2, second))
        first.cancel()
        billed_tokens = (await rig.report()).charge.input_tokens
        assert 0 < billed_tokens <= expected_prompt_tokens(CHAT, body)
        assert billed_tokens >= rig.prefill.counters["computed_tokens"]


async def test_only_the_start_of_a_long_prompt_is_billed_if_the_engine_got_no_further():
    async with slow() as rig:
        body = body_for(CHAT, HISTORY * 8, truncate_prompt_tokens=200_000)  # So that it is not sliced.
        got = await leave_when(rig, lambda: rig.prefill.dialect.gpu.held_tokens, body)
        assert 0 < rig.prefill.counters["computed_tokens"] < got.input_tokens < 10_000


@pytest.mark.parametrize("engine", ["vllm", "sglang", "unsplit"])
@pytest.mark.parametrize("trouble", ["paused", "frozen"])
async def test_a_prompt_that_no_engine_began_is_free(engine, trouble, monkeypatch):
    monkeypatch.setattr(generation, "FREE_HANG_UP_S", 0)
    make = partial(unsplit, 1) if engine == "unsplit" else partial(billed, engine)
    async with make(probe_timeout_s=0.3, probe_interval_s=60, hang_timeout_s=1) as rig:
        reader = rig.engines[0]
        reader.freeze() if trouble == "frozen" else reader.sicken("stopped")
        assert not any(await leave_when(rig, lambda: reader.open_requests, turn(0)))
        reader.thaw()


async def test_a_prefill_that_ends_just_as_its_client_leaves_is_billed():
    async with billed(probe_interval_s=60) as rig:
        leg, counters = rig.prefill.inject("hold"), rig.prefill.inject("hold", path="/metrics")
        request = rig.start(CHAT, turn(0))
        await leg.reached.wait()
        request.cancel()
        await counters.reached.wait()
        leg.release.set()
        await until(lambda: rig.prefill.requests[0].status)
        counters.release.set()
        assert (await rig.report()).charge.input_tokens == expected_prompt_tokens(CHAT, turn(0))


async def test_without_counters_a_prompt_is_billed_by_the_clock(monkeypatch):
    monkeypatch.setattr(generation, "FREE_HANG_UP_S", 0)
    async with billed() as rig:
        rig.prefill.bare = True
        got = await hang_up(rig, rig.prefill.inject("hold"), CHAT, turn(0))
    assert got == (expected_prompt_tokens(CHAT, turn(0)), 0, 0, True)


async def test_being_taken_back_does_not_make_the_next_attempt_free(monkeypatch):
    monkeypatch.setattr(generation, "FREE_HANG_UP_S", 0)
    async with unsplit(1) as rig:
        (engine,), (flow,), body = rig.engines, rig.app.pools.flows.values(), turn(0, stream=True)
        engine.bare = True
        first, second = engine.inject("hold"), engine.inject("hold")
        request = rig.start(CHAT, body)
        await first.reached.wait()
        ((_, take_back),) = flow.dispatcher.engine_queues.unstarted.values()
        take_back()
        await second.reached.wait()
        request.cancel()
        billed_tokens = (await rig.report()).charge.input_tokens
        assert billed_tokens == pytest.approx(expected_prompt_tokens(CHAT, body), rel=0.01)


@pytest.mark.parametrize(("engine", "choices"), [("vllm", 1), ("sglang", 1), ("sglang", 2)])
async def test_the_output_of_an_abandoned_unstreamed_request_is_billed(engine, choices):
    async with billed(engine, sim={"speed": 1, "answer_tokens": 1000}) as rig:
        body, counters = body_for(CHAT, tokens=1000, n=choices), rig.decode.counters
        got = await leave_when(rig, lambda: counters["output_tokens"] >= 30 * choices, body)
        assert 15 * choices <= got.output_tokens <= counters["output_tokens"] * (1 if engine == "vllm" else 2)
        assert (got.input_tokens, got.estimated) == (expected_prompt_tokens(CHAT, body), True)


async def test_the_time_that_one_engine_spends_on_the_prompt_is_not_billed_as_output():
    async with unsplit(1, sim={"speed": 1, "prefill_tokens_per_s": 4000, "step_tokens": 100}) as rig:
        rig.decode.bare = True
        await charge(rig, CHAT, body_for(CHAT, HISTORY[-6000:], stream=True))  # This shows its speed.
        got = await leave_when(rig, lambda: rig.decode.counters["computed_tokens"] > 3500, turn(0))
    assert (got.input_tokens > 0, got.output_tokens) == (True, 0)


async def test_an_unstreamed_request_that_waits_in_decode_is_billed_no_output():
    async with billed() as rig:
        hold = rig.decode.inject("hold", after_tokens=0)
        got = await hang_up(rig, hold, CHAT, turn(0))
    assert (got.input_tokens, got.output_tokens) == (expected_prompt_tokens(CHAT, turn(0)), 0)


@pytest.mark.parametrize("choices", [1, 2])
async def test_running_usage_is_that_of_one_choice_and_all_are_billed(choices):
    texts = [*(f"{number} {HISTORY[:4000]}" for number in range(3)), "hi"]
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = body_for(COMPLETIONS, texts, tokens=50, n=choices, stream=True, stream_options=options)
    prompts = sum(expected_prompt_tokens(COMPLETIONS, body_for(COMPLETIONS, text)) for text in texts)
    async with billed() as rig:
        assert await charge(rig, COMPLETIONS, body) == (prompts, 0, 200 * choices, False)
        rig.decode.inject("stall", after_tokens=3)
        async with rig.http.post(rig.url + COMPLETIONS, json=body) as response:
            for _ in range(3 * 4 * choices):
                await response.content.readuntil(b"\n\n")
        await until(lambda: len(rig.reports) == 2)
        assert rig.reports[-1].charge[::2] == (prompts, 3 * 4 * choices)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"max_tokens": 1_000_000}),
        (CHAT, {"max_completion_tokens": "many"}),
        (CHAT, {"stream_options": {"include_usage": True}}),
        (CHAT, {"top_p": 5}),
        (COMPLETIONS, {"max_tokens": 0}),
        (COMPLETIONS, {"min_tokens": 7}),
        (RESPONSES, {"max_output_tokens": 1_000_000, "stream": True}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
    ],
)
async def test_a_request_that_decode_will_refuse_gets_no_prefill(path, fields):
    async with billed() as rig:
        await charge(rig, CHAT, body_for(CHAT))  # Only a pool with traffic slices.
        computed = rig.prefill.counters["computed_tokens"]
        assert not any(await charge(rig, path, body_for(path, HISTORY * 10) | fields))
        assert (rig.reports[-1].status, rig.prefill.counters["computed_tokens"]) == (400, computed)


@pytest.mark.parametrize("decodes", [1, 2])
@pytest.mark.parametrize("fault", ["the request's", "the engines'"])
async def test_a_prefill_is_billed_if_sound_decodes_then_refuse_the_request(decodes, fault):
    async with billed(decodes=decodes) as rig:
        for each in rig.decodes:
            each.inject("refuse", status=400, times=None, containing="diary" * (fault == "the request's"))
        got = await charge(rig, CHAT, turn(0))
    assert got.input_tokens == expected_prompt_tokens(CHAT, turn(0)) * (fault == "the request's")


async def test_hanging_up_on_unstreamed_requests_does_not_get_round_a_rate_limit():
    prompt, key = expected_prompt_tokens(CHAT, turn(0)), {"x-api-key": "key"}
    async with unsplit(1, tenants={"acme": {"keys": ["key"], "tokens_per_minute": prompt // 2}}) as rig:
        got = await hang_up(rig, rig.decode.inject("hold", after_tokens=3), CHAT, turn(0), key)
        assert got.input_tokens == pytest.approx(prompt, rel=0.15)
        assert (await rig.post(CHAT, turn(0), key)).status == 429


async def test_every_prompt_of_a_batch_is_billed_though_only_some_have_streamed():
    texts = [f"{number} {HISTORY[:2000]}" for number in range(4)]
    meta = {"prompt_tokens": 500, "completion_tokens": 1, "cached_tokens": 0}
    async with Rig("sglang", 0, 0, wholes=1, prices=PRICES) as rig:
        rig.decode.inject("raw", chunks=[wire.event({"text": "One", "index": 1, "meta_info": meta})])
        got = await charge(rig, GENERATE, body_for(GENERATE, texts, stream=True))
    assert got.estimated and got.input_tokens == pytest.approx(2000, rel=0.1)


async def test_abandoned_embeddings_are_billed():
    async with unsplit(1) as rig:
        hold = rig.decode.inject("hold", path="/v1/embeddings")
        got = await hang_up(rig, hold, "/v1/embeddings", {"model": "sim", "input": [HISTORY, HISTORY]})
    assert got == (len(HISTORY) // 2, 0, 0, True)


# Routing's estimates are never money.


@pytest.mark.parametrize("tokenizer", ["answers", "fails", "stalls"])
async def test_a_missing_count_comes_from_a_tokenizer_or_else_from_the_body_alone(tokenizer, monkeypatch):
    monkeypatch.setattr(counting, "TIMEOUT_S", 0.05 if tokenizer == "stalls" else 15)
    body = turn(0, stream=True)
    async with unsplit(1) as rig:
        for _ in range(5):  # Another client teaches routing that a byte is a whole token.
            rig.decode.inject("misreport", prompt_tokens=len(HISTORY))
            await charge(rig, CHAT, body_for(CHAT, HISTORY[::-1]))
        if tokenizer != "answers":
            rig.decode.inject("refuse" if tokenizer == "fails" else "stall", path="/tokenize", times=None)
        got = await hang_up(rig, rig.decode.inject("hold", after_tokens=5), CHAT, body)
        assert rig.reports[-1].prompt.tokens > 3 * got.input_tokens
    wanted = expected_prompt_tokens(CHAT, body) if tokenizer == "answers" else len("user" + HISTORY) // 4
    assert (got.input_tokens, got.estimated) == (wanted, True)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
@pytest.mark.parametrize("others", ["work", "have died", "have frozen"])
async def test_a_prompt_is_counted_exactly_if_the_client_leaves_before_prefills_answer(
    path, others, monkeypatch
):
    monkeypatch.setattr(counting, "TIMEOUT_S", 3 if others == "have frozen" else 15)
    body = body_for(path, "A short question.", tokens=20, stream=True)
    async with billed("sglang", prefills=2, decodes=3, probe_interval_s=60) as rig:
        for each in rig.prefills:
            each.inject("stall", after_tokens=1)
        for each in rig.decodes:
            each.inject("stall", after_tokens=5)
        response = await rig.http.post(rig.url + path, json=body)
        await response.content.readany()
        idle = [each for each in rig.engines if each.role == "prefill" or not each.open_requests]
        for each in idle:
            if others == "have frozen":
                each.freeze()
            elif others == "have died" and not each.open_requests:
                await each.kill()
        response.close()
        got = (await rig.report()).charge
        for each in idle:
            each.thaw()
    assert (got.input_tokens, got.estimated) == (expected_prompt_tokens(path, body), True)


async def test_an_answer_without_usage_is_counted():
    answer = {"choices": [{"index": 0, "text": HISTORY[:400], "finish_reason": "stop"}]}
    async with unsplit(1) as rig:
        rig.decode.inject("refuse", status=200, body=answer)
        got = await charge(rig, COMPLETIONS, body_for(COMPLETIONS, HISTORY, tokens=1000))
    assert got.estimated
    assert (got.input_tokens, got.output_tokens) == pytest.approx((len(HISTORY) / 4, 100), rel=0.15)


def test_the_last_resort_does_not_depend_on_how_the_json_is_written():
    def tokens(content, **options):
        raw = json.dumps(body_for(MESSAGES, content), **options).encode()
        return last_resort.prompt_tokens(APIS[MESSAGES], Body.parse(raw))

    text = "Größe " * 1000
    plain = tokens(text, ensure_ascii=False)
    assert tokens(text) == tokens(text, indent=40) == plain == 2001
    assert tokens("data:" + "x" * 7995) == tokens("x-anthropic-billing-header:" + "x" * 7973) == plain
    image = [{"type": "image", "source": {"type": "base64", "data": "A" * 400_000}}]
    assert tokens(image) == last_resort.TOKENS_PER_MEDIA + 1
    assert tokens([{"type": "image"}] * 100) < 2100


# Figures from engines are checked.


@pytest.mark.parametrize("liar", ["prefill", "decode", "both"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_impossible_prompt_is_replaced_and_flagged_and_teaches_nothing(liar, stream):
    body = turn(0, stream=stream, **({"stream_options": {"include_usage": True}} if stream else {}))
    real = expected_prompt_tokens(CHAT, body)
    async with billed() as rig:
        for engine in rig.engines if liar == "both" else [getattr(rig, liar)]:
            engine.inject("misreport", prompt_tokens=2**31 - 1)
        answer = await rig.post(CHAT, body)
        report = await rig.report()
        assert answer.text == expected_text(CHAT, body) and b"214748" not in answer.raw
        assert (report.charge.input_tokens, report.anomalies) == (real, ["impossible_usage"])
        await rig.post(CHAT, body)
        assert (await rig.report()).prompt.tokens == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        (COMPLETIONS, {}),
        (CHAT, {"max_tokens": 1, "n_predict": 500}),
        (CHAT, {"max_tokens": 1, "n_predict": -1}),
        (CHAT, {"max_tokens": 500, "max_completion_tokens": 1}),
        (CHAT, {"max_tokens": 100, "n_cmpl": 5}),
        (CHAT, {"n_predict": 1}),
    ],
)
async def test_an_output_that_some_engine_would_allow_is_billed_in_full(path, limits):
    choice = {"index": 0, "text": "a", "message": {"content": "a"}, "finish_reason": "stop"}
    answer = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 500}}
    body = {key: value for key, value in body_for(path).items() if key != "max_tokens"} | limits
    async with unsplit(1) as rig:
        rig.decode.inject("refuse", status=200, body=answer, path=path)
        assert (await charge(rig, path, body)).output_tokens == 500


async def test_an_impossible_output_is_replaced_by_what_was_sent():
    chunks = [*[wire.chunk("word")] * 7, wire.chunk(finish="stop"), wire.usage_chunk(output=10**9), wire.DONE]
    async with unsplit(1) as rig:
        rig.decode.inject("raw", chunks=chunks)
        got = await charge(rig, CHAT, turn(0, stream=True))
    assert got.estimated and got.output_tokens == pytest.approx(7, abs=2)
