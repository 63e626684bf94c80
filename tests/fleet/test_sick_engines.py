"""Engines that fail while /health answers, and requests that fail on sound engines."""

import asyncio

import pytest

from pdproxy.apis.body import Body
from pdproxy.fleet import health
from pdproxy.flow.redact import for_client
from pdsim.engine import expected_text
from tests.fleet import sick_fleet
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

BODY = body_for(CHAT)
RIGHT = expected_text(CHAT, BODY)
IN_TURN = {"prefill_policy": "round_robin", "decode_policy": "round_robin"}
ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
ROLES = pytest.mark.parametrize("role", ["prefill", "decode"])
IMAGE = "https://pictures.example/cat.png"
NO_IMAGE = {"error": {"message": f"Cannot fetch {IMAGE} through proxy-7.corp:3128 from 10.9.8.7"}}


@pytest.fixture(autouse=True)
def short_ejections(monkeypatch):
    monkeypatch.setattr(health, "FIRST_EJECTION_S", 0.1)
    monkeypatch.setattr(health, "LONGEST_EJECTION_S", 0.1)


def states(rig, engines):
    return [rig.state_of(each)["state"] for each in engines]


@pytest.mark.parametrize(
    ("engine", "role", "sickness"),
    [
        ("vllm", "decode", "busy"),
        ("vllm", "decode", "empty"),
        ("vllm", "prefill", "not_found"),
        ("vllm", "prefill", "garbage"),
        ("vllm", "decode", "bad_request"),
        ("sglang", "prefill", "bad_request"),
        ("sglang", "decode", "not_found"),
        ("sglang", "decode", "errors"),
        ("sglang", "prefill", "empty"),
        ("sglang", "prefill", "resets"),
    ],
)
async def test_an_engine_that_fails_fast_costs_no_request_and_comes_back(engine, role, sickness):
    run = await sick_fleet.run(engine, role, sickness, requests=80, clients=16, hang_timeout_s=4)
    assert (run.succeeded, run.others_ejected) == (80, 0)
    assert run.attempts_on_sick < 40


async def test_an_engine_that_refuses_only_some_sound_requests_costs_none_of_them():
    async with Rig("vllm", 2, 2, **IN_TURN) as rig:
        rig.prefill.inject("refuse", status=400, containing="tools", times=None)
        for _ in range(6):
            assert (await rig.post(CHAT, body_for(CHAT, "Use tools."))).status == 200
            assert (await rig.post(CHAT, BODY)).status == 200


@ENGINES
async def test_a_bad_request_is_tried_twice_and_counts_against_nobody(engine):
    async with Rig(engine, 3, 3) as rig:
        for each in rig.engines:
            each.inject("refuse", status=400, body={"error": "no such schema"}, containing="bad", times=None)
        for _ in range(12):
            answer = await rig.post(CHAT, body_for(CHAT, "A bad request."))
            assert (answer.status, answer.json) == (400, {"error": "no such schema"})
            assert len((await rig.report()).attempts) == 2
            assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert not rig.pool.monitor.ejections


async def test_two_chance_errors_do_not_make_a_request_look_at_fault():
    async with Rig("vllm", 3, 1, **IN_TURN) as rig:
        for each in rig.prefills[:2]:
            each.inject("refuse", containing="question", times=None)
        assert {(await rig.post(CHAT, body_for(CHAT, "question"))).status for _ in range(3)} == {200}


@ENGINES
async def test_when_every_decode_fails_all_show_it_and_the_first_to_recover_serves(engine, logged):
    async with Rig(engine, 2, 2, hang_timeout_s=4) as rig:
        for each in rig.decodes:
            each.sicken("errors")
        while states(rig, rig.decodes) != ["failing"] * 2:
            answer = await rig.post(CHAT, BODY)
            assert (answer.status, answer.json["error"]["code"]) == (502, "engine_failed")
        assert "status 500" in rig.state_of(rig.decode)["problem"]
        assert (await rig.get("/ready")).status == 503
        assert states(rig, rig.prefills) == ["up"] * 2
        assert not rig.app.state()["pools"][0]["avoided_pairs"]
        rig.decode.heal()
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        await until(lambda: states(rig, rig.decodes) == ["up", "ejected"])
        assert (await rig.get("/ready")).status == 200
    assert logged("endpoint_restored")[0]["endpoint"] == rig.decode.url


