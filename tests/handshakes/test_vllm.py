"""What is particular to vLLM's connectors, and data-parallel ranks on vLLM and SGLang."""

import pytest

from pdproxy.engines.vllm import Vllm
from tests.handshakes.rigs import counts, request, rig_for, right_text
from tests.sim.legs import CHAT, MESSAGES, RESPONSES
from tests.support.rig import until

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 4}}
NAMED_TOOL = {
    "tools": [{"name": "read", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "read"},
}


async def test_mooncake_keeps_the_kv_when_the_first_token_ends_the_answer(tmp_path):
    async with rig_for("vllm-mooncake", tmp_path, sim={"answer_tokens": 1}) as rig:
        for path, mode in ((CHAT, "split"), (RESPONSES, "split"), (MESSAGES, "fallback")):
            body = request(path)
            assert (await rig.post(path, body)).text == right_text(rig, path, body)
            assert (await rig.report()).mode == mode


async def test_mooncake_follows_a_restarted_prefill_to_its_new_engine_id(tmp_path):
    async with rig_for("vllm-mooncake", tmp_path) as rig:
        await rig.prefill.restart()
        (endpoint,) = [each for each in rig.pool.endpoints.values() if each.role == "prefill"]
        await until(lambda: rig.prefill.dialect.engine_id in str(endpoint.facts.details))
        await rig.post(CHAT, request(CHAT))
        assert rig.decode.counters["transfers"] == 1


async def test_a_mooncake_prefill_with_the_wrong_bootstrap_port_is_not_used(tmp_path):
    rig = rig_for("vllm-mooncake", tmp_path)
    async with rig.prefill, rig.decode:
        rig.engines = []
        rig.settings["prefill"] = [{"url": rig.prefill.url, "bootstrap_port": rig.decode.port}]
        async with rig:
            await until(lambda: "bootstrap_port" in (rig.state_of(rig.prefill)["problem"] or ""))
            assert (await rig.post(CHAT, request(CHAT))).status == 200
            assert not rig.prefill.requests


@pytest.mark.parametrize("name", ["vllm-store", "vllm-push", "vllm-mooncake"])
async def test_a_thinking_budget_does_not_fail_the_one_token_leg(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        assert (await rig.post(MESSAGES, request(MESSAGES, **THINKING))).status == 200
        assert rig.decode.requests[-1].body["thinking"] == THINKING["thinking"]
        assert rig.decode.counters["transfers"] == 1


@pytest.mark.parametrize("name", ["vllm", "vllm-push", "vllm-mooncake", "sglang"])
async def test_each_rank_is_an_endpoint_that_keeps_its_sessions_cache(name, tmp_path):
    async with rig_for(name, tmp_path, sim={"ranks": 3}) as rig:
        await until(lambda: sum(map(len, rig.pool.usable.values())) == 6)
        used = set()
        for rank in range(3):
            wanted = {f"{rig.prefill.url}@{rank}", f"{rig.decode.url}@{(rank + 1) % 3}"}
            rig.pool.set_drained(frozenset(rig.pool.endpoints.keys() - wanted))
            body = request(CHAT)
            cold, warm = [await rig.post(CHAT, body) for _ in range(2)]
            assert cold.text == warm.text == right_text(rig, CHAT, body)
            assert counts(CHAT, cold)[1] == 0 < counts(CHAT, warm)[1]
            used.add(tuple(rank_named_by(engine.requests[-1]) for engine in rig.engines))
        assert used == {(0, 1), (1, 2), (2, 0)}


def rank_named_by(leg):
    return int(leg.headers.get("x-data-parallel-rank", leg.body.get("routed_dp_rank")))


def test_vllms_blocks_are_shared_out_among_its_ranks():
    metrics = (
        b'vllm:num_requests_running{engine="2",model_name="m"} 0.0\n'
        b'vllm:num_requests_running{engine="3",model_name="m"} 0.0\n'
        b'vllm:cache_config_info{block_size="16",cache_dtype="fp8",engine="2",num_gpu_blocks="100"} 1.0\n'
    )
    facts = Vllm().read_facts(metrics, prefill=True)
    assert (facts.ranks, facts.capacity_tokens) == (2, 800)
    assert facts.kv_layout == {"page_size": "16", "kv_dtype": "fp8"}


@pytest.mark.parametrize("name", ["vllm", "vllm-push", "vllm-mooncake"])
async def test_decode_gets_the_token_ids_of_a_long_chat_and_the_client_does_not(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        for topic, passed in (("short", False), ("long " * 4000, True)):
            body = request(CHAT, topic)
            answer = await rig.post(CHAT, body)
            assert answer.text == right_text(rig, CHAT, body)
            assert not answer.json.get("prompt_token_ids")
            ids = rig.decode.requests[-1].body["kv_transfer_params"].get("prompt_token_ids", [])
            assert len(ids) == counts(CHAT, answer)[0] * passed
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        await rig.post(CHAT, body | {"messages": [*body["messages"], image]})
        assert "prompt_token_ids" not in rig.decode.requests[-1].body["kv_transfer_params"]


@pytest.mark.parametrize("name", ["vllm", "vllm-store", "vllm-push", "vllm-mooncake"])
async def test_a_named_tool_does_not_fail_the_one_token_leg(name, tmp_path):
    async with rig_for(name, tmp_path) as rig:
        assert (await rig.post(MESSAGES, request(MESSAGES, **NAMED_TOOL))).json["content"][0][
            "name"
        ] == "read"
        assert rig.prefill.requests[-1].body["tool_choice"] == NAMED_TOOL["tool_choice"]
        assert rig.decode.counters["transfers"] == 1


@pytest.mark.parametrize("status", [400, 500])
async def test_decode_serves_a_named_tool_whole_if_prefill_fails_on_its_token_all_the_same(status, tmp_path):
    async with rig_for("vllm", tmp_path) as rig:
        rig.prefill.inject("refuse", status=status, times=None)
        assert (await rig.post(MESSAGES, request(MESSAGES, **NAMED_TOOL))).json["content"][0][
            "name"
        ] == "read"
        report = await rig.report()
        assert (report.mode, list(report.retries)) == ("fallback", [])
