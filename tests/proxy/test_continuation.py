"""A stream is continued only if the engine's token ids prove that right. If not, the log says why."""

import asyncio

import pytest
from structlog.testing import capture_logs

from pdsim.engine import expected_text
from tests.combinations import answers
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until
from tests.support.wire import chunk

THINKS = {"reasoning_tokens": 3}
UNPROVEN = {
    "closed turn": ({"final_message": "closed"}, {}, "prompt_differs"),
    "trimmed start": ({"final_message": "trimmed"}, {}, "prompt_differs"),
    "rewritten think block": ({"final_message": "rewritten", "reasoning_tokens": 9}, {}, "prompt_differs"),
    "reasoning hidden by the server": (THINKS | {"reasoning_parser": "hidden"}, {}, "hidden_tokens"),
    "reasoning hidden by the client": (
        THINKS | {"reasoning_parser": "shown"},
        {"include_reasoning": False},
        "request_field",
    ),
    "shown reasoning": (THINKS | {"reasoning_parser": "shown"}, {}, "not_plain_text"),
    "special first token": ({"special_token_at": 1}, {}, "hidden_tokens"),
}


async def cut(rig, path, body, after_tokens=8):
    rig.decode.inject("reset", after_tokens=after_tokens)
    said = answers.read(path, (await rig.post(path, body)).raw, stream=True)
    return said, await rig.report()


@pytest.mark.parametrize("kind", UNPROVEN)
async def test_what_is_not_proven_is_replayed_if_greedy_and_otherwise_ends_in_an_error(kind):
    path = CHAT
    sim, fields, reason = UNPROVEN[kind]
    body = body_for(path, tokens=16, stream=True, **fields)
    async with Rig(sim=sim) as rig:
        right = answers.read(path, (await rig.post(path, body)).raw, stream=True)
        said, report = await cut(rig, path, body)
        assert said.error and said.is_start_of(right)
        assert (report.outcome, report.not_resumed) == ("stream_broken", reason)
        said, report = await cut(rig, path, body | {"temperature": 0})
        assert (said.parts, said.finishes, report.resumes) == (right.parts, right.finishes, ["replay"])


@pytest.mark.parametrize(("engine", "path"), [("vllm", CHAT), ("vllm", COMPLETIONS), ("sglang", COMPLETIONS)])
@pytest.mark.parametrize(("per_event", "special_at", "cut_at"), [(1, 4, 8), (3, 3, 7), (2, 2, 3)])
async def test_a_special_token_inside_the_text_is_noticed(engine, path, per_event, special_at, cut_at):
    async with Rig(engine, sim={"special_token_at": special_at, "tokens_per_step": per_event}) as rig:
        _, report = await cut(rig, path, body_for(path, tokens=16, stream=True), cut_at)
        assert report.not_resumed == "hidden_tokens"


async def test_events_of_several_tokens_are_continued_twice_and_the_counts_stay_unseen():
    body = body_for(CHAT, tokens=20, stream=True, stream_options={"include_usage": True})
    async with Rig(sim={"tokens_per_step": 3}) as rig:
        rig.decode.inject("reset", after_tokens=7, times=2, streams_only=True)
        answer = await rig.post(CHAT, body)
        assert (answer.text, (await rig.report()).resumes) == (expected_text(CHAT, body), ["continue"] * 2)
        assert [event["usage"]["completion_tokens"] for event in answer.events if "usage" in event] == [20]


@pytest.mark.parametrize("default", [{"most_output_tokens": 12}, {"default_penalty": 1.5}])
async def test_a_servers_own_limit_or_penalty_does_not_start_again(default):
    body = body_for(CHAT, tokens=16, stream=True)
    async with Rig(sim=default) as rig:
        right = answers.read(CHAT, (await rig.post(CHAT, body)).raw, stream=True)
        assert (await cut(rig, CHAT, body))[1].not_resumed == "server_defaults"
        said, report = await cut(rig, CHAT, body | {"temperature": 0})
        assert (said.parts, report.resumes) == (right.parts, ["replay"])


@pytest.mark.parametrize(
    ("engine", "path", "limit", "reason"),
    [
        ("vllm", CHAT, 5000, "uncounted"),
        ("vllm", RESPONSES, 16, "unsupported"),
        ("sglang", CHAT, 16, "unsupported"),
    ],
)
async def test_a_stream_whose_tokens_were_not_counted_is_not_continued(engine, path, limit, reason):
    async with Rig(engine) as rig:
        _, report = await cut(rig, path, body_for(path, tokens=limit, stream=True))
        assert report.not_resumed == reason
        assert b"continuous_usage_stats" not in rig.decode.requests[0].raw


