"""Errors reach each client in the form that it acts on. `make test-agents` tries the real clients."""

import json

import anthropic
import openai
import pytest

from pdproxy.apis.errors import Overflow, read_overflow
from pdproxy.front.headers import session
from tests.fleet.site import Site
from tests.fleet.world import World
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

PATHS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
SMALL = {"max_model_len": 1000}
TOO_LONG = "word " * 840
OPENCODE = {"user-agent": "opencode/1.19.5 ai-sdk/provider-utils/4.0.23"}


def assert_overflow(path, payload):
    if path == MESSAGES:
        assert payload["error"]["type"] == "invalid_request_error"
        assert payload["error"]["message"].startswith("prompt is too long: 10")
    else:
        assert payload.get("response", payload)["error"]["code"] == "context_length_exceeded"


async def make_requests_wait(rig):
    await rig.decode.kill()
    await until(lambda: not rig.state_of(rig.decode)["healthy"])


@pytest.mark.parametrize(
    ("message", "overflow"),
    [
        (
            "This model's maximum context length is 2048 tokens. However, your prompt contains at least 2049 "
            "input tokens, which exceeds this limit even without any output tokens.",
            Overflow(2049, 2048),
        ),
        (
            "This model's maximum context length is 2048 tokens. However, your prompt contains 900000 "
            "characters (more than 165888 characters, which is the upper bound for 2048 input tokens).",
            Overflow(None, 2048),
        ),
        (
            "The decoder prompt (length 2048) plus the number of requested output tokens (at least 1) is "
            "longer than the maximum model length of 2048.",
            Overflow(2048, 2048),
        ),
        ("Input length (2100) exceeds model's maximum context length (2048).", Overflow(2100, 2048)),
        ("The engine prompt length 2048 exceeds the max_model_len 2048.", Overflow(2048, 2048)),
        (
            "Input length (2130 tokens) exceeds the maximum allowed length (2042 tokens).",
            Overflow(2130, 2042),
        ),
        (
            "Requested token count exceeds the model's maximum context length. This model's maximum context "
            "length is 2047 tokens on this server. You requested a total of 2100 tokens: 100 tokens from the "
            "input messages and 2000 tokens for the completion.",
            Overflow(100, 2047, 2000),
        ),
        ("request (2100 tokens) exceeds the available context size (2048 tokens)", Overflow(2100, 2048)),
        ("The prompt length (2100) should not exceed max_seq_len.", Overflow(2100)),
        ("1 validation error: {'content': \"This model's maximum context length is 5 tokens\"}", None),
        ("max_tokens=32000 must be from 1 to max_model_len=2048.", None),
    ],
)
def test_each_engine_s_wording_of_an_overflow_is_read(message, overflow):
    assert read_overflow(message) == overflow


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
async def test_an_overflow_is_a_400_in_the_api_s_own_form(engine, tmp_path):
    async with Rig(engine, sim=SMALL | {"shared_dir": str(tmp_path)}) as rig:
        for path in PATHS:
            for stream in (False, True):
                answer = await rig.post(path, body_for(path, TOO_LONG, stream=stream))
                assert answer.status == 400
                assert_overflow(path, answer.json)
                assert not (await rig.report()).retries


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_after_the_keep_alive_an_overflow_is_the_stream_s_last_event(engine):
    async with Rig(engine, sim=SMALL, keep_alive_s=0.01) as rig:
        for each in rig.engines:
            each.inject("delay", seconds=0.1, times=None)
        for path in PATHS:
            answer = await rig.post(path, body_for(path, TOO_LONG, stream=True))
            assert answer.status == 200
            assert_overflow(path, answer.events[-1])
        for path in (CHAT, MESSAGES):
            answer = await rig.post(path, body_for(path, TOO_LONG, stream=True), OPENCODE)
            inner = json.loads(answer.events[-1]["error"]["message"])
            assert (inner["type"], inner["error"]["code"]) == ("error", "context_length_exceeded")
        with pytest.raises(openai.APIError) as caught:
            async for _ in await rig.openai().responses.create(model="sim", input=TOO_LONG, stream=True):
                pass
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("late", [False, True])
async def test_an_overflow_in_another_region_keeps_its_form(late):
    async with Site() as site:
        world = await World.start(site, lambda name: {"keep_alive_s": 0.05 if late else 60}, **SMALL)
        regions = world["us"].app.pools.regions
        for path in PATHS:
            for engine in world.engines["eu"] if late else ():
                engine.inject("delay", seconds=0.2)
            name = next(str(n) for n in range(999) if regions.home(session(str(n), {}, "", "sim")) == "eu")
            answer = await world["us"].post({"x-session-id": name}, path, text=TOO_LONG, stream=True)
            assert_overflow(path, answer.events[-1] if late else answer.json)
        assert not any(engine.requests for engine in world.engines["us"])


