"""What is particular to TensorRT-LLM."""

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.engines.base import Facts, Peer, Request
from pdproxy.engines.settings import EngineSettings, make_handshake
from pdsim.engine import expected_prompt_tokens
from tests.handshakes.rigs import counts, request, rig_for, right_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES

TOOLS = {"tools": [{"type": "function", "function": {"name": "look"}}], "tool_choice": "required"}


async def test_a_request_that_ends_in_prefill_is_answered_from_there(tmp_path):
    async with rig_for("trtllm", tmp_path, sim={"answer_tokens": 1}) as rig:
        for path, stream in ((path, stream) for path in (CHAT, COMPLETIONS) for stream in (False, True)):
            body = request(path, stream=stream)
            answer = await rig.post(path, body)
            assert answer.text == right_text(rig, path, body) != ""
            assert counts(path, answer) == (expected_prompt_tokens(path, body), 0, 1)
            assert answer.raw.count(b'"finish_reason":"stop"') == 1
            assert answer.raw.endswith(b"data: [DONE]\n\n") == stream
            assert b"disaggregated_params" not in answer.raw and b"prompt_token_ids" not in answer.raw
            report = await rig.report()
            assert (report.usage.output, report.decode, report.anomalies) == (1, None, [])
        assert not rig.decode.requests


async def test_the_sdk_reads_a_tool_call_streamed_from_prefill_without_usage_it_did_not_ask_for(tmp_path):
    async with rig_for("trtllm", tmp_path, sim={"answer_tokens": 1}) as rig:
        body = request(CHAT, **TOOLS)
        del body["stream"]
        async with rig.openai().chat.completions.stream(**body) as stream:
            answer = await stream.get_final_completion()
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, answer.choices[0].finish_reason) == ("look", "tool_calls")
        assert right_text(rig, CHAT, body) in call.function.arguments
        assert answer.usage is None and not rig.decode.requests


async def test_a_limit_of_one_token_still_goes_to_decode_which_frees_the_kv(tmp_path):
    async with rig_for("trtllm", tmp_path) as rig:
        body = request(COMPLETIONS, max_tokens=1)
        assert (await rig.post(COMPLETIONS, body)).text == right_text(rig, COMPLETIONS, body)
        assert isinstance(rig.decode.requests[0].body["prompt"][0], int) and not rig.prefill.pinned


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 400, "body": {"object": "error", "message": "Generation failed: out of memory"}},
        {"status": 200, "body": "null"},
        {"status": 200, "body": {"choices": []}},
    ],
)
async def test_a_failure_that_does_not_look_like_one_is_retried_with_a_new_id(fault, tmp_path):
    async with rig_for("trtllm", tmp_path) as rig:
        rig.prefill.inject("refuse", **fault)
        body = request(CHAT)
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)
        assert (
            len({leg.body["disaggregated_params"]["disagg_request_id"] for leg in rig.prefill.requests}) == 2
        )


async def test_handoffs_are_signed_with_the_key_in_a_file(tmp_path):
    (key := tmp_path / "key").write_bytes(b"\xef\xbb\xbfk\r\n")
    options = {"auth_key_file": str(key)}
    async with rig_for("trtllm", tmp_path, sim={"auth_key": "k"}, handshake=options) as rig:
        assert (await rig.post(CHAT, request(CHAT))).status == 200
    peer, params = Peer("host", None, Facts()), {"ctx_request_id": 1, "encoded_opaque_state": "QUJD"}
    answer = {"choices": [{"finish_reason": "length", "disaggregated_params": params}]}
    handshake = make_handshake(EngineSettings(engine="trtllm", handshake=options))
    leg = handshake.decode_leg(Request(APIS[CHAT], Body({}), "0"), peer, peer, answer)
    digest = "d61cc41523c4dac2e19c0450ced8ec499eb643bcbff0ac69dd89b5eb01a81478"
    assert leg.headers["x-trtllm-disagg-auth"] == f"sha256={digest}"


async def test_a_route_without_a_handshake_is_a_404(tmp_path):
    async with rig_for("trtllm", tmp_path) as rig:
        assert (await rig.post(MESSAGES, request(MESSAGES))).status == 404
