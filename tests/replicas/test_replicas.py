"""Real pdproxy processes on one real Redis behave as one router, whatever happens to any of them."""

import asyncio
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.replicas.processes import Fleet, chat, eventually, logged
from tests.support.redis import RedisServer, Relay

PATIENT = ("--redis-wait-s", "10")
"""On a busy test machine, a late verdict must not pass for an outage."""


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def fleet(redis_server):
    async with Fleet() as fleet:
        yield fleet


def streams(replica, name, count):
    return [replica.ask(chat(f"{name}{number} " * 100, stream=True)) for number in range(count)]


def served(engines, text):
    return [engine for engine in engines if any(text.encode() in request.raw for request in engine.requests)]


async def test_four_replicas_are_one_router_through_bursts_pauses_and_kills(fleet, redis_server):
    """One story, because starting the replicas and outwaiting a lease take most of its time."""
    await fleet.open(prefills=4, decodes=8)
    starting = (fleet.replica(redis_server.url, *PATIENT, reverse=number % 2) for number in range(4))
    steady, paused, killed, stopped = replicas = await asyncio.gather(*starting)
    for replica in replicas:
        await eventually(replica.ledger, ("connected", 4))

    # A burst spreads evenly, and every replica sees all of it.
    go_on = fleet.hold_decodes()
    bursts = [fleet.start(*streams(replica, name, 4)) for name, replica in zip("abcd", replicas, strict=True)]
    await eventually(fleet.decoding, [2] * 8)
    for replica in replicas:
        await eventually(replica.booked, 16)

    # The load of a killed or paused replica goes. The paused one books its streams again.
    killed.process.kill()
    paused.process.send_signal(signal.SIGSTOP)
    await eventually(steady.booked, 8)
    paused.process.send_signal(signal.SIGCONT)
    await eventually(steady.booked, 12)

    # A replica that is told to stop finishes its streams and leaves.
    stopped.process.terminate()
    go_on()
    assert [await bursts[number] for number in (0, 1, 3)] == [[None] * 4] * 3
    assert await stopped.process.wait() == 0
    await eventually(steady.ledger, ("connected", 2))

    # A session's first two requests, at two replicas at once, and its later turns meet on one endpoint.
    for session in map("session{}.".format, range(8)):
        for turn in range(2):
            pair = (each.ask(chat(f"{turn} {each.url} {session}"), session) for each in (steady, paused))
            await asyncio.gather(*pair)
        assert len(served(fleet.prefills, session)) == 1

    # Without a session, a prompt follows its cached prefix, which another replica put there.
    for topic in map("topic{}.".format, range(4)):
        await steady.ask(chat(topic * 2000))
        await eventually(paused.booked, 0)
        await paused.ask(chat(topic * 2000 + "and then?"))
        assert len(served(fleet.prefills, topic)) == 1
    await eventually(steady.booked, 0)


async def test_a_frozen_redis_costs_no_request(fleet, redis_server):
    await fleet.open(prefills=2, decodes=2)
    relay = await fleet.enter_async_context(Relay(redis_server.port))
    cut_off, watcher = await asyncio.gather(fleet.replica(relay.url), fleet.replica(redis_server.url))
    await eventually(cut_off.ledger, ("connected", 2))

    relay.freeze()
    for number in range(50):
        await cut_off.ask(chat(f"question {number}"), session=f"s{number % 5}")
    assert (await cut_off.ledger())[0] == "degraded"
    assert await cut_off.metric("pdproxy_ledger_degraded") == 1
    go_on = fleet.hold_decodes()
    held = fleet.start(*streams(cut_off, "a", 3))
    await eventually(partial(cut_off.booked, "decode"), 3)

    relay.thaw()
    await eventually(watcher.booked, 3)
    await eventually(partial(cut_off.metric, "pdproxy_ledger_degraded"), 0)
    go_on()
    assert await held == [None] * 3
    await eventually(watcher.booked, 0)


async def test_workers_share_a_port_and_one_metrics_page_and_are_restarted(fleet, redis_server):
    await fleet.open(prefills=1, decodes=2)
    proxy = await fleet.replica(redis_server.url, "--workers", "2")

    async def ever_listened():
        return len(logged(proxy.process, "listening"))

    await eventually(ever_listened, 2)
    await eventually(proxy.ledger, ("connected", 2))
    for number in range(20):
        await proxy.ask(chat(f"question {number}"))
    requests = partial(proxy.metric, "pdproxy_requests_total")
    await eventually(requests, 20)
    assert await proxy.metric("pdproxy_replicas") == 2

    os.kill(logged(proxy.process, "worker started")[0]["pid"], signal.SIGKILL)
    await eventually(ever_listened, 3)
    for number in range(10):
        await proxy.ask(chat(f"question {number}"))
    await eventually(requests, 30)
    proxy.process.terminate()
    assert await proxy.process.wait() == 0


def test_workers_without_redis_are_refused():
    flags = ["--prefill", "http://127.0.0.1:1", "--decode", "http://127.0.0.1:2", "--workers", "2"]
    result = subprocess.run(
        [sys.executable, "-m", "pdproxy", "serve", *flags], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "--redis-url" in result.stderr


async def test_a_restarted_worker_never_serves_on_the_config_of_the_start(fleet, redis_server, tmp_path):
    await fleet.open(prefills=1, decodes=1)
    (file := tmp_path / "pdproxy.yaml").write_text("api_keys: [the-revoked-key]")
    proxy = await fleet.replica(redis_server.url, "--workers", "2", "--config", file)

    async def count(event):
        return len(logged(proxy.process, event))

    async def status(key):
        async with fleet.http.get(proxy.url + "/v1/models", headers={"x-api-key": key}) as response:
            return response.status

    def kill_the_newest_worker():
        os.kill(logged(proxy.process, "worker started")[-1]["pid"], signal.SIGKILL)

    await eventually(partial(count, "listening"), 2)
    file.write_text("api_keys: [the-new-key]")
    await eventually(partial(count, "config_reloaded"), 2)
    kill_the_newest_worker()
    await eventually(partial(count, "listening"), 3)
    assert {await status("the-revoked-key") for _ in range(20)} == {401}

    file.write_text("api_keys: [the-new-key]\nworkerz: 2")
    await eventually(partial(count, "config_rejected"), 2)
    kill_the_newest_worker()

    async def was_refused():
        return any("workerz" in line["message"] for line in logged(proxy.process, "worker ended"))

    await eventually(was_refused, timeout_s=15)
    assert {await status("the-new-key") for _ in range(20)} == {200}
    file.write_text("api_keys: [the-new-key]")
    await eventually(partial(count, "listening"), 4)
