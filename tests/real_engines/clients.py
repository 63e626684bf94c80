"""Ask the same greedy question through each API with the official SDKs, and read the answer in one shape."""

import json
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from typing import NamedTuple

import anthropic
import openai

from tests.real_engines.launches import MODEL

TIMEOUT_S = 120
STORY = "My dog is called Rex. He sleeps by the stove, hides from thunder and steals one sock every morning."


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int

    def uncached(self) -> "Answer":
        return self._replace(cached_tokens=0)


def user(text: str) -> dict:
    return {"role": "user", "content": text}


def assistant(text: str) -> dict:
    return {"role": "assistant", "content": text}


def transcript(turns: list[dict]) -> str:
    """The conversation as plain text, in the form that the model was trained on."""
    lines = (f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in turns)
    return "".join(lines) + "<|im_start|>assistant\n"


def post(url: str, body: dict) -> tuple[int, str]:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Client:
    """Has a cache salt of its own, so it starts cold on engines that have served others."""

    def __init__(self, url: str, on_text: Callable[[str], None] = lambda piece: None) -> None:
        self.url = url
        self.on_text = on_text
        self.extra = {"cache_salt": uuid.uuid4().hex, "temperature": 0}
        options = {"api_key": "unused", "max_retries": 0, "timeout": TIMEOUT_S}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def ask(self, api: str, turns: list[dict], *, stream: bool = False, limit: int = 4) -> Answer:
        return getattr(self, f"_{api}")(turns, stream, limit)

    def _chat(self, turns, stream, limit):
        request = {
            "model": MODEL,
            "messages": turns,
            "max_completion_tokens": limit,
            "extra_body": self.extra,
        }
        create = self.openai.chat.completions.create
        if stream:
            return self._read_chunks(create, request, lambda choice: choice.delta.content)
        answer = create(**request)
        return _from_usage(answer.choices[0].message.content, answer.usage)

    def _completions(self, turns, stream, limit):
        request = {"model": MODEL, "prompt": transcript(turns), "max_tokens": limit, "extra_body": self.extra}
        create = self.openai.completions.create
        if stream:
            return self._read_chunks(create, request, lambda choice: choice.text)
        answer = create(**request)
        return _from_usage(answer.choices[0].text, answer.usage)

    def _read_chunks(self, create, request, text_of):
        text, chunks = "", []
        for chunk in create(**request, stream=True, stream_options={"include_usage": True}):
            chunks.append(chunk)
            text += "".join(self._heard(text_of(choice)) for choice in chunk.choices)
        assert len({chunk.id for chunk in chunks}) == 1
        assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
        return _from_usage(text, chunks[-1].usage)

    def _responses(self, turns, stream, limit):
        items = [{"type": "message"} | turn for turn in turns]  # llama.cpp wants the type spelled out
        request = {"model": MODEL, "input": items, "max_output_tokens": limit, "extra_body": self.extra}
        answer = self.openai.responses.create(**request, stream=stream)
        if stream:
            text = ""
            for event in answer:
                text += self._heard(event.delta) if event.type == "response.output_text.delta" else ""
            assert event.type in ("response.completed", "response.incomplete")
            answer = event.response
            assert answer.output_text == text
        usage = answer.usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        cached = usage.input_tokens_details.cached_tokens
        return Answer(answer.output_text, usage.input_tokens, usage.output_tokens, cached)

    def _messages(self, turns, stream, limit):
        request = {"model": MODEL, "messages": turns, "max_tokens": limit, "extra_body": self.extra}
        if stream:
            with self.anthropic.messages.stream(**request) as events:
                for piece in events.text_stream:
                    self._heard(piece)
                answer = events.get_final_message()
        else:
            answer = self.anthropic.messages.create(**request)
        usage = answer.usage
        cached = usage.cache_read_input_tokens or 0
        prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        return Answer("".join(block.text for block in answer.content), prompt, usage.output_tokens, cached)

    def _generate(self, turns, stream, limit):
        sampling = {"temperature": 0, "max_new_tokens": limit}
        body = {
            "text": transcript(turns),
            "sampling_params": sampling,
            "cache_salt": self.extra["cache_salt"],
        }
        status, text = post(f"{self.url}/generate", body | {"stream": stream})
        assert status == 200, text
        if stream:
            *_, text, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
            assert done == "[DONE]"
        answer = json.loads(text)
        counts = answer["meta_info"]
        return Answer(
            answer["text"], counts["prompt_tokens"], counts["completion_tokens"], counts["cached_tokens"]
        )

    def _heard(self, piece: str | None) -> str:
        if piece:
            self.on_text(piece)
        return piece or ""


def _from_usage(text, usage) -> Answer:
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return Answer(
        text, usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens
    )
