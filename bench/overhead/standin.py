"""Engines that cost almost nothing, so that only the router is measured. They speak vLLM's handshake.

A request's `user` field is its script: "tag/tokens/milliseconds between tokens". If the tag starts
with "ids", prefill returns the prompt's token ids when it is asked to, as vLLM does on chat.
"""

import asyncio
import json
import re
import sys
import time
from functools import cache, partial

import httptools
import uvloop

SCRIPT = re.compile(rb'"user": ?"([\w-]+)/(\d+)/(\d+)"')
MODELS = {"object": "list", "data": [{"id": "bench", "object": "model", "owned_by": "vllm", "root": "bench"}]}
PARAMS = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[[1,2,3]],'
    b'"remote_engine_id":"stand-in","remote_request_id":"r","remote_host":"127.0.0.1","remote_port":5600,'
    b'"tp_size":1,"remote_prefill_cached_tokens":%d}'
)
USAGE = (
    b'{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":%d}}'
)
PREFILLED = (
    b'{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"bench","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"A"},"finish_reason":"length"}],"usage":%b,'
    b'"prompt_token_ids":%b,"kv_transfer_params":%b}'
)
HEAD = (
    b'data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1798176512,"model":"bench","choices":'
)
CHOICE = HEAD + b'[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":%b,"token_ids":null}]}\n\n'
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@cache
def token_ids(count):
    return json.dumps([number * 7919 % 50_000 for number in range(count)], separators=(",", ":")).encode()


def framed(event):
    return b"%x\r\n%b\r\n" % (len(event), event)


class Engine(asyncio.Protocol):
    def __init__(self, role, seen):
        self.role, self.seen = role, seen
        self.parser = httptools.HttpRequestParser(self)
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # A rival tries gRPC first.
            self.transport.close()

    def on_url(self, url):
        self.url, self.parts = url, []

    def on_body(self, data):
        self.parts.append(data)

    def on_message_complete(self):
        body, self.parts = b"".join(self.parts), []
        if not body:
            known = {b"/health": b"", b"/v1/models": json.dumps(MODELS).encode()}
            return self.reply(200 if self.url in known else 404, known.get(self.url, b"{}"))
        script = SCRIPT.match(body, body.rfind(b'"user":'))
        tag, prompt = script[1], body.rfind(b'"role":') // 4
        if self.role == "prefill":
            session = tag.partition(b"-")[0]
            cached = max(0, prompt - 100) if session in self.seen else 0
            self.seen.add(session)
            wants_ids = tag.startswith(b"ids") and b'"return_token_ids":true' in body[-1024:]
            usage, ids = USAGE % (prompt, prompt + 1, 1, cached), token_ids(prompt) if wants_ids else b"null"
            return self.reply(200, PREFILLED % (usage, ids, PARAMS % cached))
        if self.role == "decode" and body.rfind(b'"stand-in"') < 0:
            return self.reply(400, b'{"error":"decode was called without the transfer params"}')
        opening = framed(CHOICE % (b'"role":"assistant","content":""', b"null"))
        self.transport.write(STREAM_HEAD + opening + framed(CHOICE % (b'"content":"%b"' % tag, b"null")))
        self.generate(prompt, int(script[2]), 1, int(script[3]) / 1000)
        return None

    def generate(self, prompt, tokens, sent, pause_s):
        """Each later token is the time at which it was sent."""
        if self.transport.is_closing():
            return
        if sent > 1:
            self.transport.write(framed(CHOICE % (b'"content":"@%d"' % (time.monotonic() * 1e6), b"null")))
        if sent < tokens:
            self.loop.call_later(pause_s, self.generate, prompt, tokens, sent + 1, pause_s)
            return
        usage = HEAD + b'[],"usage":%b}\n\n' % (USAGE % (prompt, prompt + tokens, tokens, prompt))
        ending = (CHOICE % (b'"content":""', b'"length"'), usage, b"data: [DONE]\n\n", b"")
        self.transport.write(b"".join(map(framed, ending)))

    def reply(self, status, body):
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (status, len(body)) + body)


async def main(roles):
    """Prints a port for each role."""
    loop, ports = asyncio.get_running_loop(), []
    for role in roles:
        server = await loop.create_server(partial(Engine, role, set()), "127.0.0.1", 0, backlog=16384)
        ports.append(server.sockets[0].getsockname()[1])
    print(*ports, flush=True)
    await loop.run_in_executor(None, sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:]))
