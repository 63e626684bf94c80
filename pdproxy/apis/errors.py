"""The error that ends a request, and how to tell that it is a context overflow."""

import re
from typing import NamedTuple

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
"""OpenAI's error code for a prompt that does not fit the model's context."""

# Each pattern must match at the start of the message, because a validation error may quote the prompt,
# and a coding agent's prompt may well hold one of these sentences.
_OVERFLOW_MESSAGES = tuple(
    re.compile(pattern.replace("#", r"\d{1,12}"), re.DOTALL)
    for pattern in (
        # SGLang, and vLLM before 0.32: the prompt fits, but not together with the requested output.
        r"(?:Requested token count exceeds[^.]*\. )?This model's maximum context length is (?P<limit>#)"
        r".{0,80} (?P<tokens>#) tokens from the input messages and (?P<output>#)",
        r"This model's maximum context length is (?P<limit>#) tokens\. However, you requested (?P<output>#) "
        r"output tokens and your prompt contains (?:at least )?(?P<tokens>#) input tokens",
        # vLLM, and pdproxy itself.
        r"(?:Requested token count exceeds[^.]*\. )?This model's maximum context length is (?P<limit>#)"
        r"(?:.{0,80}?contains (?:at least )?(?P<tokens>#) input tokens)?",
        r"The \w+ prompt \(length (?P<tokens>#)\).{0,80} maximum model length of (?P<limit>#)",
        r"The engine prompt length (?P<tokens>#) exceeds the max_model_len (?P<limit>#)",
        r"Input length \((?P<tokens>#)\) exceeds model's maximum context length \((?P<limit>#)",
        # SGLang.
        r"(?:Multimodal prompt is too long[^.]*\. )?Input length \((?P<tokens>#) tokens\) exceeds the "
        r"maximum allowed length \((?P<limit>#)",
        r"The input \((?P<tokens>#) tokens\) is longer than the model's context length \((?P<limit>#)",
        r"Multimodal prompt is too long",
        # TensorRT-LLM.
        r"The (?:sum of )?prompt length \((?P<tokens>#)[^)]*\).{0,120}should not exceed "
        r"max_(?:seq_len|num_tokens|input_len)(?: \((?P<limit>#))?",
        # llama.cpp.
        r"request \((?P<tokens>#) tokens\) exceeds the available context size \((?P<limit>#)",
        # Anthropic's wording, which pdproxy in another region uses on /v1/messages.
        r"prompt is too long(?:: (?P<tokens>#) tokens > (?P<limit>#))?",
        r"input length and `max_tokens` exceed context limit: (?P<tokens>#) \+ (?P<output>#) > (?P<limit>#)",
    )
)


class Overflow(NamedTuple):
    """A request that does not fit the model's context. All are in tokens; None means that nobody said."""

    tokens: int | None = None
    limit: int | None = None
    output: int | None = None
    """The output that was asked for, if the prompt alone would fit."""


def read_overflow(message: str) -> Overflow | None:
    """The overflow that an engine's error message reports, or None if it reports something else."""
    for pattern in _OVERFLOW_MESSAGES:
        if found := pattern.match(message):
            return Overflow(**{name: int(text) for name, text in found.groupdict().items() if text})
    return None


class Refusal(Exception):
    """Why a request gets no answer. The message is for the client, so it names nothing internal."""

    def __init__(
        self,
        status: int,
        reason: str,
        message: str,
        *,
        headers: dict[str, str] | None = None,
        engine_body: bytes | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        """A word from a fixed set: the error's `code`, and its label in logs and metrics."""
        self.message = message
        self.headers = headers or {}
        self.engine_body = engine_body
        """An engine's own error body, which the client gets in place of ours."""
        self.param = param
        """The field of the request that is at fault."""

    @property
    def overflow(self) -> Overflow | None:
        return read_overflow(self.message) if self.status == 400 else None

    @property
    def is_invalid(self) -> bool:
        """Whether the request itself is to blame."""
        return self.status in (400, 413, 422)

    @property
    def is_overload(self) -> bool:
        """Whether the same request should succeed after a wait."""
        return self.status in (429, 503)


def busy(status: int, reason: str, message: str, retry_after_s: int = 1) -> Refusal:
    return Refusal(status, reason, message, headers={"Retry-After": str(retry_after_s)})


def too_long(tokens: int, limit: int) -> Refusal:
    message = (
        f"This model's maximum context length is {limit} tokens. However, your prompt contains {tokens} "
        "input tokens, which leaves no room for an answer. Please reduce the length of the messages."
    )
    return Refusal(400, CONTEXT_LENGTH_EXCEEDED, message)
