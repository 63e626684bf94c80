"""Every replica shows the whole fleet's traffic, finds its requests, and says when it cannot."""

import asyncio
import os
import signal
import time

import pytest

from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.observe import activity, fleet_view, redis_record
from pdproxy.observe.reports import Counts, Replica, Report
from tests.observe.traffic import CHAT, chat, covers, once, read, two_replicas
from tests.replicas.processes import Fleet, eventually, logged
from tests.support.redis import Cluster, RedisServer, Relay, SentinelGroup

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
    assert found["complete_for_s"] == pytest.approx(found["requests"][4]["age_s"], abs=0.5)
    assert (await read(replica, ACTIVITY))["summary"]["requests"] == 9


async def test_a_replica_that_shuts_down_leaves_the_page_but_its_requests_stay(site, shared):
    first, second, *_ = await two_replicas(site, **shared)
    await send(second, "before", {"x-session-id": "cart"})
    await second.stop()
    seen = await once(first, ACTIVITY, lambda seen: covers(1)(seen) and ids(seen))
    assert (ids(seen), seen["summary"]["requests"]) == (["before"], 1)
    assert ids(await read(first, "/admin/requests?session=cart")) == ["before"]


async def test_without_redis_it_shows_only_its_own_news_and_says_so_until_redis_is_back(site):
    with RedisServer() as redis:
        first, second, *_ = await two_replicas(site, redis_url=redis.url)
        await send(first, "here")
        await send(second, "there")
        await once(first, ACTIVITY, lambda seen: seen["summary"]["requests"] == 2)
        redis.kill()
        await send(first, "here again")
        await send(second, "there again")
        seen = await read(first, ACTIVITY)
        assert (ids(seen), seen["headline"]["level"]) == (["here again", "there", "here"], "warn")
        assert "only this replica" in seen["coverage"]["problem"]
        assert not (await read(first, "/admin/requests?id=there"))["coverage"]["complete"]
        redis.start()
        assert (await once(first, ACTIVITY, covers(2)))["summary"]["requests"] == 4
        assert all(redis.client.pttl(key) != -1 for key in redis.client.scan_iter("*{view}*"))
        await asyncio.gather(first.stop(), second.stop())


@pytest.mark.parametrize("topology", [Cluster, SentinelGroup])
async def test_replicas_see_each_other_through_redis_cluster_and_sentinel(site, topology):
    with topology() as redis:
        first, second, *_ = await two_replicas(site, redis_url=redis.url)
        await send(second, "there")
        assert ids(await once(first, "/admin/requests?id=there", covers(2))) == ["there"]
        await asyncio.gather(first.stop(), second.stop())


async def test_a_replica_that_alone_loses_redis_stays_on_the_page_and_catches_up(site, redis_server, shared):
    async with Relay(redis_server.port) as relay:
        settings = {"unsplit": [(await site.engine("whole")).url], **shared}
        first = await site.replica(**settings)
        second = await site.replica(**settings | {"redis_url": relay.url})
        await once(first, ACTIVITY, covers(2))
        relay.freeze()
        await send(second, "unseen")
        await once(first, "/admin/state", lambda state: state["ledger"]["replicas"] == 1)
        seen = await read(first, ACTIVITY)
        assert seen["headline"] == {"level": "warn", "text": "A replica is silent"}
        (silent,) = [each["name"] for each in seen["replicas"] if each["silent_s"]]
        assert silent.endswith(f":{second.app.port}") and seen["coverage"]["silent"] == [silent]
        relay.thaw()
        seen = await once(first, ACTIVITY, lambda seen: covers(2)(seen) and ids(seen))
        assert (ids(seen), seen["summary"]["requests"]) == (["unseen"], 1)
        await second.stop()


async def test_a_search_finds_more_open_requests_than_a_report_lists(site, shared, monkeypatch):
    monkeypatch.setattr(redis_record, "LISTED_OPEN", 1)
    first, second, _, decode = await two_replicas(site, **shared)
    finishes = [await second.held_stream(decode) for _ in range(3)]
    assert (await once(first, "/admin/requests?open=1", covers(2)))["matches"] == 3
    for finish in finishes:
        await finish()


async def test_redis_holds_a_capped_record_with_nothing_of_prompts(site, redis_server, shared, monkeypatch):
    monkeypatch.setattr(activity, "KEPT_REQUESTS", 3)
    first, second, *_ = await two_replicas(site, **shared)
    for number in range(5):
        await send(second, f"ok-{number}", {"x-session-id": "secret"}, text="A secret. " * 500)
    found = await once(first, "/admin/requests", covers(2))
    assert (ids(found), found["complete_for_s"] > 0) == (["ok-4", "ok-3", "ok-2"], True)
    entries = redis_server.client.xrange(second.app.ledgers.key("view", "requests"))
    assert len(entries) == 3
    kept = b"".join(value for _, fields in entries for value in fields.values())
    assert b"secret" not in kept and second.reports[0].prompt.chain[:8] not in kept


@pytest.mark.parametrize("skew_s", [-3600, 86_400])
async def test_an_entry_is_read_once_and_dated_whatever_the_clocks_and_lost_replies(
    shared, monkeypatch, skew_s
):
    ledgers, taken = (
        Ledgers(RedisSettings(redis_url=shared["redis_url"], redis_prefix=shared["redis_prefix"])),
        [],
    )

    def take(counts, clock_s):
        taken.append(time.monotonic() - counts.at - clock_s)

    theirs, ours = (redis_record.Stream("counts", Counts, 2000, 600, take) for _ in range(2))
    writer, reader = (redis_record.RedisRecord(ledgers, [each]) for each in (theirs, ours))
    report = Report(Replica("other", "0", 0, True, 0, None, [], [], []), [])
    with monkeypatch.context() as patch:
        patch.setattr(redis_record, "monotonic", lambda: time.monotonic() + skew_s)
        entry = Counts(time.monotonic() + skew_s - 100, {})
        theirs.add(entry)
        await writer.write(lambda most: report)
        theirs.unsent.append(entry)  # As if Redis's reply had been lost.
        for _ in range(1200):
            theirs.add(entry)
        await writer.write(None)
    for _ in range(2):
        assert await reader.read(0, searching=False) == []
    assert taken == pytest.approx([100] * 1201, abs=10)
    await ledgers.close()


async def test_workers_see_each_other_and_a_killed_one_is_replaced_with_its_requests_kept():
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
        os.kill(logged(replica.process, "worker started")[0]["pid"], signal.SIGKILL)

        async def restarted():
            return len(logged(replica.process, "listening"))

        await eventually(restarted, 3)
        await eventually(counted, (2, sent, True))