@pytest.mark.parametrize(
    ("engine", "roles"), [("vllm", ["prefills"]), ("vllm", ["decodes"]), ("sglang", ["prefills", "decodes"])]
)
async def test_a_request_that_fails_everywhere_ejects_nobody_and_its_client_learns_why(engine, roles):
    async with Rig(engine, 2, 2) as rig:
        for each in (each for role in roles for each in getattr(rig, role)):
            each.inject("refuse", body=NO_IMAGE, containing=IMAGE, times=None)
        for _ in range(6):
            answer = await rig.post(CHAT, body_for(CHAT, f"Describe {IMAGE}"))
            assert (answer.status, answer.headers["x-should-retry"]) == (502, "false")
            assert answer.json["error"]["message"].endswith(f"fetch {IMAGE} through [hidden] from [hidden]")
            assert len((await rig.report()).attempts) <= 3
        assert states(rig, rig.engines) == ["up"] * 4
        assert not rig.pool.monitor.ejections
        assert (await rig.get("/ready")).status == 200


async def test_a_burst_on_a_sick_engine_needs_no_retry_budget(monkeypatch):
    monkeypatch.setattr("pdproxy.flow.retry._BUDGET_LIMIT", 0)
    run = await sick_fleet.run("vllm", "prefill", "busy", requests=60, clients=60, hang_timeout_s=4)
    assert run.succeeded == 60


async def test_an_engine_that_fails_two_requests_in_three_is_ejected():
    async with Rig("vllm", 0, 0, wholes=2, **IN_TURN) as rig:
        for _ in range(50):
            rig.engines[0].inject("refuse", containing="question")
            rig.engines[0].inject("delay", containing="question")
            rig.engines[0].inject("refuse", containing="question")
        while not rig.pool.monitor.ejections:
            assert (await rig.post(CHAT, body_for(CHAT, "question"))).status == 200


async def test_an_engine_that_fails_only_the_probe_comes_back_after_a_trial():
    async with Rig(decodes=2, hang_timeout_s=0.2, **IN_TURN) as rig:
        rig.decode.sicken("errors")
        for state in ("ejected", "failing", "ejected"):
            while states(rig, [rig.decode]) != [state]:
                assert (await rig.post(CHAT, BODY)).text == RIGHT
        rig.decode.heal()
        rig.decode.inject("refuse", status=500, containing="Hello", times=None)
        await until(lambda: states(rig, [rig.decode]) == ["failing"])
        while states(rig, [rig.decode]) != ["up"]:
            assert (await rig.post(CHAT, BODY)).text == RIGHT


async def test_transfers_that_fail_everywhere_are_not_the_requests_fault():
    async with Rig("vllm", 2, 2) as rig:
        for each in rig.decodes:
            each.inject("error", containing="remote_block_ids", times=None)
        answer = await rig.post(CHAT, BODY)
        assert (answer.json["error"]["code"], answer.headers.get("x-should-retry")) == ("engine_failed", None)


async def test_two_sick_engines_do_not_make_a_request_look_at_fault():
    async with Rig("vllm", 1, 3, **IN_TURN) as rig:
        for each in rig.decodes[:2]:
            each.sicken("errors")
        assert {(await rig.post(CHAT, BODY)).text for _ in range(6)} == {RIGHT}


async def test_a_404_that_every_engine_gives_is_passed_on_after_one_more_try():
    async with Rig("vllm", 4, 1) as rig:
        for each in rig.prefills:
            each.inject("refuse", status=404, body={"error": "no such file"}, containing="gone", times=None)
        answer = await rig.post(CHAT, body_for(CHAT, "gone"))
        assert (answer.status, answer.json) == (404, {"error": "no such file"})
        assert sum(len(each.requests) for each in rig.prefills) == 2


