"""A stream whose decode fails goes on elsewhere, and the client cannot tell."""

import json

import pytest

from pdsim.engine import expected_prompt_tokens, expected_text
from tests.combinations.cases import FORCED_CALL
from tests.proxy.test_apis import SDK
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
TEXT = "The harbour museum opens at nine. " * 10


@pytest.mark.parametrize("kind", ["reset", "abort", "stall"])
@pytest.mark.parametrize(
    ("engine", "path"),
    [("vllm", CHAT), ("vllm", COMPLETIONS), ("sglang", COMPLETIONS)],
)
async def test_plain_text_is_continued_with_the_usage_of_an_undisturbed_run(engine, path, kind):
    body = body_for(path, TEXT, tokens=12)
    async with Rig(engine, silence_timeout_s=0.5 if kind == "stall" else 60) as rig:
        rig.decode.inject(kind, after_tokens=5)
        assert await SDK[path](rig, body, True) == (
            expected_text(path, body),
            expected_prompt_tokens(path, body),
            0,
            12,
        )
        assert (await rig.report()).resumes == ["continue"]


@pytest.mark.parametrize(("path", "key"), [(CHAT, "id"), (RESPONSES, "item_id")])
async def test_a_stream_survives_a_kill_under_one_id(path, key):
    body = body_for(path, TEXT, tokens=12, stream=True, temperature=0)
    async with Rig(decodes=2) as rig:
        holds = {each: each.inject("hold", after_tokens=5) for each in rig.decodes}
        request = rig.start(path, body)
        await until(lambda: any(hold.reached.is_set() for hold in holds.values()))
        for each in sorted(rig.decodes, key=lambda each: holds[each].reached.is_set()):
            await each.kill() if holds[each].reached.is_set() else each.heal()
        answer = await request
        assert answer.text == expected_text(path, body)
        assert len({event[key] for event in answer.events if key in event}) == 1


async def test_completions_keep_their_default_limit():
    async with Rig() as rig:
        rig.decode.inject("reset", after_tokens=5)
        answer = await rig.post(COMPLETIONS, {"model": "sim", "prompt": TEXT, "stream": True})
        assert answer.text == expected_text(COMPLETIONS, body_for(COMPLETIONS, TEXT, tokens=16))


async def test_a_stream_that_one_engine_served_whole_is_continued_too():
    body = body_for(CHAT, TEXT, tokens=12)
    async with Rig() as rig:
        await rig.prefill.kill()
        rig.decode.inject("reset", after_tokens=5)
        text, prompt, _, output = await SDK[CHAT](rig, body, True)
        assert (text, prompt, output) == (expected_text(CHAT, body), expected_prompt_tokens(CHAT, body), 12)


@ENGINES
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_greedy_stream_is_replayed_where_the_engine_cannot_continue(engine, path):
    body = body_for(path, TEXT, tokens=12, temperature=0)
    async with Rig(engine) as rig:
        rig.decode.inject("reset", after_tokens=5)
        assert await SDK[path](rig, body, True) == (
            expected_text(path, body),
            expected_prompt_tokens(path, body),
            0,
            12,
        )


def tool_call(answer):
    """Its ids, and its arguments as they were streamed."""
    ids, arguments = set(), ""
    for event in answer.events:
        for call in (
            call for choice in event.get("choices", ()) for call in choice["delta"].get("tool_calls") or ()
        ):
            ids.add(call.get("id"))
            arguments += call["function"].get("arguments") or ""
        ids.add((event.get("item") or {}).get("call_id") or (event.get("content_block") or {}).get("id"))
        delta = event.get("delta", "")
        arguments += delta if isinstance(delta, str) else delta.get("partial_json", "")
    return ids - {None}, arguments


@ENGINES
@pytest.mark.parametrize("path", FORCED_CALL)
async def test_an_open_tool_call_is_replayed_if_greedy_and_otherwise_ends_in_an_error(engine, path):
    body = body_for(path, TEXT, tokens=100, stream=True, **FORCED_CALL[path])
    async with Rig(engine) as rig:
        _, undisturbed = tool_call(await rig.post(path, body))
        rig.decode.inject("reset", after_tokens=6)
        ids, arguments = tool_call(await rig.post(path, body | {"temperature": 0}))
        assert (len(ids), json.loads(arguments)) == (1, json.loads(undisturbed))
        assert (await rig.report()).resumes == ["replay"]
        rig.decode.inject("reset", after_tokens=6)
        assert "mid-answer" in (await rig.post(path, body)).events[-1]["error"]["message"]


@pytest.mark.parametrize(
    "more", [{"response_format": {"type": "json_object"}}, {"frequency_penalty": 0.5}, {"n": 2}]
)
async def test_what_cannot_be_continued_exactly_ends_in_an_error(more):
    async with Rig() as rig:
        rig.decode.inject("reset", after_tokens=3)
        answer = await rig.post(CHAT, body_for(CHAT, stream=True, **more))
        assert answer.events[-1]["error"]["code"] == "stream_broken"
        assert len(rig.decode.requests) == 1


def in_groups(rig, **engines):
    def listed(role):
        members = ((group, each) for group, own in engines.items() for each in own if each.role == role)
        return [{"url": e.url, "group": g, "bootstrap_port": e.bootstrap_port or None} for g, e in members]

    rig.engines = []
    rig.settings |= {"prefill": listed("prefill"), "decode": listed("decode")}
    return rig


async def break_stream_by_killing(rig, doomed):
    doomed.inject("hold", after_tokens=5)
    async with rig.http.post(
        rig.url + CHAT, json=body_for(CHAT, tokens=12, stream=True, temperature=0)
    ) as reply:
        await reply.content.readany()
        rig.pool.set_drained(frozenset())
        await doomed.kill()
        return await reply.read()


async def test_another_group_never_writes_the_rest_of_an_answer():
    rig = Rig(prefills=2, decodes=2, groups={"stable": 100, "canary": 0}, outage_wait_s=0.1)
    (p1, p2), (d1, d2) = rig.prefills, rig.decodes
    async with p1, p2, d1, d2, in_groups(rig, stable=[p1, d1], canary=[p2, d2]):
        await until(lambda: len(rig.pool.pairings) == 2)
        assert b'"error"' in await break_stream_by_killing(rig, d1)
        assert not p2.requests and not d2.requests


async def test_other_weights_never_write_the_rest_of_an_answer():
    async with Rig(decodes=2, outage_wait_s=0.1, probe_interval_s=60) as rig:
        old, new = rig.decodes
        rig.pool.endpoints[new.url].models["sim"]["root"] = "/models/next"
        rig.pool.set_drained(frozenset([new.url]))
        assert b'"error"' in await break_stream_by_killing(rig, old)
        # It may be asked to free prefill's KV, which generates nothing.
        assert {each.body["model"] for each in new.requests} <= {"pdproxy-release-kv"}


async def test_the_choices_of_one_request_come_from_one_group():
    rig = Rig("sglang", prefills=2, decodes=2, groups={"a": 1, "b": 1})
    (p1, p2), (d1, d2) = rig.prefills, rig.decodes
    async with p1, p2, d1, d2, in_groups(rig, a=[p1, d1], b=[p2, d2]):
        await until(lambda: sum(each.serves(True) for each in rig.pool.pairings) == 2)
        await rig.post(CHAT, body_for(CHAT, n=16))
        assert sorted(len(each.requests) for each in rig.decodes) == [0, 16]
