"""Groups, canary weights, KV layouts and ranks."""

from collections import Counter

import pytest

from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.flow.context import replace
from tests.support.rig import until

LONG = "The orchard was planted before the war. " * 60


def grouped(**pairs):
    return {
        role: [{"url": pair[at].url, "group": group} for group, pair in pairs.items()]
        for at, role in enumerate(("prefill", "decode"))
    }


def legs(report):
    return report.prefill, report.decode


def urls(pair):
    return pair[0].url, pair[1].url


async def test_legs_pair_within_their_group_and_sessions_follow_the_weights(site):
    old, new = await site.pair(), await site.pair()
    replica = await site.replica(**grouped(old=old, new=new), groups={"old": 3, "new": 1})
    before = [legs(await replica.chat(f"s{number}")) for number in range(60)]
    assert set(before) == {urls(old), urls(new)}
    assert 7 <= before.count(urls(new)) <= 23

    await replica.reload(**grouped(old=old, new=new), groups={"old": 1, "new": 1})
    moves = Counter([(was, legs(await replica.chat(f"s{number}"))) for number, was in enumerate(before)])
    assert moves[urls(old), urls(new)] > 0
    assert moves[urls(new), urls(old)] == 0


async def test_a_group_without_weight_serves_only_when_the_other_fails(site):
    old, new = await site.pair(), await site.pair()
    replica = await site.replica(**grouped(old=old, new=new), groups={"old": 1, "new": 0})
    assert {legs(await replica.chat(text=str(number))) for number in range(10)} == {urls(old)}
    await old[1].kill()
    assert legs(await replica.chat()) == urls(new)


async def test_a_call_that_names_a_group_stays_in_it_or_is_refused(site):
    old, new = await site.pair(), await site.pair()
    replica = await site.replica(**grouped(old=old, new=new), groups={"old": 1}, outage_wait_s=0)

    async def name_the_group(context):
        return replace(context, group="new")

    replica.app.preparers.append(name_the_group)
    assert legs(await replica.chat()) == urls(new)
    await new[1].kill()
    await replica.using(*old, new[0])
    assert (await replica.post()).status == 503


async def test_endpoints_with_different_pages_are_not_paired(site):
    small, large = await site.pair("sglang", block_tokens=16), await site.pair("sglang", block_tokens=64)
    endpoints = {"prefill": [small[0].url, large[0].url], "decode": [large[1].url, small[1].url]}
    replica = await site.replica(engine="sglang", prefill_policy="round_robin", **endpoints)
    assert {legs(await replica.chat()) for _ in range(6)} == {urls(small), urls(large)}
    assert replica.endpoints[large[0].url]["pairing"] == "page_size=64"


async def test_the_operator_can_vouch_for_a_mismatched_pair(site):
    pair = [await site.engine("prefill", block_tokens=16), await site.engine("decode", block_tokens=32)]
    settings = {"prefill": [pair[0].url], "decode": [pair[1].url]}
    replica = await site.replica(**settings)
    assert (await replica.chat()).mode == "fallback"
    await replica.reload(**settings, converts_kv=True)
    await replica.post(text=LONG)
    assert len(pair[0].requests) == 1


@pytest.mark.parametrize(("dialect", "ranks"), [("vllm", 3), ("vllm", None), ("sglang", None)])
async def test_each_rank_is_an_endpoint_with_a_cache_of_its_own(site, dialect, ranks):
    pair = await site.pair(dialect, ranks=3)
    replica = await site.replica(engine=dialect, prefill=[pair[0].url], decode=[pair[1].url], ranks=ranks)
    await replica.using(*(f"{engine.url}@{rank}" for engine in pair for rank in range(3)))
    assert len(replica.endpoints) == 6
    first = [await replica.chat(text=f"{number} {LONG}") for number in range(9)]
    again = [await replica.chat(text=f"{number} {LONG} And?") for number in reversed(range(9))]
    assert len({report.prefill for report in first}) > 1
    assert all(report.usage.cached > 500 and not report.retries for report in again)


async def test_a_rank_or_its_whole_server_can_be_drained_and_they_die_together(site):
    prefill, decode = await site.engine("prefill", ranks=2), await site.engine("decode")
    replica = await site.replica(prefill=[{"url": prefill.url, "ranks": 2}], decode=[decode.url])
    await replica.admin("POST", "/admin/drain", {"url": f"{prefill.url}@0"})
    assert replica.usable == {f"{prefill.url}@1", decode.url}
    await replica.admin("POST", "/admin/drain", {"url": prefill.url})
    assert replica.usable == {decode.url}
    await replica.admin("POST", "/admin/drain", {"url": prefill.url, "drain": False})
    assert len(replica.usable) == 3
    await prefill.kill()
    await until(lambda: replica.usable == {decode.url})


def test_the_hash_keeps_its_order_across_releases_and_honours_weights():
    weights = {"eu": 1.0, "us": 3.0, "spare": 0.0}
    orders = [rank_by_hash(weights, f"session-{number}") for number in range(4000)]
    assert "".join(order[0][0] for order in orders[:12]) == "euuuuuuuuuuu"
    assert sum(order[0] == "us" for order in orders) == pytest.approx(3000, abs=120)
    assert {order[-1] for order in orders} == {"spare"}
