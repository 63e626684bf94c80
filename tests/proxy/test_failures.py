"""When a leg fails: the other is closed, a retry is safe, and no failure looks like success."""

import asyncio

import pytest

from pdproxy.flow import retry
from pdsim.engine import expected_text
from tests.sim.legs import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until
from tests.support.wire import DONE, chunk

ENGINES = pytest.mark.parametrize("engine", ["vllm", "sglang"])
STREAMS = pytest.mark.parametrize("stream", [False, True])
BODY = body_for(CHAT)
RIGHT = expected_text(CHAT, BODY)
REFUSAL = {"error": {"message": "no", "code": 400}}
IN_ORDER = {"prefill_policy": "round_robin", "decode_policy": "round_robin"}


@STREAMS
@pytest.mark.parametrize("after_tokens", [None, 0])
async def test_a_concurrent_prefills_refusal_closes_decode(stream, after_tokens):
    async with Rig("sglang") as rig:
        rig.decode.inject("stall", after_tokens=after_tokens)
        rig.prefill.inject(
            "raw", status=400, content_type="application/json", chunks=["{", '"a":1}'], seconds=0.05
        )
        answer = await rig.post(CHAT, BODY | {"stream": stream})
        assert (answer.status, answer.json, len(rig.prefill.requests)) == (400, {"a": 1}, 1)


@STREAMS
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_4xx_is_passed_on_and_not_retried(stream, role):
    async with Rig() as rig:
        getattr(rig, role).inject("refuse", status=400, body=REFUSAL)
        answer = await rig.post(CHAT, BODY | {"stream": stream})
        assert (answer.status, answer.json, answer.headers["content-type"]) == (
            400,
            REFUSAL,
            "application/json",
        )
        assert (len(rig.prefill.requests), len(rig.decode.requests)) == (1, role == "decode")


@ENGINES
@STREAMS
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "reset"},
        {"kind": "refuse", "status": 503},
        {"kind": "error", "after_tokens": 0},
        {"kind": "abort"},
    ],
    ids=lambda fault: fault["kind"],
)
async def test_a_failure_before_the_first_token_is_retried_unseen(engine, stream, role, fault):
    async with Rig(engine) as rig:
        getattr(rig, role).inject(**fault)
        answer = await rig.post(CHAT, BODY | {"stream": stream})
        assert (answer.status, answer.text, answer.raw.count(b'"role"')) == (200, RIGHT, 1)
        assert len((await rig.report()).retries) == 1
        assert not rig.prefill.counters["stale_reads"] and not rig.decode.counters["stale_reads"]
        ids = [
            [r.body.get("bootstrap_room") or r.headers["x-request-id"] for r in e.requests]
            for e in rig.engines
        ]
        assert ids[0][-1] == ids[1][-1]
        assert len(set(ids[0])) == len(ids[0])


@ENGINES
@pytest.mark.parametrize("decodes", [1, 2])
async def test_a_decode_that_always_resets_is_left_for_another_or_gives_a_502(engine, decodes):
    async with Rig(engine, decodes=decodes, max_attempts=2, **IN_ORDER) as rig:
        rig.decode.inject("reset", times=None)
        statuses = {(await rig.post(CHAT, BODY)).status for _ in range(decodes)}
        assert statuses == {200 if decodes == 2 else 502}
        assert rig.decode.requests
        assert rig.state_of(rig.prefill)["healthy"]


async def test_an_error_names_no_address_and_nothing_that_the_engine_said():
    async with Rig() as rig:
        rig.decode.inject("refuse", times=None, status=500, body={"error": {"message": "room 5 at 10.9.8.7"}})
        answer = await rig.post(CHAT, BODY)
        assert answer.status == 502
        assert b"10.9" not in answer.raw and b"127.0" not in answer.raw


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "reset", "after_tokens": 3, "chunks": [chunk("half")[:30]]},
        {"kind": "eof", "after_tokens": 3},
        {"kind": "error", "after_tokens": 3},
        {"kind": "abort", "after_tokens": 3},
        {"kind": "stall", "after_tokens": 3},
        {"kind": "reset", "after_tokens": 3, "chunks": [chunk(finish="stop")]},
        {"kind": "eof", "after_tokens": 3, "chunks": [b"data: {oops\n\n", DONE]},
    ],
)
async def test_a_dead_stream_is_not_dressed_up_as_a_finished_one(fault):
    async with Rig(resume=False, silence_timeout_s=0.4) as rig:
        rig.decode.inject(**fault)
        answer = await rig.post(CHAT, BODY | {"stream": True})
        assert answer.text == expected_text(CHAT, body_for(CHAT, tokens=3))
        assert answer.events[-1]["error"]["code"] == "stream_broken"
        assert DONE not in answer.raw
        assert not any(choice["finish_reason"] for event in answer.events[:-1] for choice in event["choices"])


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_streams_that_end_without_done_are_complete(path):
    async with Rig() as rig:
        answer = await rig.post(path, body_for(path, stream=True))
        assert answer.events[-1]["type"] in ("response.completed", "response.incomplete", "message_stop")
        assert (await rig.report()).outcome == "ok"


@pytest.mark.parametrize(("engine", "fallback"), [("vllm", True), ("vllm", False), ("sglang", True)])
async def test_without_a_prefill_decode_serves_alone_visibly_or_not_at_all(engine, fallback):
    async with Rig(engine, decode_fallback=fallback, outage_wait_s=0.2) as rig:
        await rig.prefill.kill()
        answer = await rig.post(CHAT, BODY)
        if engine == "vllm" and fallback:
            assert answer.text == RIGHT
            assert await rig.metric("pdproxy_placements_total", mode="fallback") == 1
        else:
            assert (answer.status, answer.headers["retry-after"]) == (503, "2")
            assert (await rig.get("/ready")).status == 503


