"""The config changes under open requests."""

import asyncio
import gc
import json
import signal
import sys
import weakref

import pytest
import trustme

from pdproxy.app import reloading
from pdproxy.config import ConfigError, Source
from tests.fleet.site import QUICK
from tests.replicas.processes import CHAT, Client, chat, eventually
from tests.support.rig import until


@pytest.mark.parametrize("more", [{}, {"ttft_target": 2}], ids=["same pool", "pool made anew"])
async def test_a_stream_outlasts_the_removal_of_its_endpoints(site, more):
    old, new = await site.pair(), await site.pair()
    replica = await site.replica(prefill=[old[0].url], decode=[old[1].url])
    finish = await replica.held_stream(old[1])
    await replica.reload(prefill=[new[0].url], decode=[new[1].url], **more)
    assert replica.app.clients.ready or not more
    assert (await replica.chat()).decode == new[1].url
    await finish()
    await until(lambda: set(replica.endpoints) == {new[0].url, new[1].url})
    await until(lambda: not any(old[1].url in task.get_name() for task in asyncio.all_tasks()))


async def test_no_request_fails_while_the_fleet_keeps_changing(redis, site):
    pairs = [await site.pair() for _ in range(3)]

    def settings(turn):
        chosen = [pairs[turn % 3], pairs[(turn + 1) % 3]]
        roles = {"prefill": [pair[0].url for pair in chosen], "decode": [pair[1].url for pair in chosen]}
        return {"pools": {f"p{turn // 6}": roles}, "ttft_target": 5 + turn // 4, "redis_url": redis.url}

    async def user(name):
        while not done:
            assert not (await replica.chat(name, stream=True)).retries

    replica, done = await site.replica(**settings(0)), False
    async with asyncio.TaskGroup() as users:
        for number in range(4):
            users.create_task(user(f"user {number}"))
        for turn in range(1, 10):
            await replica.reload(**settings(turn))
            goal = len(replica.reports) + 6
            await until(lambda goal=goal: len(replica.reports) >= goal)
        done = True
    assert {report.pool for report in replica.reports} == {"p0", "p1"}
    await until(lambda: not any(each["inflight_tokens"] for each in replica.endpoints.values()))


async def test_a_pool_that_cannot_be_made_changes_nothing(site, tmp_path):
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url])
    (tmp_path / "ca.pem").write_text("not a certificate")
    pools = {
        "a": {"unsplit": [engine.url]},
        "b": {"unsplit": [engine.url], "engine_ca_file": tmp_path / "ca.pem"},
    }
    with pytest.raises(ConfigError, match="engine_ca_file"):
        await replica.reload(pools=pools)
    assert (await replica.chat()).pool == "default"


async def test_the_file_is_watched_and_a_bad_one_leaves_the_old_settings(site, tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "LOOK_S", 0.01)
    first, second = await site.engine("whole"), await site.engine("whole")
    file = tmp_path / "pdproxy.yaml"
    file.write_text(f"unsplit: [{first.url}]")
    replica = await site.replica(unsplit=[first.url])
    state = replica.app.config_state
    async with reloading.Reloader(Source(QUICK, file), replica.app.settings).watching(replica.app):
        for text, words in (
            ("unsplit: [", "line 1"),
            ("", "no prefill endpoint"),
            ("unsplt: x", "`unsplit`"),
        ):
            file.write_text(text)
            await until(lambda words=words: words in (state["problem"] or ""))
            assert (await replica.chat()).decode == first.url
        # As Kubernetes changes a ConfigMap.
        (tmp_path / "next").write_text(f"unsplit: [{second.url}]\nredis_prefix: other")
        (tmp_path / "link").symlink_to("next")
        (tmp_path / "link").replace(file)
        await replica.using(second)
    assert state == {"reloads": 1, "problem": None, "needs_restart": ["redis_prefix"]}


async def test_sighup_reloads_a_real_process(site, tmp_path):
    engine, other = await site.engine("whole"), await site.engine("whole")
    file = tmp_path / "pdproxy.yaml"
    file.write_text(f"port: 0\nadmin_port: 0\nunsplit: [{engine.url}]\nengine_ca_file: ca.pem")
    (ca_file := tmp_path / "ca.pem").write_bytes(trustme.CA().cert_pem.bytes())
    command = sys.executable, "-m", "pdproxy", "serve", "--config", file
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)

    async def logged(event):
        while (line := json.loads(await process.stderr.readline()))["event"] != event:
            pass
        return line

    async def serves():
        """A request's status, and how many each engine has had by then."""
        async with site.http.post(proxy.url + CHAT, json=chat("Hello")) as response:
            await response.read()
        return response.status, *(
            sum(sent.path == CHAT for sent in each.requests) for each in (engine, other)
        )

    try:
        proxy = Client(site.http, f"http://127.0.0.1:{(await logged('listening'))['port']}")
        await eventually(proxy.ready)
        assert await serves() == (200, 1, 0)
        file.write_text(file.read_text().replace(engine.url, other.url))
        assert (await logged("config_reloaded"))["changed"] == ["unsplit"]
        assert await serves() == (200, 1, 1)
        ca_file.unlink()  # The file itself does not change, so only the signal can reveal this.
        process.send_signal(signal.SIGHUP)
        assert "engine_ca_file" in (await logged("config_rejected"))["problem"]
        assert await serves() == (200, 1, 2)
    finally:
        process.terminate()
        assert await process.wait() == 0


async def test_a_replica_stays_ready_while_a_reload_adds_a_pool(redis, site):
    first, second = await site.engine("whole"), await site.engine("whole", model="other")
    pools = {"a": {"unsplit": [first.url]}}
    replica = await site.replica(pools=pools, redis_url=redis.url)
    reload = asyncio.create_task(
        replica.reload(pools=pools | {"b": {"unsplit": [second.url]}}, redis_url=redis.url)
    )
    while not reload.done():
        await asyncio.sleep(0)
        assert replica.app.clients.ready
    await reload


async def test_nothing_is_kept_of_an_endpoint_that_has_left(site):
    staying, leaving = await site.pair(), await site.pair()
    both = {"prefill": [staying[0].url, leaving[0].url], "decode": [staying[1].url, leaving[1].url]}
    in_turn = {"disaggregate": "always", "prefill_policy": "round_robin", "decode_policy": "round_robin"}
    replica = await site.replica(**both, **in_turn)
    leaving[1].inject("error", after_tokens=0, times=2)
    for number in range(6):
        await replica.chat(f"session {number}")
    (pool,) = (flow.pool for flow in replica.app.pools.flows.values())
    servers = [weakref.ref(pool.endpoints[each.url].server) for each in leaving]
    await replica.reload(prefill=[staying[0].url], decode=[staying[1].url], **in_turn)
    await until(lambda: len(pool.endpoints) == 2)
    await replica.chat()

    def are_freed():  # Their health checks may take a moment to end.
        gc.collect()
        return [server() for server in servers] == [None, None]

    await until(are_freed)
    metrics = (await replica.admin("GET", "/metrics")).raw.decode()
    assert not [each.url for each in leaving if f'"{each.url}"' in metrics]
