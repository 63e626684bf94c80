"""The client port as an HTTP/1.1 server, over a bare socket."""

import asyncio
import gc
import json
import random
import ssl
import weakref
from contextlib import asynccontextmanager

import httptools
import pytest
import trustme

from pdproxy.apis.errors import Refusal
from pdproxy.front import connection, parser
from pdproxy.front.listener import Listener
from pdproxy.front.settings import FrontSettings
from tests.sim.legs import CHAT, body_for
from tests.support.rig import Rig, until

GET = b"GET /last HTTP/1.1\r\n\r\n"
POST = b"POST / HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


async def echo(request, writer):
    """Answers with what it was sent. It leaves the body of /unread alone, and never answers /wait."""
    if request.path == "/wait":
        await asyncio.Future()
    try:
        body = b"" if request.path == "/unread" else await request.read()
    except Refusal as refusal:
        return writer.reply(refusal.status, b"null")
    seen = [request.method, request.path, dict(request.query), request.headers.getall("x-a", [])]
    return writer.reply(200, json.dumps([*seen, body.decode()]).encode())


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.answers, self._body = [], b""
        self._parser = httptools.HttpResponseParser(self)

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        self.answers.append((self._parser.get_status_code(), json.loads(self._body or "null")))
        self._body = b""

    async def read(self, count=float("inf")):
        """So many answers in all, or else those up to the connection's end."""
        async with asyncio.timeout(10):
            while len(self.answers) < count and (data := await self.reader.read(65536)):
                self._parser.feed_data(data)
        return self.answers

    async def statuses(self, count=float("inf")):
        return [status for status, _ in await self.read(count)]


@asynccontextmanager
async def connected(port, tls=None):
    client = Client(*await asyncio.open_connection("127.0.0.1", port, ssl=tls))
    try:
        yield client
    finally:
        client.writer.transport.abort()


@asynccontextmanager
async def listening(handle, timeout_s=60, tls=None):
    listener = Listener(handle, FrontSettings(port=0, client_timeout_s=timeout_s))
    try:
        yield await listener.start(tls)
    finally:
        await listener.close()


@asynccontextmanager
async def served(handle=echo, timeout_s=60):
    async with listening(handle, timeout_s) as port, connected(port) as client:
        yield client


def draw_request(rng):
    """Its bytes, and what `echo` should say of it."""
    body = "".join(rng.choices(["a", "é", "\r\n", "0", GET.decode()], k=rng.choice([0, 1, 40]))).encode()
    target, path, query = rng.choice(
        [
            ("/a%2Fb%20c?x=1%262&y", "/a/b c", {"x": "1&2", "y": ""}),
            ("http://host:1/a?x=+", "/a", {"x": " "}),
            ("/unread", "/unread", {}),
        ]
    )
    values = rng.choice([[], [""], ["é", "two words"]])
    head = f"POST {target} HTTP/1.1\r\n" + "".join(f"X-a:  {value} \r\n" for value in values)
    head += rng.choice(["", "", "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"])
    if rng.random() < 0.5:
        rest = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    else:
        chunks = (body[at : at + 7] for at in range(0, len(body), 7))
        rest = b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in chunks)
        rest += b"0\r\n" + rng.choice([b"", b"X-A: a trailer\r\n"]) + b"\r\n"
    return head.encode() + rest, ["POST", path, query, values, "" if path == "/unread" else body.decode()]


@pytest.mark.parametrize("seed", range(20))
async def test_requests_are_answered_in_order_however_their_bytes_are_cut(seed):
    rng = random.Random(seed)
    sent, expected = zip(*(draw_request(rng) for _ in range(12)), strict=True)
    rest = b"".join(sent)
    async with served() as client:
        while rest:
            size = rng.choice([1, 2, 9, 60, 500])
            client.writer.write(rest[:size])
            rest = rest[size:]
            await asyncio.sleep(0)
        assert await client.read(len(sent)) == [(200, each) for each in expected]


@pytest.mark.parametrize(
    "sent",
    [
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: -1\r\n\r\n",
        POST + b"Transfer-Encoding: gzip\r\n\r\n",
        POST + b"A : b\r\n\r\n",
        POST + b"A: b\nC: d\r\n\r\n",
        POST + b"A: " + b"x" * 1_000_000,
        POST + b"A: b\r\n" * (parser.MAX_HEADERS + 1) + b"\r\n",
        b"GET /" + b"x" * 40_000 + b" HTTP/1.1\r\n\r\n",
        b"GET /" + b"x" * 1_000_000,
        b"GET *@host/ HTTP/1.1\r\n\r\n",
        POST + b"A: b\r\n c\r\n\r\n",
        b"CONNECT host:1 HTTP/1.1\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
        CHUNKED + b"0\r\n" + b"A: b\r\n" * 200 + b"\r\n",
        CHUNKED + b"1;" + b"x" * 1_000_000,
    ],
    ids=lambda sent: repr(sent[:70]),
)
async def test_invalid_http_gets_a_400_after_the_earlier_answers_and_ends_the_connection(sent):
    async with served() as client:
        client.writer.write(GET + sent + GET)
        assert await client.statuses() == [200, 400]


async def test_the_largest_headers_that_are_allowed_are_served():
    line = b"X-A: " + b"x" * (parser.MAX_HEADER_BYTES - 3) + b"\r\n"
    async with served() as client:
        client.writer.write(POST + line * parser.MAX_HEADERS + b"\r\n")
        ((status, seen),) = await client.read(1)
        assert (status, len(seen[3])) == (200, parser.MAX_HEADERS)


