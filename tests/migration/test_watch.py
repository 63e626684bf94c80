"""In front of another router, pdproxy changes nothing and records no text."""

import asyncio
import gzip
import json

import aiohttp
import pytest

from pdproxy.config import ConfigError
from pdproxy.settings import Settings
from pdsim.workloads.traces import read_recording
from tests.observe.traffic import CHAT, chat, once, read
from tests.sim.legs import COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import until

SECRET = "The lighthouse keeper kept a diary. " * 200


class RawRouter:
    """Keeps the bytes of each request, and answers with the bytes that a test puts in `answer`."""

    def __init__(self):
        self.requests, self.answer, self.hung_up = [], asyncio.Queue(), asyncio.Event()

    async def start(self, site):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        site.callback(server.close)
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith((b"GET /v1/models ", b"GET /workers ")):
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        else:
            length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
            self.requests.append(head + await reader.readexactly(int(length or 0)))
            self._leaving = asyncio.ensure_future(reader.read())
            self._leaving.add_done_callback(lambda _: self.hung_up.set())
            while part := await self.answer.get():
                writer.write(part)
        writer.close()


async def connect(site, replica):
    reader, writer = await asyncio.open_connection("127.0.0.1", replica.app.port)
    site.callback(writer.close)
    return reader, writer


def parts(message):
    head, _, body = message.partition(b"\r\n\r\n")
    first, *headers = head.split(b"\r\n")
    return first, sorted(headers), body


ODD_BODY = b'{ "model":"x", "kv_transfer_params":{"a":1},"priority":-5, "messages" : [], "stream":true}'


@pytest.mark.parametrize(
    ("line", "encoding", "body"),
    [
        (b"POST /v1/chat/completions?a=%2F&b", b"identity", ODD_BODY),
        (b"POST /v1/messages", b"gzip", gzip.compress(ODD_BODY)),
        (b"POST /v1/responses", b"br", b"\x00\x01"),
        (b"POST /v1/completions", b"identity", b"not json"),
        (b"PUT /their/own%20route", b"identity", b"{}"),
        (b"DELETE /v1/responses/resp_1", b"identity", b"{}"),
    ],
)
@pytest.mark.parametrize("status", [b"200 OK", b"307 Elsewhere", b"429 Slow down"])
async def test_a_request_and_its_answer_pass_as_they_are(site, line, encoding, body, status):
    router = RawRouter()
    replica = await site.replica(old_router=await router.start(site))
    request = (
        b"%b HTTP/1.1\r\nHost: llm.example\r\nAuthorization: Bearer theirs\r\nx-session-id: s\r\n"
        b"X-Twice: 1\r\nX-Twice: 2\r\nContent-Encoding: %b\r\nContent-Length: %d\r\n\r\n%b"
        % (line, encoding, len(body), body)
    )
    answer = (
        b"HTTP/1.1 %b\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nLocation: /x\r\nContent-Encoding: gzip\r\n"
        b"Content-Length: 4\r\n\r\n\xff\x00ab" % status
    )
    reader, writer = await connect(site, replica)
    for part in (answer, b""):
        router.answer.put_nowait(part)
    writer.write(request)
    assert await reader.readexactly(len(answer)) == answer
    assert [parts(each) for each in router.requests] == [parts(request)]
    await until(lambda: replica.reports)
    assert (replica.reports[0].status, replica.app.state()["buffered_bytes"]) == (int(status[:3]), 0)


@pytest.mark.parametrize("who_leaves", ["client", "router"])
async def test_each_piece_passes_at_once_and_so_does_a_broken_connection(site, who_leaves):
    router = RawRouter()
    replica = await site.replica(old_router=await router.start(site), keep_alive_s=0.01)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    router.answer.put_nowait(head)
    async with site.http.post(replica.url + CHAT, json=chat()) as answer:
        for piece in (b": ping\n\n", b'data: {"choices":[{"delta":{"content":"a"', b"}}]}\n\ndata: junk\n\n"):
            router.answer.put_nowait(b"%x\r\n%b\r\n" % (len(piece), piece))
            assert await answer.content.readany() == piece
        if who_leaves == "router":
            router.answer.put_nowait(b"")
            with pytest.raises(aiohttp.ClientError):
                await answer.read()
    await router.hung_up.wait()
    router.answer.put_nowait(b"")
    await until(lambda: replica.reports)
    (report,) = replica.reports
    assert (report.outcome, report.events_sent) == (
        "client_closed" if who_leaves == "client" else "stream_broken",
        1,
    )


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_it_records_lengths_times_sessions_and_prefixes_and_keeps_the_old_routers_hits(
    site, tmp_path, path
):
    engines = [await site.engine(role) for role in ("prefill", "prefill", "decode")]
    old = await site.replica(
        prefill=[each.url for each in engines[:2]],
        decode=[engines[2].url],
        prefill_policy="session_hash",
        disaggregate="always",
    )
    watcher = await site.replica(old_router=old.url, record=tmp_path / "trace")
    for turn, stream in enumerate((True, False, True)):
        body = body_for(path, SECRET + "more " * 100 * turn, stream=stream)
        if stream and path in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        assert (await watcher.call("POST", path, body, {"x-session-id": "private-name"})).status == 200
    await until(lambda: len(watcher.reports) == 3)
    await watcher.stop()
    entries, served = read_recording(tmp_path / "trace"), [each for each in old.reports if each.route == path]
    assert len({each.session for each in served}) == len({each.session for each in entries} - {None}) == 1
    for entry, report in zip(entries, served, strict=True):
        assert (entry.input_tokens, entry.cached_tokens or 0, entry.output_tokens) == (
            report.usage.prompt,
            report.usage.cached,
            6,
        )
        assert (entry.ttft_s is not None, entry.model, entry.old_router) == (report.stream, "sim", {})
    assert entries[2].cached_tokens > 0.9 * entries[1].input_tokens
    assert entries[2].blocks.startswith(entries[0].blocks[:-8]) and len(entries[0].blocks) > 80
    assert not any(word in (tmp_path / "trace").read_text() for word in ("lighthouse", "private-name"))


