"""A generation request as the engine understands it."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pdsim.engine import model, prompts
from pdsim.engine.prompts import Json, Template
from pdsim.engine.settings import Settings

APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/generate": "generate",
    "/inference/v1/generate": "token_ids",
}
MAX_CHOICES = 128
_LIMIT_FIELDS = {
    "chat": ("max_completion_tokens", "max_tokens"),
    "completions": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
    "generate": ("max_new_tokens",),
    "token_ids": ("max_tokens",),
}
_DEFAULT_LIMITS = {"completions": 16, "generate": 128}


class EngineError(Exception):
    """A refusal or failure, which the dialect words in its own shape."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param


@dataclass
class Choice:
    """One sample of one prompt, filled in as the engine works."""

    index: int
    prompt: bytes
    prompt_tokens: int
    kv: model.Kv = model.Kv(0, 0)  # noqa: RUF009 - immutable
    cached_tokens: int = 0
    host_tokens: int = 0
    """Those of the cached tokens that were loaded from host memory."""
    written_tokens: int = 0
    output_tokens: int = 0
    text: str = ""
    reasoning: str = ""
    finish: str | None = None
    weight_versions: list[Json] = field(default_factory=list)
    """The span of its output that each version of the weights wrote."""


@dataclass
class Call:
    api: str
    body: Json
    headers: Mapping[str, str]
    choices: list[Choice]
    samples: int
    max_tokens: int | None
    min_tokens: int
    ignore_eos: bool
    id: str = ""
    rank: int = 0
    adapter: str = ""
    # What the handshake adds to the top level of an unstreamed answer.
    handoff: Json = field(default_factory=dict)
    collected: bool = False
    most_offloaded: int | None = None
    """The most tokens of its prompt that may be copied to host memory."""

    @property
    def stream(self) -> bool:
        return self.flag("stream")

    def flag(self, name: str) -> bool:
        return is_true(self.body.get(name))

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices[:: self.samples])

    @property
    def output_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self.choices)

    @cached_property
    def tool(self) -> str | None:
        """The tool to call. The model calls one only when `tool_choice` forces it to."""
        tools, choice = self.body.get("tools"), self.body.get("tool_choice")
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if not tools or kind not in ("required", "any", "tool", "function"):
            return None
        named = choice if isinstance(choice, dict) and kind != "any" else tools[0]
        return str(named.get("function", named).get("name"))

    def ending(self, choice: Choice, settings: Settings) -> tuple[int, str]:
        """How many tokens the choice will get from the KV that it starts with, and its finish reason."""
        limit = max(1, settings.max_model_len - choice.prompt_tokens)
        limit = limit if self.max_tokens is None else min(limit, self.max_tokens)
        limit = min(limit, settings.most_output_tokens or limit)
        natural = max(settings.answer_tokens - choice.kv.answered_tokens, self.min_tokens)
        tokens, why = (limit, "length") if self.ignore_eos or natural >= limit else (natural, "stop")
        if stops := self.body.get("stop"):
            text, _ = model.write(choice.kv, tokens, weights=settings.weights)
            places = [text.find(str(stop)) for stop in (stops if isinstance(stops, list) else [stops])]
            if found := [at for at in places if at >= 0]:
                return max(1, min(found) // model.TOKEN_BYTES), "stop"
        return tokens, why


def is_true(value: Any) -> bool:
    """A flag as pydantic reads it."""
    return value.lower() in ("1", "t", "true", "y", "yes", "on") if isinstance(value, str) else bool(value)


def parse(api: str, body: Any, headers: Mapping[str, str], template: Template) -> Call:
    """Check the schema. Checks of values belong to the dialect."""
    try:
        sampling = (body.get("sampling_params") or {}) if api == "generate" else body
        sampling = body["sampling_params"] if api == "token_ids" else sampling
        _number(sampling, "temperature", float)
        limits = [_number(sampling, name, int) for name in _LIMIT_FIELDS[api]]
        limit = next((limit for limit in limits if limit is not None), _DEFAULT_LIMITS.get(api))
        if limit is None and api == "messages":
            raise KeyError("max_tokens")
        samples = 1 if api in ("responses", "messages") else _number(sampling, "n", int)
        samples = 1 if samples is None else samples
        rendered = prompts.render(api, body, template)
        if template.truncates and api in ("chat", "completions"):
            rendered = [_truncated(prompt, body) for prompt in rendered]
        if not 1 <= samples * len(rendered) <= MAX_CHOICES:
            raise ValueError(f"n times the number of prompts must be from 1 to {MAX_CHOICES}")
        repeated = [prompt for prompt in rendered for _ in range(samples)]
        choices = [Choice(i, prompt, model.count_tokens(prompt)) for i, prompt in enumerate(repeated)]
        least = _number(sampling, "min_tokens", int) if api in ("chat", "completions", "token_ids") else 0
        ignore_eos = api != "messages" and is_true(sampling.get("ignore_eos"))
    except KeyError as missing:
        raise EngineError(400, f"1 validation error: field {missing} is required") from None
    except (TypeError, ValueError, AttributeError, IndexError, struct.error) as problem:
        raise EngineError(400, f"1 validation error: {problem}") from None
    return Call(api, body, headers, choices, samples, limit, least or 0, ignore_eos)


def _number(fields: Json, name: str, kind: type) -> Any:
    try:
        return None if fields.get(name) is None else kind(float(fields[name]))
    except (TypeError, ValueError, OverflowError):
        raise EngineError(400, f"1 validation error: {name} should be a number", f"body.{name}") from None


def _truncated(prompt: bytes, body: Json) -> bytes:
    tokens = _number(body, "truncate_prompt_tokens", int)
    if tokens is None or tokens < 0:
        return prompt
    size = tokens * model.TOKEN_BYTES
    return prompt[:size] if body.get("truncation_side") == "right" else prompt[-size:]