async def test_a_message_that_sglang_aborted_before_its_first_token_is_tried_again():
    body = body_for(MESSAGES)
    aborted = {
        "content": [{"type": "text", "text": ""}],
        "stop_reason": "end_turn",
        "usage": {"output_tokens": 0},
    }
    async with Rig("sglang") as rig:
        rig.decode.inject("refuse", status=200, body=aborted)
        assert (await rig.post(MESSAGES, body)).text == expected_text(MESSAGES, body)


async def test_a_think_block_that_has_ended_is_continued_since_the_template_keeps_it():
    sim, body = THINKS | {"final_message": "rewritten"}, body_for(CHAT, tokens=16, stream=True)
    async with Rig(sim=sim) as rig:
        said, report = await cut(rig, CHAT, body)
        assert (said.parts[0, "text"], report.resumes) == (expected_text(CHAT, body, **sim), ["continue"])


async def test_a_message_is_replayed_past_its_signature_and_keeps_the_first():
    body = body_for(MESSAGES, tokens=16, stream=True, temperature=0)
    async with Rig(sim=THINKS | {"reasoning_parser": "shown"}) as rig:
        right = answers.read(MESSAGES, (await rig.post(MESSAGES, body)).raw, stream=True)
        said, _ = await cut(rig, MESSAGES, body)
        assert said.parts == right.parts and said.parts[0, "signatures"] == "+"


@pytest.mark.parametrize(
    ("field", "value"),
    [("stop", ["END"]), ("repetition_penalty", 1.1), ("ignore_eos", True), ("a_field_of_next_year", 3)],
)
async def test_the_log_names_the_field_that_ruled_a_continuation_out(field, value):
    async with Rig() as rig:
        with capture_logs() as logs:
            await cut(rig, CHAT, body_for(CHAT, tokens=16, stream=True) | {field: value})
    (line,) = (line for line in logs if line["event"] == "not_continued")
    assert (line["reason"], line["field"], line["replayed"]) == ("request_field", field, False)


async def test_fields_with_their_neutral_values_do_not_rule_it_out():
    neutral = {
        "stop": [],
        "frequency_penalty": 0.0,
        "n": 1,
        "seed": None,
        "echo": False,
        "tool_choice": "auto",
    }
    async with Rig() as rig:
        _, report = await cut(
            rig, CHAT, body_for(CHAT, tokens=16, stream=True, user="u", top_p=0.9, **neutral)
        )
        assert report.resumes == ["continue"]


async def test_an_engine_that_gives_no_token_ids_is_not_believed():
    async with Rig() as rig:
        for engine in rig.engines:
            engine.inject("refuse", status=404, path="/tokenize", times=None)
        _, report = await cut(rig, CHAT, body_for(CHAT, tokens=16, stream=True))
        assert report.not_resumed == "no_token_ids"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("outage", ["most engines", "every engine, briefly"])
async def test_a_stream_is_continued_after_an_outage_that_takes_idle_engines_too(engine, outage):
    body = body_for(COMPLETIONS, tokens=16, stream=True)
    is_total = outage != "most engines"
    async with Rig(engine, 3, 3, disaggregate="always", probe_interval_s=0.1 if is_total else 60) as rig:
        holds = [each.inject("hold", after_tokens=8) for each in rig.decodes]
        async with rig.http.post(rig.url + COMPLETIONS, json=body) as response:
            raw = await response.content.readany()
            await until(lambda: any(hold.reached.is_set() for hold in holds))
            spared = [rig.prefills[-1], [each for each in rig.decodes if not each.open_requests][-1]]
            spared[1].heal()
            victims = [each for each in rig.engines if is_total or each not in spared]
            await asyncio.gather(*(each.kill() for each in victims))
            if is_total:
                await until(lambda: not any(rig.state_of(each)["healthy"] for each in rig.engines))
                await asyncio.gather(*(each.restart() for each in spared))
            raw += await response.read()
        said = answers.read(COMPLETIONS, raw, stream=True)
        assert (said.error, said.parts) == (None, {(0, "text"): expected_text(COMPLETIONS, body)})
        # A continuation may meet an engine whose death is not yet known, and then needs another.
        assert set((await rig.report()).resumes) == {"continue"}


async def test_a_replay_that_says_something_else_ends_the_stream():
    async with Rig() as rig:
        rig.decode.inject("raw", chunks=[chunk("Something else")])
        answer = await rig.post(CHAT, body_for(CHAT, stream=True, seed=1))
        assert (answer.text, (await rig.report()).not_resumed) == ("Something else", "diverged")


async def test_generate_is_never_replayed_since_its_events_cannot_be_compared():
    async with Rig("sglang") as rig:
        _, report = await cut(rig, "/generate", body_for("/generate", tokens=16, stream=True, seed=1))
        assert report.not_resumed == "unsupported"