async def test_no_more_than_half_are_ejected_on_their_peers_word(monkeypatch):
    monkeypatch.setattr(health, "FIRST_EJECTION_S", 60)
    monkeypatch.setattr(health, "LONGEST_EJECTION_S", 60)
    async with Rig("vllm", 4, 1, **IN_TURN) as rig:
        for each in rig.prefills[:3]:
            each.inject("refuse", status=503, containing="question", times=None)
        while "up" in states(rig, rig.prefills[:3]):
            assert (await rig.post(CHAT, body_for(CHAT, "question"))).status == 200
        rig.pool.refresh()  # Changes that come together share a refresh, which may still be due.
        assert sorted(states(rig, rig.prefills)) == ["ejected", "ejected", "failing", "up"]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "Cannot connect to host minio.storage.svc:9000 ssl:default",
            "Cannot connect to host [hidden] ssl:default",
        ),
        (
            "HTTPConnectionPool(host='p-0', port=8998): gone",
            "HTTPConnectionPool(host=[hidden], [hidden]): gone",
        ),
        ("peer [fd00::1:2]:5600 and fe80::1 left", "peer [hidden] and [hidden] left"),
        ("no file /models/llama/config.json.", "no file [hidden]"),
        (f"404, url='{IMAGE}' via http://10.0.0.1/x", f"404, url='{IMAGE}' via [hidden]"),
        (
            'Traceback (most recent call last):\n  File "x"\nValueError: a 1.5 MB image',
            "ValueError: a 1.5 MB image",
        ),
    ],
)
def test_an_engines_message_loses_its_addresses_but_not_the_clients_own(message, shown):
    assert for_client(message, Body({}).edited({"messages": [IMAGE]})) == shown


async def test_a_prefill_waits_until_its_bootstrap_port_is_known():
    async with Rig("sglang") as rig:
        rig.prefill.inject("refuse", path="/server_info", times=None)
        rig.pool.configure(rig.pool.settings.model_copy(update={"prefill": []}))
        await until(lambda: rig.prefill.url not in rig.pool.endpoints)
        endpoint = {"url": rig.prefill.url, "role": "prefill"}
        (await rig.http.post(rig.admin_url + "/admin/endpoints", json=endpoint)).close()
        await until(lambda: "/server_info" in (rig.state_of(rig.prefill)["problem"] or ""))
        assert not rig.state_of(rig.prefill)["healthy"]
        rig.prefill.heal()
        await until(lambda: rig.state_of(rig.prefill)["healthy"])
        assert (await rig.post(CHAT, BODY)).text == RIGHT


async def test_a_bug_in_reading_facts_is_logged_once_and_costs_no_endpoint(monkeypatch):
    logged = []
    monkeypatch.setattr("pdproxy.engines.vllm.Vllm.read_facts", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("pdproxy.fleet.facts.log.exception", lambda event, **_: logged.append(event))
    async with Rig(probe_interval_s=0.01) as rig:
        await until(lambda: sum(probe.path == "/metrics" for probe in rig.decode.probes) > 1)
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert logged == ["facts_unreadable"] * 2


@pytest.mark.parametrize("path", [CHAT, "/v1/messages/count_tokens"])
async def test_an_adapter_goes_only_to_its_holders_even_when_they_fail(path):
    async with Rig("vllm", 2, 2, probe_interval_s=0.01, outage_wait_s=0) as rig:
        holders, others = (rig.prefills[1], rig.decodes[1]), (rig.prefill, rig.decode)
        for each in holders:
            each.adapters.append("sql")
        await until(lambda: rig.pool.lacking.get("sql") == {each.url for each in others})
        body = body_for(CHAT, model="sql")
        assert {a.status for a in await asyncio.gather(*(rig.post(path, body) for _ in range(8)))} == {200}
        for each in holders:
            each.inject("refuse", status=503, path=path, times=None)
        assert (await rig.post(path, body)).status == 503
        assert not [request for each in others for request in each.requests if b'"sql"' in request.raw]


async def test_counters_that_were_not_found_for_a_while_are_read_again():
    async with Rig(probe_interval_s=0.01) as rig:
        counters = rig.pool.endpoints[rig.prefill.url].server.counters
        rig.prefill.inject("refuse", status=404, path="/metrics", times=None)
        await until(lambda: not counters.exist)
        rig.prefill.heal()
        await until(lambda: counters.exist)
        assert await counters.read()
