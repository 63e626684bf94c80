"""Events reach the client whole, at once, and no faster than it reads."""

import asyncio
import json

import pytest

from pdproxy.flow.attempts import concurrent
from tests.sim.legs import CHAT, body_for, events_of
from tests.support.rig import Rig, until
from tests.support.wire import DONE, chunk, usage_chunk

STREAM = body_for(CHAT, stream=True, stream_options={"include_usage": True})


async def test_a_stream_cut_into_single_bytes_gives_the_same_events():
    wire = chunk("你好") + chunk("🙂") + chunk(finish="stop") + usage_chunk() + DONE
    async with Rig(disaggregate="always") as rig:
        rig.prefill.inject("misreport", prompt_tokens=1000, times=None)
        rig.decode.inject("raw", status=200, chunks=[wire])
        whole = await rig.post(CHAT, STREAM)
        rig.decode.inject("raw", status=200, chunks=[wire[at : at + 1] for at in range(len(wire))])
        assert (await rig.post(CHAT, STREAM)).raw == whole.raw
        assert (whole.text, whole.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
            "你好🙂",
            0,
        )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_line_of_four_megabytes_is_delivered(engine):
    text = "x" * 4 * 1024 * 1024
    wire = chunk(text) + chunk(finish="stop") + usage_chunk() + DONE
    async with Rig(engine) as rig:
        if engine == "vllm":
            rig.prefill.inject("misreport", prompt_tokens=1000)
        else:
            answer = {"choices": [{"message": {"content": text}}], "usage": {"prompt_tokens": 1000}}
            rig.prefill.inject(
                "raw", status=200, content_type="application/json", chunks=[json.dumps(answer)]
            )
        rig.decode.inject(
            "raw", status=200, chunks=[wire[at : at + 16384] for at in range(0, len(wire), 16384)]
        )
        answer = await rig.post(CHAT, STREAM)
        assert answer.text == text
        assert answer.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_tokens_arrive_while_the_engine_still_works(engine):
    async with Rig(engine) as rig:
        hold = rig.decode.inject("hold", after_tokens=3)
        async with rig.http.post(rig.url + CHAT, json=STREAM) as response:
            assert response.content_type == "text/event-stream"
            assert b'"role"' in await response.content.readuntil(b"\n\n")
            assert events_of(await response.content.readuntil(b"\n\n"))[0]["choices"][0]["delta"]["content"]
            hold.release.set()
            assert (await response.read()).endswith(DONE)


@pytest.mark.parametrize("late", ["answer", "error", "never"])
async def test_only_usage_waits_for_a_late_concurrent_prefill(late, monkeypatch):
    async with Rig("sglang") as rig:
        monkeypatch.setattr(concurrent, "LATE_PREFILL_S", 0.05 if late == "never" else 30)
        counts = {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 256}}}
        reply = {"error": {"message": "transfer failed"}} if late == "error" else counts
        pieces = [" "] * (1000 if late == "never" else 10) + [json.dumps(reply)]
        rig.prefill.inject("raw", status=200, content_type="application/json", chunks=pieces, seconds=0.05)
        rig.decode.inject("raw", status=200, chunks=[chunk("a"), chunk("b", "stop"), usage_chunk(), DONE])
        async with rig.http.post(rig.url + CHAT, json=STREAM) as response:
            await response.content.readuntil(b'"b"')
            assert late == "never" or rig.prefill.open_requests
            await response.content.readuntil(b"\n\n")
            (last,) = events_of(await response.read())
        if late == "error":
            assert last["error"]["code"] == "stream_broken"
        else:
            assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == (256 if late == "answer" else 0)


@pytest.mark.parametrize("after", [b'"a"', b'"b"'], ids=["in mid-answer", "after the last token"])
async def test_a_concurrent_prefill_that_hangs_once_decode_has_its_kv_costs_only_its_counts(
    after, monkeypatch
):
    monkeypatch.setattr(concurrent, "LATE_PREFILL_S", 600)
    async with Rig("sglang") as rig:
        rig.prefill.inject("stall")
        chunks = [chunk("a"), chunk("b", "stop"), usage_chunk(), DONE]
        rig.decode.inject("raw", status=200, chunks=chunks, seconds=0.1)
        async with rig.http.post(rig.url + CHAT, json=STREAM) as response:
            await response.content.readuntil(after)
            (call,) = rig.pool.endpoints[rig.prefill.url].progress.calls
            call.caller.leave(rig.prefill.url)
            assert (await response.read()).endswith(DONE)
        report = await rig.report()
        assert (report.outcome, report.retries, report.anomalies) == ("ok", [], ["prefill_answer_lost"])
        assert report.charge.estimated


async def test_headers_wait_for_the_first_token_and_then_keep_alives_flow():
    async with Rig(keep_alive_s=0.05) as rig:
        hold = rig.prefill.inject("hold")
        async with rig.http.post(rig.url + CHAT, json=STREAM) as response:
            assert await response.content.readexactly(28) == b": keep-alive\n\n" * 2
            hold.release.set()
            assert (await response.read()).endswith(DONE)
        rig.prefill.inject("delay", seconds=0.3)
        rig.decode.inject("refuse", status=400, body={"error": {"message": "too hot"}})
        late = await rig.post(CHAT, STREAM)
        assert (late.status, late.events[0]["error"]["message"]) == (200, "too hot")


async def raw_request(rig, body, version="1.1"):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.app.port)
    raw = json.dumps(body).encode()
    writer.write(
        f"POST {CHAT} HTTP/{version}\r\nHost: x\r\nContent-Length: {len(raw)}\r\n\r\n".encode() + raw
    )
    return reader, writer


async def test_a_slow_reader_slows_the_engine_and_is_not_taken_for_its_silence():
    chunks = [chunk("x" * 100_000)] * 400 + [chunk(finish="stop"), DONE]
    async with Rig(silence_timeout_s=0.4) as rig:
        rig.decode.inject("raw", status=200, chunks=chunks)
        reader, writer = await raw_request(rig, STREAM, "1.0")
        await until(lambda: rig.decode.open_requests)
        await asyncio.sleep(1)
        assert rig.decode.open_requests == 1
        raw = await reader.read()
        writer.close()
        assert raw.count(b'xxx"}') == 400
        assert raw.endswith(DONE)


async def test_a_client_that_stops_reading_is_dropped():
    async with Rig(client_timeout_s=0.2) as rig:
        rig.decode.inject("raw", status=200, chunks=[chunk("x" * 100_000)] * 400)
        _, writer = await raw_request(rig, STREAM)
        assert (await rig.report()).outcome == "client_closed"
        writer.close()
