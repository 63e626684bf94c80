"""A bare client that performs each handshake by hand, and reads answers in any API."""

import asyncio
import json
import secrets
from dataclasses import dataclass

import aiohttp

from pdsim.engine import model

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)

TOKEN_IDS = "/inference/v1/generate"


def body_for(path, text="Name a river.", tokens=6, **more):
    if path == TOKEN_IDS:
        ids = model.to_ids(text.encode())
        return {"model": "sim", "token_ids": ids, "sampling_params": {"max_tokens": tokens}} | more
    messages = [{"role": "user", "content": text}]
    own = {
        CHAT: {"messages": messages, "max_tokens": tokens},
        COMPLETIONS: {"prompt": text, "max_tokens": tokens},
        RESPONSES: {"input": text, "max_output_tokens": tokens},
        MESSAGES: {"messages": messages, "max_tokens": tokens},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": tokens}},
    }
    return {"model": "sim"} | own[path] | more


def events_of(raw):
    return [json.loads(line[6:]) for line in raw.splitlines() if line.startswith(b"data: {")]


@dataclass
class Answer:
    status: int
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def events(self):
        return events_of(self.raw)

    @property
    def text(self):
        if self.raw.startswith(b"{"):
            return _whole_text(self.json)
        if "meta_info" in self.events[0]:
            return self.events[-1]["text"]
        return "".join(map(_delta_text, self.events))


def _whole_text(answer):
    if "choices" in answer:
        choice = answer["choices"][0]
        return choice["message"]["content"] if "message" in choice else _choice_text(choice)
    if "meta_info" in answer:
        return answer["text"]
    return (answer["output"][0] if "output" in answer else answer)["content"][0]["text"]


def _choice_text(choice):
    return choice.get("text") or (model.from_ids(ids).decode() if (ids := choice.get("token_ids")) else "")


def _delta_text(event):
    for choice in event.get("choices", ()):
        return _choice_text(choice) or choice.get("delta", {}).get("content") or ""
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", "")


async def post(engine, path, body, **options):
    async with aiohttp.request("POST", engine.url + path, json=body, **options) as response:
        return Answer(response.status, await response.read())


async def get(engine, path, **options):
    async with aiohttp.request("GET", engine.url + path, **options) as response:
        return Answer(response.status, await response.read())


async def prefill_params(prefill, path, body):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    leg = body | {limit: 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
    leg.pop("stream_options", None)
    return {"kv_transfer_params": (await post(prefill, path, leg)).json["kv_transfer_params"]}


def room(prefill, number=None):
    number = 1 + secrets.randbits(62) if number is None else number
    return {
        "bootstrap_host": prefill.host,
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": number,
    }


async def both_legs(dialect, prefill, decode, path, body):
    if dialect == "vllm":
        return await post(decode, path, body | await prefill_params(prefill, path, body))
    body = body | room(prefill)
    return (await asyncio.gather(post(prefill, path, body), post(decode, path, body)))[1]