async def test_a_prefill_that_offers_no_kv_is_counted():
    async with Rig() as rig:
        rig.prefill.inject("null_params")
        assert (await rig.post(CHAT, BODY)).text == RIGHT
        assert "kv_transfer_params" not in rig.decode.requests[0].body
        assert await rig.metric("pdproxy_anomalies_total", kind="no_handoff") == 1


async def test_with_no_decode_prefill_is_never_called_and_a_short_outage_is_waited_out():
    async with Rig() as rig:
        await rig.decode.kill()
        await until(lambda: not rig.state_of(rig.decode)["healthy"])
        request = rig.start(CHAT, BODY)
        await until(lambda: rig.app.state()["queued_requests"])
        assert not rig.prefill.requests
        await rig.decode.restart()
        assert (await request).text == RIGHT


async def lose_decode_during_prefill(rig):
    """Returns the request, and the hold that keeps it in prefill."""
    hold = rig.prefill.inject("hold")
    request = rig.start(CHAT, BODY)
    await hold.reached.wait()
    (chosen,) = [each for each in rig.decodes if rig.state_of(each)["inflight_requests"]]
    await chosen.kill()
    return request, hold


@pytest.mark.parametrize("lease_s", [30, 0])
async def test_params_that_no_decode_saw_go_to_another_unless_their_lease_is_short(lease_s):
    async with Rig(decodes=2, probe_interval_s=60) as rig:
        request, hold = await lose_decode_during_prefill(rig)
        rig.pool.handshake.lease_s = lease_s
        hold.release.set()
        if not lease_s:
            assert (await request).status == 502
            assert all(r.body["model"] != "sim" for each in rig.decodes for r in each.requests)
        else:
            assert (await request).text == RIGHT
            assert len(rig.prefill.requests) == 1


async def test_they_do_so_even_if_their_prefill_has_left_the_pool_meanwhile():
    async with Rig(decodes=2, probe_interval_s=60) as rig:
        request, hold = await lose_decode_during_prefill(rig)
        await rig.app.reload(rig.app.settings.model_copy(update={"prefill": [], "start_empty": True}))
        hold.release.set()
        assert (await request).text == RIGHT
        assert rig.prefill.url not in rig.pool.endpoints and rig.prefill.counters["collected"] == 1


async def test_kv_that_no_decode_will_fetch_is_freed_early():
    async with Rig(max_attempts=1) as rig:
        rig.pool.handshake.lease_s = 0
        await rig.post(CHAT, BODY)
        await until(lambda: rig.prefill.counters["released"] == len(rig.prefill.requests))
        assert not rig.prefill.pinned
        assert "kv_released" in (await rig.report()).anomalies


@ENGINES
async def test_a_request_that_saw_two_engines_die_is_not_sent_to_a_third(engine):
    async with Rig(engine, decodes=3) as rig:
        for each in rig.decodes:
            each.inject("stall")
        request, alive = rig.start(CHAT, BODY), list(rig.decodes)
        for _ in range(2):
            await until(lambda: any(each.open_requests for each in alive))
            (victim,) = [each for each in alive if each.open_requests]
            alive.remove(victim)
            await victim.kill()
        answer = await request
        assert (answer.status, answer.json["error"]["code"]) == (502, "engines_died")
        assert not alive[0].requests


async def test_retries_stop_when_their_budget_is_spent_but_a_death_needs_none(monkeypatch):
    monkeypatch.setattr(retry, "_BUDGET_LIMIT", 1)
    async with Rig(decodes=2) as rig:
        rig.prefill.inject("refuse", status=503, times=2)
        answer = await rig.post(CHAT, BODY)
        assert (answer.status, answer.headers["retry-after"], len(rig.prefill.requests)) == (503, "1", 2)
        rig.decode.inject("stall", times=None)
        requests = [rig.start(CHAT, body_for(CHAT, f"{n}")) for n in range(8)]
        await until(lambda: rig.decode.open_requests > 1)
        await rig.decode.kill()
        assert {answer.status for answer in await asyncio.gather(*requests)} == {200}


@ENGINES
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_stream_whose_first_token_never_comes_is_retried(engine, role):
    async with Rig(engine, first_token_timeout_s=1) as rig:
        getattr(rig, role).inject("stall")
        assert (await rig.post(CHAT, BODY | {"stream": True})).text == RIGHT
        assert (await rig.report()).retries[0] == "timeout"


async def test_an_unstreamed_decode_has_only_a_total_deadline():
    async with Rig(first_token_timeout_s=0.5, silence_timeout_s=0.01, request_timeout_s=1.5) as rig:
        rig.decode.inject("delay", seconds=0.6)
        assert (await rig.post(CHAT, BODY)).status == 200
        rig.decode.inject("stall")
        assert (await rig.post(CHAT, BODY)).status == 504


async def test_a_connection_closed_as_it_is_reused_costs_one_retry_and_no_blame():
    async with Rig() as rig:
        for _ in range(5):
            await rig.post(CHAT, BODY)
            rig.prefill.inject("drop")
            assert (await rig.post(CHAT, BODY)).text == RIGHT
            assert len((await rig.report()).retries) == 1
        assert rig.state_of(rig.prefill)["healthy"]


async def test_connections_are_reused_until_they_have_been_idle_too_long(monkeypatch):
    async with Rig() as rig:
        for _ in range(2):
            await rig.post(CHAT, BODY)
        monkeypatch.setattr("pdproxy.upstream.origin.IDLE_S", 0)
        await rig.post(CHAT, BODY)
        first, second, third = (request.peer_port for request in rig.decode.requests)
        assert first == second != third
