"""vLLM's data-parallel ranks are found and named, however the server was started."""

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.engines.base import Peer, Request
from pdproxy.engines.vllm import Vllm
from tests.handshakes.rigs import request, rig_for, right_text
from tests.sim.legs import CHAT


async def ranks_used(rig, count):
    """What prefill was told on each of `count` new conversations, all of which were split."""
    for number in range(count):
        body = request(CHAT, f"topic {number}")
        assert (await rig.post(CHAT, body)).text == right_text(rig, CHAT, body)
    assert rig.decode.counters["transfers"] == count
    assert not any(report.retries for report in rig.reports)
    return {int(each.headers["x-data-parallel-rank"]) for each in rig.prefill.requests if each.path == CHAT}


@pytest.mark.parametrize("name", ["vllm", "vllm-mooncake"])
@pytest.mark.parametrize(("rust", "names"), [(True, {4, 5, 6, 7}), (False, {0, 1, 2, 3})])
async def test_the_later_ranks_of_a_group_are_named_as_each_frontend_wants(name, rust, names, tmp_path):
    async with rig_for(name, tmp_path, sim={"ranks": 4, "first_rank": 4, "rust_frontend": rust}) as rig:
        assert len(rig.pool.endpoints) == 8
        used = await ranks_used(rig, 8)
        assert len(used) > 1 and used <= names


def test_an_unknown_frontend_chooses_among_later_ranks_for_itself():
    metrics = b"".join(b'vllm:num_requests_running{engine="%d"} 0\n' % rank for rank in (4, 5))
    peer = Peer("host", None, Vllm().read_facts(metrics, prefill=False), rank=1)
    assert "X-data-parallel-rank" not in Vllm().whole_leg(Request(APIS[CHAT], Body({}), "0"), peer).headers


async def test_without_metrics_mooncakes_bootstrap_server_gives_the_ranks(tmp_path):
    async with rig_for("vllm-mooncake", tmp_path, sim={"ranks": 8, "log_stats": False}) as rig:
        assert sum(each.server.url == rig.prefill.url for each in rig.pool.endpoints.values()) == 8
        assert len(await ranks_used(rig, 8)) > 1
