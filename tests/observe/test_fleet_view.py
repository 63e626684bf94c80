"""Every replica shows the whole fleet's traffic, finds its requests, and says when it cannot."""

import asyncio

import pytest

from pdproxy.observe import activity, fleet_view, peers
from tests.observe.traffic import CHAT, chat, covers, once, read, two_replicas
from tests.replicas.processes import Fleet, eventually
from tests.support.redis import Cluster, RedisServer, SentinelGroup

ACTIVITY = "/admin/activity"


def ids(answer, name="requests"):
    return [row["request_id"] for row in answer[name]]


async def send(replica, request_id, headers=None, **fields):
    return await replica.call("POST", CHAT, chat(**fields), {"x-request-id": request_id, **(headers or {})})


async def test_either_replica_shows_both_replicas_traffic_and_open_requests(site, shared):
    first, second, _, decode = await two_replicas(site, **shared)
    for number, replica in enumerate((first, second, second)):
        await send(replica, f"checkout-000{number}")
    finish = await second.held_stream(decode)
    prompt_tokens = sum(each.usage.prompt for each in first.reports + second.reports)
    cached_tokens = sum(each.usage.cached for each in first.reports + second.reports)
    for replica in (first, second):
        seen = await once(replica, ACTIVITY, covers(2))
        assert sorted(ids(seen)) == ["checkout-0000", "checkout-0001", "checkout-0002"]
        assert (seen["summary"]["requests"], seen["pools"]["default"]["requests"]) == (3, 3)
        assert seen["summary"]["hit_ratio"] == cached_tokens / prompt_tokens > 0.5
        assert seen["summary"]["requests_per_s"] > 0
        assert (seen["open_requests"], seen["open"][0]["status"], seen["open"][0]["decode"]) == (
            1,
            None,
            decode.url,
        )
        assert seen["open"][0]["replica"].endswith(f":{second.app.port}")
    key, request_id = seen["open"][0]["key"], seen["open"][0]["request_id"]
    (found,) = (await once(first, f"/admin/requests?id={request_id}", covers(2)))["requests"]
    assert (found["open"], found["attempts"][0]["outcome"]) == (True, "open")
    await finish()
    seen = await once(first, ACTIVITY, covers(2))
    assert (seen["summary"]["requests"], seen["open"], seen["requests"][0]["key"]) == (4, [], key)


async def test_a_request_is_found_by_id_session_name_or_failed_endpoint(site, shared, monkeypatch):
    monkeypatch.setattr(fleet_view, "SHOWN_REQUESTS", 4)
    first, second, _, *decodes = await two_replicas(site, decodes=2, decode_policy="round_robin", **shared)
    await send(second, "checkout-1", {"x-session-id": "Müller's cart"})
    await send(second, "checkout-10", {"x-claude-code-session-id": "main", "x-claude-code-agent-id": "sub"})
    (next_in_turn,) = [each for each in decodes if each.url != second.reports[-1].decode]
    next_in_turn.inject("refuse", status=500, path=CHAT)
    await send(second, "retried")
    for _ in range(5):
        await second.post()

    async def find(query):
        return await once(first, f"/admin/requests?{query}", covers(2))

    assert "checkout-1" not in ids(await read(first, ACTIVITY))
    assert ids(await find("id=checkout-1")) == ids(await find("session=Müller's cart")) == ["checkout-1"]
    assert ids(await find("q=checkout-1")) == ["checkout-1", "checkout-10"]
    assert ids(await find("q=main")) == ids(await find("q=CHECKOUT-10")) == ["checkout-10"]
    nothing = await find("id=checkout")
    assert (nothing["requests"], nothing["searched"], nothing["complete_for_s"]) == ([], 8, None)
    (retried,) = (await find("troubled=1"))["requests"]
    failed, last = retried["attempts"][0], retried["attempts"][-1]
    assert failed["decode"] == next_in_turn.url != retried["decode"]
    assert failed["what_happened"] == f"{failed['decode']} reported an error (HTTP 500)"
    assert (last["outcome"], list(last["phases_s"])) == ("ok", ["waiting", "prefill", "handover", "decode"])
    assert last["began_s"] + sum(last["phases_s"].values()) == pytest.approx(retried["duration_s"], abs=0.5)
    assert ids(await find(f"q={failed['decode']}&troubled=1")) == ["retried"]
    assert "Müller" not in str(await find("id=checkout-1"))
    assert (await first.admin("GET", "/admin/requests?request_id=x")).status == 400


