"""What the handshakes read from an engine about its tiers, its scheduling and its restarts."""

import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pdproxy.engines.base import TierHits
from pdproxy.engines.metrics import samples
from pdproxy.engines.sglang import Sglang
from pdproxy.engines.vllm import Vllm
from pdproxy.engines.vllm_push import VllmPush
from pdproxy.routing.claims import Role
from tests.handshakes.rigs import counts, request, rig_for
from tests.sim.legs import CHAT, COMPLETIONS, post

CAPTURES = Path(__file__).parents[1] / "captures"
HICACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 4.0, "max_total_num_tokens": 1000}


def sglang(**info):
    return Sglang().read_facts(json.dumps(info).encode(), prefill=True)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"hicache_ratio": 2.0, "max_total_num_tokens": 1000}, (None, False, False)),
        (HICACHE, (4000, True, False)),
        (HICACHE | {"hicache_size": 100}, (None, True, False)),
        (HICACHE | {"hicache_host_memory_fraction": 0.8}, (None, True, False)),
        (HICACHE | {"hicache_storage_backend": "mooncake"}, (4000, True, True)),
        ({"enable_lmcache": True}, (None, True, False)),
    ],
)
def test_sglangs_tiers(info, expected):
    facts = sglang(**info)
    assert (facts.host_capacity_tokens, facts.offloads, facts.shared_store) == expected


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*/metrics.*.txt")), ids=lambda path: path.parent.name)
def test_metrics_are_read_as_the_stock_parser_reads_them(path):
    families = text_string_to_metric_families(path.read_text())
    stock = [each[:3] for family in families for each in family.samples]
    assert stock and samples(path.read_bytes(), r"[\w:]+") == stock


def test_a_models_name_cannot_pass_for_other_labels_or_a_value():
    raw = rb'vllm:x{engine="1",model_name="m\",engine=\"7\"} 9"} 2.0 1700000000' + b"\nvllm:x_more 3\n"
    ((_, labels, value),) = samples(raw, "vllm:x")
    assert (labels["engine"], value) == ("1", 2)


def test_sglangs_metrics_give_the_host_tiers_real_size():
    series = b'sglang:hicache_host_total_tokens{dp_rank="%d"} %b\n'
    metrics = series % (0, b"2.19e+06") + series % (1, b"0.0")
    assert Sglang().read_extra_facts(metrics, sglang(**HICACHE)).host_capacity_tokens == 2_190_000


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({}, (None, None, 1, False)),
        ({"schedule_policy": "lpm", "chunked_prefill_size": -1, "dp_size": 2}, (False, None, 2, False)),
        ({"schedule_policy": "shortest-prefill-first", "chunked_prefill_size": 4096}, (True, 4096, 1, False)),
        ({"schedule_policy": "fcfs", "attn_dp_size": 8}, (False, None, 8, True)),
        ({"dp_size": 8, "enable_dp_attention": True}, (None, None, 8, True)),
    ],
)
def test_sglangs_scheduling(info, expected):
    facts = sglang(**info)
    assert (facts.interleaves, facts.step_tokens, facts.ranks, facts.lockstep) == expected


async def test_a_restart_of_sglang_shows_though_its_seed_is_fixed(tmp_path):
    async with rig_for("sglang", tmp_path) as rig:
        (endpoint,) = rig.pool.usable[Role.PREFILL]
        before = endpoint.facts.boot_id
        await rig.prefill.restart()
        await rig.prefill.until(lambda: endpoint.facts.boot_id not in (before, None))
    assert sglang(random_seed=1).boot_id == sglang(random_seed=1).boot_id != sglang(random_seed=2).boot_id


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (b"", b"", (False, False)),
        (b'kv_offloading_size="None"', b'kv_offloading_size="64.0"', (True, False)),
        (b'source="external_kv_transfer"} 0.0', b'source="external_kv_transfer"} 32.0', (True, False)),
        (b"\nvllm:nixl_bytes_transferred_sum", b"\nvllm:mooncake_store_operation_total", (True, True)),
    ],
)
def test_vllms_metrics_show_that_there_is_a_tier(old, new, expected):
    metrics = (CAPTURES / "vllm-0.32.0/metrics.prefill.txt").read_bytes()
    assert old in metrics
    facts = Vllm().read_facts(metrics.replace(old, new), prefill=True)
    assert (facts.offloads, facts.shared_store) == expected


@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("was", ["prefill", "decode"])
@pytest.mark.parametrize("handshake", [Vllm(), VllmPush()])
def test_vllms_metrics_show_whether_a_server_has_been_a_decode(handshake, was, prefill):
    metrics = (CAPTURES / f"vllm-0.32.0/metrics.{was}.txt").read_bytes()
    assert handshake.read_facts(metrics, prefill=prefill).was_handed_kv is (was == "decode")
    assert handshake.read_facts(b"", prefill=prefill).was_handed_kv is None


def test_kv_that_a_vllm_decode_received_is_no_tier():
    metrics = (CAPTURES / "vllm-0.32.0/metrics.decode.txt").read_bytes()
    assert not Vllm().read_facts(metrics, prefill=False).offloads


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/generate"])
async def test_sglang_says_how_much_of_a_hit_was_in_host_memory(path, tmp_path):
    async with rig_for("sglang", tmp_path, sim={"kv_tokens": 32, "host_kv_tokens": 10_000}) as rig:
        answers = [await rig.post(path, request(path)) for _ in range(2)]
        assert b"sglext" not in answers[1].raw
        leg = {key: value for key, value in rig.prefill.requests[-1].body.items() if "bootstrap" not in key}
        again = await post(
            rig.prefill, path, leg | {"max_tokens": 1, "sampling_params": {"max_new_tokens": 1}}
        )
        assert rig.pool.handshake.tier_hits(again.json) == TierHits(host=counts(path, again)[1] - 32, store=0)
