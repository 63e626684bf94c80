"""A cheap client that checks every answer."""

import asyncio
import itertools
import json
import random
import re
import time

import httptools

STAMP = re.compile(rb'"@(\d+)"')
WORDS = [
    "def",
    "return",
    "self",
    "import",
    "value",
    "the",
    "error",
    "index",
    '"path"',
    "if",
    "None",
    "\n   ",
    "{}",
    "é",
]
_serial = itertools.count()


class Conversation:
    """Requests of about `size` bytes that share all but their last message."""

    def __init__(self, name, size):
        self.name, rng = name, random.Random(name)
        count = 100 if size > 100_000 else 2
        text = " ".join(rng.choices(WORDS, k=min(size // count, 4000))) * (1 + size // count // 10_000)
        room = (size - 200) // count - 50
        cut = len(text) * room // len(json.dumps(text))
        turns = [
            {"role": ("user", "assistant")[n % 2], "content": f"{name} {n} {text[:cut]}"}
            for n in range(count)
        ]
        self._start = json.dumps({"model": "bench", "messages": turns})[:-2].encode()

    def request(self, tokens=1, pause_ms=0):
        tag = f"{self.name}-{next(_serial)}"
        end = f', {{"role": "user", "content": "{tag}"}}], "stream": true, '
        end += '"stream_options": {"include_usage": true}, '
        end += f'"max_tokens": {tokens}, "user": "{tag}/{tokens}/{pause_ms}"}}'
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
        head += f"x-session-id: {self.name}\r\nContent-Length: {len(self._start) + len(end)}\r\n\r\n"
        return tag.encode(), tokens, b"".join((head.encode(), self._start, end.encode()))


class Connection(asyncio.Protocol):
    delays_s = None
    """While this is a list, each timed token's delay is added to it."""
    tokens = 0

    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.done = None

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport = transport

    def ask(self, request):
        """A future of the time to the first token. `flowing` resolves at that token."""
        self.tag, self.expected, raw = request
        loop = asyncio.get_running_loop()
        self.done, self.flowing, self.parts = loop.create_future(), loop.create_future(), []
        self.sent_at = time.monotonic()
        self.transport.write(raw)
        return self.done

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, data):
        self.parts.append(data)
        if not self.flowing.done():
            if self.tag in data:
                self.flowing.set_result(time.monotonic() - self.sent_at)
            return
        for stamp in STAMP.findall(data):
            Connection.tokens += 1
            if Connection.delays_s is not None:
                Connection.delays_s.append(time.monotonic() - int(stamp) / 1e6)

    def on_message_complete(self):
        body = b"".join(self.parts)
        right = (
            self.tag in body and body.count(b'"@') == self.expected - 1 and body.rstrip().endswith(b"[DONE]")
        )
        if self.parser.get_status_code() == 200 and right and b'"cached_tokens"' in body:
            self.done.set_result(
                self.flowing.result() if self.flowing.done() else time.monotonic() - self.sent_at
            )
        else:
            self.fail(f"wrong answer, status {self.parser.get_status_code()}: {body[-300:]!r}")

    def connection_lost(self, error):
        if self.done is not None and not self.done.done():
            self.fail("the router closed the connection")

    def fail(self, problem):
        self.done.set_exception(RuntimeError(problem))
        self.flowing.cancel()

    def hang_up(self):
        if self.done is not None and not self.done.cancel():
            self.done.result()
        self.transport.abort()