async def test_a_stream_without_usage_gets_none_and_is_recorded_with_estimates(site, tmp_path):
    engine = await site.engine("whole")
    watcher = await site.replica(old_router=engine.url, record=tmp_path / "trace")
    answer = await watcher.call("POST", CHAT, body_for(CHAT, SECRET, stream=True))
    assert b"prompt_tokens" not in answer.raw and "stream_options" not in engine.requests[0].body
    await until(lambda: watcher.reports)
    await watcher.stop()
    entry = json.loads((tmp_path / "trace").read_text())
    assert entry["input_tokens"] == pytest.approx(len(SECRET) / 4, rel=0.1) and entry["cached_tokens"] is None
    assert entry["output_tokens"] in (5, 6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prices": {"*": {"input": 1, "output": 1}}}, "prices: "),
        ({"usage_file": "usage"}, "usage_file: "),
        ({"tenants": {"a": {"keys": ["a"], "models": ["small"]}}}, "tenants.a.models: "),
        ({"tenants": {"a": {"keys": ["a"], "models": []}}}, "tenants.a.models: "),
        ({"tenants": {"a": {"keys": ["a"], "tokens_per_minute": 9}}}, "tenants.a.tokens_per_minute: "),
        ({"tenants": {"a": {"keys": ["a"], "flex": True}}}, "tenants.a.flex: "),
        ({"tenants": {"a": {"keys": ["a"]}, "b": {"keys": ["b"]}}}, "prompts of a and b"),
    ],
)
def test_terms_that_its_requests_would_escape_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(old_router="http://127.0.0.1:1", **settings)
    Settings(unsplit=["http://127.0.0.1:1"], **settings)


async def test_keys_and_request_limits_hold_and_no_reload_brings_in_other_terms(site):
    engine = await site.engine("whole")
    tenants = {name: {"keys": [name], "requests_per_minute": 1, "cache_salt": False} for name in "ab"}
    watcher = await site.replica(old_router=engine.url, tenants=tenants)
    answers = [await watcher.call("POST", CHAT, chat(), {"x-api-key": key}) for key in "caab"]
    assert [each.status for each in answers] == [401, 200, 429, 200]
    moved = Settings(unsplit=[engine.url], tenants={"a": {"keys": ["a"], "models": ["small"]}})
    with pytest.raises(ConfigError, match="old_router: removing it needs a restart"):
        await watcher.app.reload(moved)


async def test_the_headline_is_green_without_engines_and_red_without_the_old_router(site):
    engine = await site.engine("whole")
    watcher = await site.replica(old_router=engine.url)
    assert (await read(watcher, "/admin/activity"))["headline"]["text"] == "Ready"
    assert b"pdproxy_pool_can_serve{" not in (await watcher.admin("GET", "/metrics")).raw
    await engine.kill()
    await once(
        watcher, "/admin/activity", lambda answer: answer["headline"]["text"] == "The old router is out"
    )
    answer = await watcher.post()
    assert (answer.status, answer.json["error"]["code"]) == (502, "old_router_failed")


async def test_a_router_that_is_named_as_an_unsplit_endpoint_gets_the_session_headers(site):
    engine = await site.engine("whole")
    await (await site.replica(unsplit=[engine.url])).chat("mine")
    assert engine.requests[0].headers["x-session-id"] == "mine"


async def test_a_decodes_claim_that_everything_was_cached_is_not_recorded_as_a_hit(site):
    router = RawRouter()
    replica = await site.replica(old_router=await router.start(site))
    for cached in (100, 99, 0, 99):
        usage = {
            "prompt_tokens": 100,
            "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        body = json.dumps({"choices": [{"message": {"content": "a"}}], "usage": usage}).encode()
        for part in (b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + body, b""):
            router.answer.put_nowait(part)
        assert (await replica.post()).raw == body
    await until(lambda: len(replica.reports) == 4)
    assert [each.found_tokens for each in replica.reports] == [None, None, 0, 99]