async def test_pipelining_has_a_limit():
    async with served() as client:
        client.writer.write(GET * 1000)
        assert await client.statuses() == [200] * parser.MAX_PIPELINED + [400]


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.0\r\n\r\n", b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"])
async def test_nothing_is_served_after_a_request_that_closes_the_connection(sent):
    async with served() as client:
        client.writer.write(sent + GET)
        assert await client.statuses() == [200]


async def test_a_client_that_expects_a_100_gets_one_only_if_its_body_is_wanted():
    expect = b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    async with served() as client:
        client.writer.write(POST + expect)
        assert await client.statuses(1) == [100]
        client.writer.write(b"ab" + b"POST /unread HTTP/1.1\r\n" + expect)
        assert await client.statuses(3) == [100, 200, 200]


@pytest.mark.parametrize(("path", "statuses"), [(b"/unread", [200, 200]), (b"/", [413])])
async def test_a_client_can_finish_sending_a_body_that_is_not_read(path, statuses):
    async with served() as client:
        client.writer.write(b"POST %b HTTP/1.1\r\nContent-Length: 20000000\r\n\r\n" % path)
        client.writer.write(b"x" * 20_000_000 + GET)
        await asyncio.wait_for(client.writer.drain(), 10)
        assert await client.statuses(2) == statuses


async def test_a_body_is_read_only_as_it_is_taken_and_a_closing_listener_cancels_its_request(monkeypatch):
    monkeypatch.setattr("pdproxy.front.listener._LAST_ANSWERS_S", 0.01)
    requests = []

    async def keep(request, writer):
        requests.append(request)
        await echo(request, writer)

    async with served(keep) as client:
        client.writer.write(b"POST /wait HTTP/1.1\r\nContent-Length: 50000000\r\n\r\n" + b"x" * 50_000_000)
        await until(lambda: requests and not requests[0].transport.is_reading())
        assert sum(map(len, requests[0].chunks)) < 1_000_000


@pytest.mark.parametrize("sent", [GET, b"POST /unread HTTP/1.1\r\nContent-Length: 9\r\n\r\n", GET + POST])
async def test_a_connection_that_goes_quiet_is_closed(sent, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_S", 0.05)
    monkeypatch.setattr(connection, "LINGER_S", 0.05)
    async with served(timeout_s=0.4) as client:
        client.writer.write(sent)
        assert await client.statuses() == [200]


@pytest.fixture(params=["plain", "TLS"])
def tls(request):
    """The server's context and the client's."""
    if request.param == "plain":
        return None, None
    server, trusting = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    (authority := trustme.CA()).issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(trusting)
    return server, trusting


async def test_large_bodies_that_arrive_side_by_side_and_are_read_late_stay_whole(tls):
    async def echo_late(request, writer):
        await until(lambda: request.has_ended or not request.transport.is_reading())
        await echo(request, writer)

    async def send_twice(seed):
        body = random.Random(seed).randbytes(500_000).hex()
        async with connected(port, tls[1]) as client:
            client.writer.write((POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body.encode())) * 2)
            return [seen[-1] == body for _, seen in await client.read(2)]

    async with listening(echo_late, tls=tls[0]) as port:
        assert await asyncio.gather(*map(send_twice, range(4))) == [[True, True]] * 4


@pytest.mark.parametrize("reads", [True, False])
async def test_a_large_answer_counts_as_unread_until_its_client_takes_it_or_is_cut_off(tls, reads):
    answer, writers = b'"%b"' % (b"x" * 30_000_000), []

    async def reply(request, writer):
        writer.reply(200, answer)
        writers.append(writer)

    async with listening(reply, 60 if reads else 0.2, tls[0]) as port, connected(port, tls[1]) as client:
        client.writer.write(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n" if reads else GET)
        await until(lambda: writers)
        if reads:
            await client.reader.readexactly(10_000_000)
            assert writers[0].unread_bytes > 1_000_000
            assert (await client.reader.read()).endswith(answer[-19_000_000:])
        else:
            await until(writers[0].request.transport.is_closing)


async def test_a_closed_connection_is_freed_without_the_garbage_collector(tls):
    connections = weakref.WeakSet()

    async def note(request, writer):
        connections.add(request.transport.get_protocol())
        writer.reply(200, b"null")

    gc.disable()
    try:
        async with listening(note, tls=tls[0]) as port:
            async with connected(port, tls[1]) as client:
                client.writer.write(GET)
                assert await client.statuses(1) == [200] and connections
            await until(lambda: not connections)
    finally:
        gc.enable()


async def test_a_refusal_of_a_body_that_was_never_asked_for_ends_the_connection():
    async with Rig() as rig, connected(rig.app.port) as client:
        client.writer.write(POST + b"Expect: 100-continue\r\nContent-Length: 9\r\n\r\n")
        assert b"Connection: close" in await asyncio.wait_for(client.reader.read(), 5)


async def test_a_request_that_offers_http_2_is_served_with_its_body():
    body = json.dumps(body_for(CHAT)).encode()
    head = (
        f"POST {CHAT} HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    async with Rig() as rig, connected(rig.app.port) as client:
        client.writer.write((head.encode() + body) * 2)
        assert await client.statuses(2) == [200, 200]
