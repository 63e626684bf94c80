"""`make demo-real`: a chat with a small model, split by pdproxy over two real llama.cpp servers."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

import openai

from tests.real_engines import servers
from tests.real_engines.launches import MODEL
from tests.real_engines.proxy import serving
from tests.real_engines.servers import Server

OPENING = (
    "My dog is called Rex. He sleeps by the stove and hides from thunder. What is he afraid of?",
    "And what is my dog called?",
)
ANSWER_TOKENS = 40


def questions(url: str) -> Iterator[str]:
    for question in OPENING:
        print(f"\nYou: {question}")
        yield question
    if not sys.stdin.isatty():
        return
    print(f"\nYour turn. Any OpenAI client can also use {url}/v1, with the model {MODEL}. Ctrl-C stops.")
    with suppress(EOFError):
        while True:
            if question := input("\nYou: ").strip():
                yield question


def computed(server: Server) -> int:
    return int(server.metric("llamacpp:prompt_tokens_total"))


def answer(client: openai.OpenAI, messages: list[dict], prefill: Server, decode: Server) -> str:
    """Print the answer as it comes, and then which engine computed how much of the prompt."""
    before = computed(prefill), computed(decode)
    chunks = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = ""
    print("Model: ", end="", flush=True)
    for chunk in chunks:
        piece = "".join(choice.delta.content or "" for choice in chunk.choices)
        print(piece, end="", flush=True)
        text += piece
    usage = chunk.usage
    print(
        f"\n  [{usage.prompt_tokens} prompt tokens, {usage.prompt_tokens_details.cached_tokens} cached."
        f" Prefill computed {computed(prefill) - before[0]} and decode {computed(decode) - before[1]}.]"
    )
    return text


def chat() -> None:
    print("Starting two llama.cpp servers. The first run downloads them, and a 270 MB model.", flush=True)
    with servers.running("llamacpp-prefill", "llamacpp-decode") as (prefill, decode):
        endpoints = ("--prefill", prefill.url, "--decode", decode.url)
        with serving("--engine=llamacpp", "--disaggregate=always", "--log-level=error", *endpoints) as proxy:
            print(f"pdproxy is at {proxy.url}, and its status page at {proxy.admin_url}/")
            client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0)
            messages: list[dict] = []
            for question in questions(proxy.url):
                asked = [*messages, {"role": "user", "content": question}]
                try:
                    messages = [
                        *asked,
                        {"role": "assistant", "content": answer(client, asked, prefill, decode)},
                    ]
                except openai.BadRequestError as error:
                    print(f"{error.message}\nStarting a new conversation.")
                    messages = []


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # The servers would outlive a sudden exit.
        signal.signal(number, signal.default_int_handler)
    try:
        chat()
    except KeyboardInterrupt:
        print("\nStopped.")
    except (OSError, RuntimeError, subprocess.CalledProcessError, openai.APIError) as problem:
        print(f"\nmake demo-real: {problem}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
