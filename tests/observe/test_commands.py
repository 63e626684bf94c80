"""`pdproxy status`, `drain` and `explain`, each against replicas that the test has started."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from pdproxy.cli import main
from pdproxy.commands import drain
from tests.observe.traffic import CHAT, chat, once, read, two_replicas
from tests.replicas.processes import Fleet
from tests.support.redis import RedisServer
from tests.support.rig import until


@pytest.fixture
def pdproxy(capsys, monkeypatch):
    monkeypatch.setattr(drain, "POLL_S", 0.02)

    async def run(replica, *words):
        """With no replica, the words must say where to find one."""
        port = ["--admin-port", str(replica.app.admin_port)] if replica else []
        capsys.readouterr()
        status = await asyncio.to_thread(main, [*words, *port])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(autouse=True)
def quiet_replicas(monkeypatch):
    """The replicas share this process, and must not log into the commands' output."""
    monkeypatch.setattr("structlog.PrintLogger.msg", lambda *_: None)
    for level in ("debug", "info", "warning", "error"):
        monkeypatch.setattr(f"structlog.PrintLogger.{level}", lambda *_: None)


async def test_status_shows_the_fleet_and_exits_1_when_it_is_red(site, shared, pdproxy):
    first, second, prefill, decode = await two_replicas(site, **shared)
    await second.call("POST", CHAT, chat())
    shown = await pdproxy(first, "status")
    assert (shown.status, shown.out.splitlines()[0]) == (0, "Ready (2 replicas, Redis connected)")
    assert "1 request, 0 failed" in shown.out
    assert "0 waiting for cache room" in shown.out
    assert [prefill.url, "prefill", "up"] in [line.split()[:3] for line in shown.out.splitlines()]
    await decode.kill()
    await first.using(prefill)
    shown = await pdproxy(first, "status", "--json")
    status = json.loads(shown.out)
    assert (shown.status, status["headline"]["level"], status["summary"]["requests"]) == (1, "bad", 1)


async def test_explain_tells_each_attempt_of_a_request_that_another_replica_served(site, shared, pdproxy):
    first, second, _, decode = await two_replicas(site, **shared)
    decode.inject("reset", after_tokens=0, path=CHAT)
    await second.call("POST", CHAT, chat(), {"x-request-id": "order 7/ü&x", "x-session-id": "cart"})
    shown = await pdproxy(first, "explain", "order 7/ü&x")
    assert (shown.status, shown.out.split(" in ")[0]) == (0, "Request order 7/ü&x: 200 ok")
    assert f"{decode.url} dropped the connection" in shown.out
    assert "Attempt 2 (answer)" in shown.out
    assert "order 7/ü&x" in (await pdproxy(first, "explain", "cart")).out
    (request,) = json.loads((await pdproxy(first, "explain", "order 7/ü&x", "--json")).out)["requests"]
    assert [attempt["outcome"] for attempt in request["attempts"]] == ["dropped", "ok"]
    shown = await pdproxy(first, "explain", "order")
    assert (shown.status, shown.out) == (1, "")
    assert "remembers 1 request" in shown.err


async def test_what_a_client_sent_cannot_command_the_terminal(site, pdproxy):
    replica = await site.replica(unsplit=[(await site.engine("whole")).url])
    await replica.call("GET", "/%1B[2J", headers={"x-request-id": "odd"})
    shown = await pdproxy(replica, "explain", "odd")
    assert "GET /\\x1b[2J" in shown.out


async def test_drain_waits_for_a_stream_on_another_replica_and_can_be_undone(site, shared, pdproxy):
    first, second, prefill, *decodes = await two_replicas(site, decodes=2, **shared)
    assert (await pdproxy(first, "drain", decodes[1].url, "--wait")).status == 0
    finish = await second.held_stream(decodes[0])
    assert (await pdproxy(first, "drain", decodes[1].url, "--undo")).status == 0
    busy = decodes[0].url.removeprefix("http://") + "/"
    shown = await pdproxy(first, "drain", busy, "--wait", "--timeout", "0.1", "--json")
    assert (shown.status, json.loads(shown.out)["idle"]) == (1, False)
    waiting = asyncio.ensure_future(pdproxy(first, "drain", busy, "--wait"))
    await second.using(prefill, decodes[1])
    for _ in range(4):  # Each waits for the other replica's next report, as the command does.
        await read(first, "/admin/activity")
    assert not waiting.done()
    await finish()
    shown = await waiting
    assert (shown.status, shown.out) == (0, f"{decodes[0].url} is idle, and can be stopped.\n")
    assert "it has 1 open request" in shown.err


