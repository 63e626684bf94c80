"""Changes through the admin API, on one replica and on several."""

import asyncio

import pytest

from pdproxy.fleet import changes
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from tests.support.rig import until


async def add(replica, engine, role):
    answer = await replica.admin("POST", "/admin/endpoints", {"url": engine.url + "/v1/", "role": role})
    assert answer.status == 200, answer.raw
    return answer.json


async def test_a_removed_endpoint_finishes_its_stream_and_then_leaves(site):
    first, second = await site.engine("whole"), await site.engine("whole")
    replica = await site.replica(ready=False, engine="unsplit", start_empty=True)
    await add(replica, first, "unsplit")
    await replica.using(first)
    finish = await replica.held_stream(first)
    await add(replica, second, "Unsplit")
    assert replica.app.clients.ready
    assert (await replica.admin("DELETE", f"/admin/endpoints?url={first.url}")).status == 200
    assert (await replica.chat()).decode == second.url
    assert replica.endpoints[first.url]["draining"]
    await finish()
    await until(lambda: list(replica.endpoints) == [second.url])


async def test_an_endpoint_can_change_its_role(site, logged):
    prefill, decode = await site.pair()
    spare = await site.engine("decode")
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url])
    await add(replica, spare, "prefill")
    await replica.using(prefill, decode, spare)
    await add(replica, spare, "decode")
    await replica.admin("POST", "/admin/drain", {"url": decode.url})
    await replica.using(prefill, spare)
    assert (await replica.chat()).decode == spare.url
    assert [line["action"] for line in logged("fleet_changed")] == ["add", "add", "drain"]


async def test_changes_reach_every_replica_outlive_them_and_survive_a_flush(redis, site):
    prefill, decode = await site.pair()
    added, removed = await site.engine("decode"), await site.engine("decode")
    settings = {"prefill": [prefill.url], "decode": [decode.url], "redis_url": redis.url}
    one, two = await site.replica(**settings), await site.replica(**settings)
    assert (await add(one, added, "decode"))["shared"]
    await add(one, removed, "decode")
    await two.using(prefill, decode, added, removed)
    await two.admin("DELETE", f"/admin/endpoints?url={removed.url}")
    await two.admin("POST", "/admin/drain", {"url": decode.url})
    await one.using(prefill, added)

    key = one.app.ledgers.key("fleet", "changes")
    fields = set(redis.client.hkeys(key))
    redis.client.flushall()
    await until(lambda: fields <= set(redis.client.hkeys(key)))
    await one.stop()
    await two.stop()
    later = await site.replica(**settings)
    assert later.usable == {prefill.url, added.url}


async def test_a_change_made_while_redis_is_away_follows_when_it_is_back(redis, site):
    engines = [await site.engine("whole") for _ in range(2)]
    settings = {"unsplit": [engine.url for engine in engines], "redis_url": redis.url}
    one, two = await site.replica(**settings), await site.replica(**settings)
    await one.admin("POST", "/admin/drain", {"url": engines[0].url})
    await two.using(engines[1])
    redis.kill()
    answer = await one.admin("POST", "/admin/drain", {"url": engines[0].url, "drain": False})
    assert answer.json == {"url": engines[0].url, "draining": False, "shared": False}
    redis.start()
    await two.using(*engines)
    assert len(one.usable) == 2


async def test_junk_in_redis_is_passed_over(redis, site):
    engine, added = await site.engine("whole"), await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url], redis_url=redis.url)
    newer = f'5 {{"role":"unsplit","url":"{added.url}","from_a_later_release":1}}'
    junk = {"x": "y", "7": "1 2", '["endpoint"]': "1 {}", '["endpoint","default","u"]': "1 [", "version": "v"}
    key = replica.app.ledgers.key("fleet", "changes")
    redis.client.hset(key, mapping=junk | {f'["endpoint","default","{added.url}"]': newer})
    await replica.using(engine, added)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/admin/endpoints", {"url": "127.0.0.1:1", "role": "unsplit"}, 400, "`prefill` or `decode`"),
        ("POST", "/admin/endpoints", {"url": "ftp://x", "role": "decode"}, 400, "`url`"),
        ("POST", "/admin/endpoints", {"url": "127.0.0.1:1", "role": "decode", "prot": 1}, 400, "`prot`"),
        ("POST", "/admin/endpoints", {"url": "127.0.0.1:1", "pool": []}, 400, "one of: default"),
        ("POST", "/admin/endpoints", {"url": "{}", "role": "prefill"}, 409, "The config lists"),
        ("POST", "/admin/endpoints", [1], 400, "JSON object"),
        ("DELETE", "/admin/endpoints?url={}", None, 409, "comes from config"),
        ("DELETE", "/admin/endpoints", None, 400, "`url`"),
        ("POST", "/admin/drain", {"url": "127.0.0.1:1"}, 404, "No pool"),
    ],
)
async def test_a_bad_change_is_refused_with_its_cause(site, method, path, body, status, words):
    prefill, decode = await site.pair()
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url])
    if isinstance(body, dict):
        body = body | {"url": body["url"].format(decode.url)}
    answer = await replica.admin(method, path.format(decode.url), body)
    assert (answer.status, words in answer.json["error"]["message"]) == (status, True), answer.raw
    assert replica.usable == {prefill.url, decode.url}


async def test_other_routers_routes_work(site):
    prefill, decode = await site.pair("sglang")
    replica = await site.replica(ready=False, engine="sglang", start_empty=True)
    for ask in (replica.admin, replica.call):
        assert [(await ask("GET", path)).status for path in ("/liveness", "/readiness")] == [200, 503]
    ids = []
    for engine, more in ((prefill, {"bootstrap_port": prefill.bootstrap_port}), (decode, {"labels": {}})):
        answer = await replica.admin(
            "POST", "/workers", {"url": engine.url, "worker_type": engine.role} | more
        )
        assert answer.status == 202
        ids.append(answer.json["worker_id"])
    await replica.using(prefill, decode)
    await replica.chat()
    assert [(await ask("GET", "/readiness")).status for ask in (replica.admin, replica.call)] == [200, 200]
    listing = (await replica.admin("GET", "/workers")).json
    assert listing["stats"] == {"prefill_count": 1, "decode_count": 1, "regular_count": 0}
    assert (await replica.admin("GET", f"/workers/{ids[0]}")).json["url"] == prefill.url
    for name in (ids[0], decode.url.replace("/", "%2F")):
        assert (await replica.admin("DELETE", f"/workers/{name}")).status == 202
    await until(lambda: not replica.endpoints)
    assert (await replica.call("GET", "/workers")).status == 404


async def test_closing_is_never_lost_inside_a_redis_call(redis, monkeypatch):
    monkeypatch.setattr(changes, "POLL_S", 0)
    ledgers = Ledgers(RedisSettings(redis_url=redis.url))
    for steps in range(20):
        polling = changes.Changes(ledgers, lambda: None)
        await polling.start()
        for _ in range(steps):
            await asyncio.sleep(0)
        await asyncio.wait_for(polling.close(), 15)
        assert "fleet changes" not in {task.get_name() for task in asyncio.all_tasks()}
    await ledgers.close()
