"""`pdsim demo`: pdproxy in front of four simulated engines, with a few conversations to watch."""

import argparse
import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp

from pdsim.engine import SimEngine
from pdsim.engine.dialects import DIALECTS
from pdsim.launch import LOOPBACK, PDPROXY, LaunchError, free_ports, running

CHAT = "/v1/chat/completions"
SYSTEM_PROMPT = "You are a coding agent. Read before you edit, and run the tests afterwards. " * 40
# Each conversation's name, and how many lines of a file it reads in each turn.
CONVERSATIONS = {
    "parser": (900, 60, 90),
    "billing": (700, 120, 40),
    "search": (400, 50, 70),
    "login": (300, 80, 30),
}
ROW = "{:<9} {:>4}  {:<10} {:<9} {:>13} {:>13} {:>11}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=DIALECTS, default="vllm", help="which engine to simulate")
    parser.add_argument("--port", type=int, default=8000, help="the client port; if busy, a free one")
    parser.add_argument("--admin-port", type=int, default=29000, help="the admin port; if busy, a free one")
    parser.add_argument("--speed", type=float, default=1.0, help="how many times faster the engines run")


def main(args: argparse.Namespace) -> int:
    try:
        asyncio.run(_until_stopped(args))
    except (LaunchError, aiohttp.ClientError, OverflowError, ValueError) as problem:
        print(f"pdsim demo: {problem}", file=sys.stderr)
        return 1
    print("\nStopped.")
    return 0


async def _until_stopped(args: argparse.Namespace) -> None:
    demo = asyncio.create_task(_demo(args))

    def stop() -> None:
        if not demo.cancelling():  # a second Ctrl-C must not cut the clean-up short
            demo.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await asyncio.wait([demo])
    if not demo.cancelled():
        demo.result()


async def _demo(args: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="pdsim-"))
        engines = {
            f"{role}-{number}": await stack.enter_async_context(
                SimEngine(
                    args.engine, role, speed=args.speed, answer_tokens=24, log_size=32, shared_dir=folder
                )
            )
            for role in ("prefill", "decode")
            for number in (1, 2)
        }
        port, admin_port = free_ports(args.port, args.admin_port)
        for wanted, taken in ((args.port, port), (args.admin_port, admin_port)):
            if wanted not in (0, taken):
                _say(f"Port {wanted} is busy; using {taken}.")
        url = f"http://{LOOPBACK}:{port}"
        command = [*PDPROXY, "serve", "--engine", args.engine, "--disaggregate", "always"]
        command += [
            "--port",
            str(port),
            "--admin-port",
            str(admin_port),
            *_endpoint_flags(engines),
        ]
        proxy = await stack.enter_async_context(running(command, f"{url}/ready"))
        _say(f"pdproxy is at {url}, in front of four simulated {args.engine} engines:")
        for name, engine in engines.items():
            _say(f"  {name:<10} {engine.url}")
        _say(
            "\n"
            + ROW.format(
                "session", "turn", "prefill", "decode", "prompt tokens", "cached tokens", "first token"
            )
        )
        async with aiohttp.ClientSession(url, raise_for_status=True) as client:
            await asyncio.gather(*(_converse(client, engines, name) for name in CONVERSATIONS))
        _say(_invitation(url, admin_port))
        raise LaunchError(f"pdproxy exited with status {await proxy.wait()}")


def _endpoint_flags(engines: dict[str, SimEngine]) -> list[str]:
    flags = []
    for engine in engines.values():
        flags += [f"--{engine.role}", engine.url]
        if engine.role == "prefill":
            flags.append(str(engine.bootstrap_port))
    return flags


async def _converse(client: aiohttp.ClientSession, engines: dict[str, SimEngine], name: str) -> None:
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    for turn, lines in enumerate(CONVERSATIONS[name], 1):
        source = "".join(f"{name}.py, part {turn}, line {line}: pass\n" for line in range(lines))
        messages.append({"role": "user", "content": source})
        text, usage, first_token_s = await _ask(client, name, messages)
        # Placement is read from the engines' side: the client sees none of it.
        prefill, decode = (
            label
            for label, engine in engines.items()
            if any(request.body.get("messages") == messages for request in engine.requests)
        )
        prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        _say(ROW.format(name, turn, prefill, decode, f"{prompt:,}", f"{cached:,}", f"{first_token_s:.2f} s"))
        messages.append({"role": "assistant", "content": text})


async def _ask(client: aiohttp.ClientSession, session: str, messages: list[Any]) -> tuple[str, Any, float]:
    body = {"model": "sim", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    clock = asyncio.get_running_loop().time
    text, usage, first_token_s, sent_at = "", None, 0.0, clock()
    async with client.post(CHAT, json=body, headers={"x-session-affinity": session}) as response:
        async for line in response.content:
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            usage = event.get("usage") or usage
            for choice in event.get("choices", ()):
                first_token_s = first_token_s if text else clock() - sent_at
                text += choice["delta"].get("content") or ""
    if usage is None:
        raise LaunchError(f"the answer in session {session} broke off")
    return text, usage, first_token_s


def _invitation(url: str, admin_port: int) -> str:
    body = json.dumps({"model": "sim", "stream": True, "messages": [{"role": "user", "content": "Hello"}]})
    return f"""
Each session stays on the prefill engine that holds its context, so later turns are mostly cached.
The answers are made-up words. Try it:

  curl -N {url}{CHAT} -H 'content-type: application/json' -d '{body}'

Status page: http://{LOOPBACK}:{admin_port}/
Press Ctrl-C to stop."""


def _say(text: str) -> None:
    print(text, flush=True)
