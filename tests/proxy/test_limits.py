"""Past a limit a client gets a quick JSON refusal, and no engine hears of it."""

import asyncio
import gzip
import json
import sys
import tracemalloc

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.sizes import check_sizes
from pdproxy.engines.tokens import given_ids
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig

POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


def padded(size):
    raw = json.dumps(body_for(MESSAGES)).encode()
    return raw + b" " * (size - len(raw))


async def send(rig, raw, how):
    async def in_chunks():
        yield raw[:100]
        yield raw[100:]

    options = {
        "length": {"data": raw},
        "chunked": {"data": in_chunks()},
        "gzip": {"data": gzip.compress(raw), "headers": {"Content-Encoding": "gzip"}},
        "expect": {"data": raw, "expect100": True},
    }
    async with rig.http.post(rig.url + MESSAGES, **options[how]) as response:
        return response.status, await response.json()


@pytest.mark.parametrize("how", ["length", "chunked", "gzip", "expect"])
async def test_one_byte_over_the_body_limit_is_a_413(how):
    async with Rig(max_body_bytes=500_000) as rig:
        status, error = await send(rig, padded(500_001), how)
        assert (status, error["error"]["type"]) == (413, "request_too_large")
        assert not rig.prefill.requests
        assert (await send(rig, padded(500_000), how))[0] == 200


async def test_the_sum_of_open_bodies_is_bounded():
    async with Rig(max_buffered_bytes=150_000) as rig:
        hold = rig.decode.inject("hold")
        first = rig.start(MESSAGES, padded(100_000))
        await hold.reached.wait()
        refused = await rig.post(MESSAGES, padded(100_000))
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        hold.release.set()
        assert (await first).status == (await rig.post(MESSAGES, padded(100_000))).status == 200


async def test_too_many_fields_are_refused():
    async with Rig() as rig:
        answer = await rig.post(CHAT, body_for(CHAT) | {f"k{n}": 0 for n in range(2000)})
        assert (answer.status, "1024 fields" in answer.json["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "field", "item", "limit"),
    [
        (COMPLETIONS, "prompt", b'"a"', 2048),
        (COMPLETIONS, "prompt", b'"\\ud83d,"', 2048),
        (COMPLETIONS, "prompt", b"[1,2]", 2048),
        ("/generate", "input_ids", b"[1]", 2048),
        (CHAT, "input", b'"a"', 2048),
        (CHAT, "messages", b'{"content":[{}]}', 100_000),
        (RESPONSES, "input", b"{}", 100_000),
    ],
)
def test_a_list_is_refused_past_its_limit_without_being_taken_apart(path, field, item, limit):
    def body(count):
        return Body({field: b"[%b]" % b",".join([item] * count)})

    check_sizes(APIS[path], body(limit), generates=True)
    for too_long in (body(limit + 1), body(limit + 300_000)):
        tracemalloc.start()
        with pytest.raises(Refusal, match=f"at most {limit:,}"):
            check_sizes(APIS[path], too_long, generates=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 3_000_000 + 8 * too_long.size_bytes


@pytest.mark.parametrize("items", [[b"null", *[b"{}"] * 200_000], [b"0"] * 200_000], ids=["first", "all"])
def test_items_that_are_no_objects_do_not_hide_a_long_list_of_turns(items):
    with pytest.raises(Refusal, match="at most 100,000"):
        check_sizes(APIS[CHAT], Body({"messages": b"[%b]" % b",".join(items)}), generates=True)


async def test_no_depth_of_nesting_is_an_internal_error():
    async with Rig(max_attempts=1) as rig:
        for depth in range(sys.getrecursionlimit() - 80, sys.getrecursionlimit()):
            body = b'{"model":"sim","prompt":%b%b}' % (b"[" * depth, b"]" * depth)
            assert (await rig.post(COMPLETIONS, body)).status != 500  # An engine may fail on it.


@pytest.mark.parametrize("last", [b"1NaN", b"9" * 5000], ids=["no number", "too long"])
def test_token_ids_that_cannot_be_read_are_left_to_the_engine(last):
    assert given_ids(Body({"prompt": b"[1,%b]" % last}), "prompt") is None


async def test_too_many_prompts_or_answers_reach_no_engine():
    async with Rig() as rig:
        for path, body in (
            (COMPLETIONS, body_for(COMPLETIONS, ["a"] * 3000)),
            (COMPLETIONS, body_for(COMPLETIONS, ["a"] * 200, n=100)),
            ("/v1/embeddings", {"model": "sim", "input": ["a"] * 3000}),
        ):
            assert (await rig.post(path, body)).json["error"]["code"] == "too_many_items"
        assert not any(engine.requests for engine in rig.engines)
        assert (await rig.post(COMPLETIONS, body_for(COMPLETIONS, [97] * 3000))).status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", None),
        (b"POST /v1/completions HTTP/1.1\r\nHost:", None),
        (POST + b"Content-Length: 9\r\n\r\n{", 408),
        (
            POST + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\njunk",
            400,
        ),
        (b"GET /health HTTP/1.1\r\nHost: x\r\nBig: " + b"x" * 40_000 + b"\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: x\r\n" + b"A: b\r\n" * 200 + b"\r\n", 400),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
    ],
    ids=["nothing", "slow headers", "slow body", "bad gzip", "long header", "many headers", "not HTTP"],
)
async def test_slow_or_malformed_http_is_turned_away(sent, status):
    async with Rig(client_timeout_s=0.4) as rig:
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.app.port)
        writer.write(sent)
        got = await asyncio.wait_for(reader.read(10_000), 10)
        writer.close()
        if status is None:
            assert got == b""
        else:
            head, _, body = got.partition(b"\r\n\r\n")
            assert (int(head.split()[1]), bool(json.loads(body)["error"]["message"])) == (status, True)


async def test_an_event_over_the_limit_breaks_the_stream(monkeypatch):
    monkeypatch.setattr("pdproxy.apis.sse.MAX_EVENT_BYTES", 1000)
    async with Rig(resume=False) as rig:
        rig.decode.inject("eof", after_tokens=2, chunks=[b"data: " + b"x" * 2000])
        answer = await rig.post(CHAT, body_for(CHAT, stream=True))
        assert answer.events[-1]["error"]["code"] == "stream_broken"


@pytest.mark.parametrize(
    "fields",
    [
        {"model": ["x"]},
        {"max_tokens": 10**400},
        {"max_tokens": "inf"},
        {"n": {}},
        {"messages": 5},
        {"stream_options": 1},
    ],
)
async def test_values_of_the_wrong_type_are_the_engines_to_judge(fields):
    async with Rig() as rig:
        for engine in rig.engines:  # One that decode is sure to refuse gets no prefill.
            engine.inject("refuse", status=400)
        assert (await rig.post(CHAT, body_for(CHAT) | fields)).status == 400
        assert sum(len(engine.requests) for engine in rig.engines) == 1