async def test_a_killed_replica_is_explained_and_does_not_hold_up_a_drain(site, shared, pdproxy):
    async with Fleet() as fleet:
        await fleet.open(1, 2)
        mortal = await fleet.replica(shared["redis_url"], "--redis-prefix", shared["redis_prefix"])
        engines = {"prefill": [fleet.prefills[0].url], "decode": [each.url for each in fleet.decodes]}
        steady = await site.replica(**engines, **shared)
        fleet.hold_decodes()
        await fleet.http.post(mortal.url + CHAT, json=chat(), headers={"x-request-id": "cut-off"})
        await once(steady, "/admin/activity", lambda seen: seen["open"])
        mortal.process.kill()
        shown = await pdproxy(steady, "drain", fleet.decodes[0].url, "--wait")
        assert (shown.status, "is silent. If it still runs" in shown.err) == (0, True)
        assert "Request cut-off: replica_silent in" in (await pdproxy(steady, "explain", "cut-off")).out
        shown = await pdproxy(steady, "status")
        assert shown.out.startswith("A replica is silent (1 replica,") and "  silent  " in shown.out


async def test_a_prefill_is_not_idle_until_decode_has_its_kv(site, pdproxy):
    prefill, decode = await site.pair()
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url], disaggregate="always")
    hold = decode.inject("hold", path=CHAT)
    request = asyncio.ensure_future(replica.chat(stream=True))
    await until(hold.reached.is_set)
    words = "drain", prefill.url, "--force", "--wait", "--timeout", "0"
    assert (await pdproxy(replica, *words)).status == 1
    hold.release.set()
    await request
    assert (await pdproxy(replica, *words)).status == 0


async def test_it_is_not_idle_either_if_newer_requests_fill_the_list(site, pdproxy, monkeypatch):
    monkeypatch.setattr("pdproxy.observe.fleet_view.SHOWN_REQUESTS", 1)
    prefill, decode = await site.pair()
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url], disaggregate="always")
    hold = decode.inject("hold", path=CHAT)
    request = asyncio.ensure_future(replica.chat(stream=True))
    await until(hold.reached.is_set)
    finish = await replica.held_stream(decode)
    assert (await pdproxy(replica, "drain", prefill.url, "--force", "--wait", "--timeout", "0")).status == 1
    hold.release.set()
    await asyncio.gather(request, finish())


async def test_a_roles_last_usable_endpoint_is_drained_only_by_force(site, pdproxy):
    engines = [await site.engine("whole") for _ in range(2)]
    replica = await site.replica(unsplit=[each.url for each in engines])
    await engines[1].kill()
    await replica.using(engines[0])
    shown = await pdproxy(replica, "drain", engines[0].url)
    assert (shown.status, replica.usable) == (1, {engines[0].url})
    assert "last usable unsplit endpoint" in shown.err
    assert (await pdproxy(replica, "drain", engines[1].url)).err == ""
    shown = await pdproxy(replica, "drain", engines[0].url, "--force", "--json")
    assert (shown.status, len(json.loads(shown.out)["warnings"]), replica.usable) == (0, 1, set())


@pytest.mark.parametrize(("typed", "status"), [("Y\n", 0), ("\n", 1)])
async def test_at_a_terminal_it_asks_before_draining_the_last_endpoint(
    site, pdproxy, monkeypatch, typed, status
):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: typed))
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url])
    assert (await pdproxy(replica, "drain", engine.url)).status == status == len(replica.usable)


async def test_drain_does_not_call_an_endpoint_idle_while_redis_is_away(site, pdproxy):
    with RedisServer() as redis:
        first, _, _, decode, _ = await two_replicas(site, decodes=2, redis_url=redis.url)
    await until(lambda: first.app.ledgers.degraded)
    shown = await pdproxy(first, "drain", decode.url, "--wait", "--timeout", "0")
    assert shown.status == 1
    assert "Redis does not answer" in shown.out


async def test_the_proxy_is_found_through_its_config_and_mistakes_are_named(
    site, pdproxy, tmp_path, monkeypatch
):
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url], admin_token="sesame")
    file = tmp_path / "pdproxy.yaml"
    file.write_text(f"Admin-Port: {replica.app.admin_port}\nadmin_token: sesame\nttft_targt: 2")
    assert (await pdproxy(None, "status", "--config", str(file))).status == 0
    assert "token is missing or wrong" in (await pdproxy(replica, "status")).err
    monkeypatch.setenv("PDPROXY_ADMIN_TOKEN", "sesame")
    file.write_text("oops: [")
    assert (await pdproxy(replica, "status", "--config", str(file))).status == 0
    for words, message in (
        (("status", "--admin-url", replica.url), "Is it the client port?"),
        (("drain", replica.url, "--admin-port", str(replica.app.admin_port)), "No pool has that endpoint"),
    ):
        shown = await pdproxy(None, *words)
        assert (shown.status, message in shown.err) == (2, True), shown.err
    await replica.stop()
    assert "no answer from" in (await pdproxy(replica, "status")).err


async def test_a_replica_of_an_earlier_release_is_named_as_such(site, pdproxy, monkeypatch):
    monkeypatch.setattr("pdproxy.observe.fleet_view.verdict", lambda *_: {"headline": {}, "problems": []})
    engine = await site.engine("whole")
    replica = await site.replica(unsplit=[engine.url])
    for words in (("status",), ("drain", engine.url, "--force", "--wait")):
        shown = await pdproxy(replica, *words)
        assert (shown.status, "pdproxy 0.3 or later" in shown.err) == (2, True)