async def test_claude_code_is_told_when_only_its_output_limit_does_not_fit():
    async with Rig("sglang", sim=SMALL) as rig:
        with pytest.raises(anthropic.BadRequestError, match=r"exceed context limit: \d+ \+ 900 > \d+"):
            await rig.anthropic().messages.create(**body_for(MESSAGES, "word " * 200, tokens=900))


@pytest.mark.parametrize(("engine", "paths"), [("vllm", PATHS), ("sglang", PATHS), ("llamacpp", [CHAT])])
async def test_an_overflow_does_not_wait_in_the_queue_and_a_prompt_that_just_fits_does(
    engine, paths, tmp_path
):
    sim = SMALL | {"shared_dir": str(tmp_path)}
    async with Rig(engine, sim=sim, outage_wait_s=20) as rig:
        await make_requests_wait(rig)
        fits = rig.start(CHAT, body_for(CHAT, "word " * 760))
        for path in paths:
            answer = await rig.post(path, body_for(path, TOO_LONG))
            assert answer.status == 400
            assert_overflow(path, answer.json)
        assert not rig.prefill.counters["output_tokens"]
        await rig.decode.restart()
        assert (await fits).status == 200


@pytest.mark.parametrize(("engine", "tokens"), [("vllm", 6), ("vllm", 900), ("sglang", 6)])
async def test_a_waiting_request_that_fits_causes_no_error_on_any_engine(engine, tokens):
    async with Rig(engine, sim=SMALL, outage_wait_s=20) as rig:
        await make_requests_wait(rig)
        waiting = [rig.start(path, body_for(path, "word " * 760, tokens=tokens)) for path in PATHS]
        await until(lambda: len(rig.prefill.requests) >= len(PATHS))
        await rig.decode.restart()
        assert [(await each).status for each in waiting] == [200] * len(PATHS)
        assert {each.status for engine in rig.engines for each in engine.requests} == {200}


async def test_a_pool_that_does_not_split_also_refuses_a_waiting_overflow():
    async with Rig("vllm", 0, 0, wholes=1, sim=SMALL) as rig:
        dispatcher = next(iter(rig.app.pools.flows.values())).dispatcher
        dispatcher._enqueue = lambda *_: None  # A queue that does not move.
        answer = await rig.post(CHAT, body_for(CHAT, TOO_LONG))
        assert_overflow(CHAT, answer.json)


async def test_after_the_keep_alive_an_overload_says_to_retry_and_a_bad_request_does_not():
    async with Rig(keep_alive_s=0.01, max_wait_s=0.1) as rig:
        rig.decode.inject("delay", seconds=0.1)
        refused = await rig.post(RESPONSES, body_for(RESPONSES, stream=True, tokens=10**7))
        assert refused.events[-1]["response"]["error"]["code"] == "invalid_prompt"

        await make_requests_wait(rig)
        answer = await rig.post(RESPONSES, body_for(RESPONSES, stream=True))
        assert [event["type"] for event in answer.events[-2:]] == ["error", "response.failed"]
        error = answer.events[-1]["response"]["error"]
        assert (error["code"], error["message"].endswith("try again in 2s.")) == ("rate_limit_exceeded", True)
        answer = await rig.post(MESSAGES, body_for(MESSAGES, stream=True))
        assert answer.events[-1]["error"]["type"] == "overloaded_error"
        answer = await rig.post(CHAT, body_for(CHAT, stream=True), OPENCODE)
        assert json.loads(answer.events[-1]["error"]["message"])["error"]["code"] == "server_is_overloaded"


async def test_a_websocket_is_declined_with_426():
    async with Rig() as rig:
        upgrade = {"Connection": "Upgrade", "Upgrade": "WebSocket"}
        assert (await rig.get(RESPONSES, upgrade)).status == 426
        assert (await rig.get(RESPONSES)).status == 405
        assert (await rig.post(RESPONSES, body_for(RESPONSES))).status == 200


async def test_each_sdk_gets_the_models_in_its_own_shape():
    async with Rig(sim=SMALL, aliases={"other": "sim"}) as rig:
        models = rig.anthropic().models
        listed = [(each.type, each.display_name, each.max_input_tokens) async for each in models.list()]
        assert listed == [("model", "sim", 1000), ("model", "other", 1000)]
        assert (await models.retrieve("sim")).created_at.year >= 1970
        with pytest.raises(anthropic.NotFoundError) as caught:
            await models.retrieve("none")
        assert caught.value.body["error"]["type"] == "not_found_error"
        assert "display_name" not in (await rig.get("/v1/models")).json["data"][0]


async def test_dynamo_s_session_header_comes_after_the_others_and_before_the_body():
    async with Rig() as rig:

        async def session(headers, **fields):
            await rig.post(CHAT, body_for(CHAT, **fields), headers)
            return (await rig.report()).session

        dynamo = {"x-dynamo-session-id": "d"}
        assert await session(dynamo, prompt_cache_key="p") == await session({"x-session-id": "d"}) is not None
        assert await session(dynamo | {"x-smg-routing-key": "s"}) == await session({"x-session-id": "s"})