async def test_old_requests_are_forgotten_but_errors_stay_longer(site, monkeypatch):
    monkeypatch.setattr(activity, "KEPT_REQUESTS", 5)
    replica = await site.replica(unsplit=[(await site.engine("whole")).url])
    await send(replica, "refused", max_tokens=10**9)
    for number in range(8):
        await send(replica, f"ok-{number}")
    found = await read(replica, "/admin/requests")
    assert ids(found) == ["ok-7", "ok-6", "ok-5", "ok-4", "ok-3", "refused"]
    assert found["complete_for_s"] == pytest.approx(found["requests"][4]["age_s"])
    assert (await read(replica, ACTIVITY))["summary"]["requests"] == 9


async def test_a_replica_that_shuts_down_leaves_its_requests_with_another(site, shared):
    first, second, *_ = await two_replicas(site, **shared)
    await send(second, "before", {"x-session-id": "cart"})
    await once(first, ACTIVITY, lambda seen: ids(seen) == ["before"])
    await second.stop()
    seen = await once(first, ACTIVITY, lambda seen: covers(1)(seen) and ids(seen))
    assert (ids(seen), seen["summary"]["requests"]) == (["before"], 1)
    assert ids(await read(first, "/admin/requests?session=cart")) == ["before"]


async def test_without_redis_it_shows_only_itself_and_says_so_until_redis_is_back(site):
    with RedisServer() as redis:
        first, second, *_ = await two_replicas(site, redis_url=redis.url)
        await send(first, "here")
        await send(second, "there")
        await once(first, ACTIVITY, lambda seen: seen["summary"]["requests"] == 2)
        redis.kill()
        seen = await read(first, ACTIVITY)
        assert (ids(seen), seen["summary"]["requests"], seen["headline"]["level"]) == (["here"], 1, "warn")
        assert "only this replica" in seen["coverage"]["problem"]
        assert not (await read(first, "/admin/requests?id=there"))["coverage"]["complete"]
        redis.start()
        assert (await once(first, ACTIVITY, covers(2)))["summary"]["requests"] == 2
        assert all(redis.client.pttl(key) != -1 for key in redis.client.scan_iter("*{observe}*"))
        await asyncio.gather(first.stop(), second.stop())


@pytest.mark.parametrize("topology", [Cluster, SentinelGroup])
async def test_replicas_see_each_other_through_redis_cluster_and_sentinel(site, topology):
    with topology() as redis:
        first, second, *_ = await two_replicas(site, redis_url=redis.url)
        await send(second, "there")
        assert ids(await once(first, "/admin/requests?id=there", covers(2))) == ["there"]
        await asyncio.gather(first.stop(), second.stop())


async def test_a_replica_that_does_not_answer_is_named(site, shared, monkeypatch):
    first, second, *_ = await two_replicas(site, **shared)
    monkeypatch.setattr(peers, "ANSWER_TIMEOUT_S", 0.2)
    monkeypatch.setattr(peers.Peers, "_answer_replica", lambda *_: asyncio.sleep(0))
    seen = await once(first, ACTIVITY, lambda seen: seen["coverage"]["silent"])
    assert "only 1 of 2 replicas" in seen["coverage"]["problem"]
    assert f":{second.app.port}" in seen["coverage"]["problem"]


async def test_workers_see_each_other_with_and_without_redis():
    async with Fleet() as fleet:
        await fleet.open(1, 1)
        redis = fleet.enter_context(RedisServer())
        replica = await fleet.replica(redis.url, "--workers", "2")

        async def view():
            async with fleet.http.get(replica.admin_url + ACTIVITY) as response:
                return await response.json()

        async def counted():
            seen = await view()
            return seen["coverage"]["replicas"], seen["summary"]["requests"], seen["coverage"]["complete"]

        await eventually(counted, (2, 0, True))
        sent = 0
        while len({row["replica"] for row in (await view())["requests"]}) < 2:
            async with fleet.http.post(replica.url + CHAT, json=chat()) as response:
                sent += bool(await response.read())
        await eventually(counted, (2, sent, True))
        redis.kill()
        await eventually(counted, (2, sent, False))
