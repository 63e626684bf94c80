"""The proof that an engine can continue a broken stream from its text. No I/O.

A continuation asks the engine for the rest of an answer, with the text so far added to the prompt. That is
right only if the engine then sees exactly the tokens that it had when the stream broke. Many do not: a
renderer may close the turn, a template may rewrite it, and a parser may have hidden tokens from us.
Each check here raises NotProven unless the engine's own token ids rule such a thing out.
"""

from enum import StrEnum
from typing import Any, NamedTuple

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.body import Body
from pdproxy.apis.events import OPENING, TEXT
from pdproxy.apis.rawjson import loads
from pdproxy.apis.splice import Transcript

# A field that is not listed here may make the next token depend on more than the tokens so far, as a grammar
# or a penalty does, or may hide output. So it rules out a continuation unless it has its neutral value.
_HARMLESS_FIELDS = frozenset(
    {
        # These shape the prompt, whose token ids are compared.
        *("model", "messages", "prompt", "tools", "documents", "add_special_tokens"),
        *("chat_template", "chat_template_kwargs", "mm_processor_kwargs", "lora_path", "verbosity"),
        *("reasoning", "reasoning_effort", "thinking", "enable_thinking"),
        # These treat every token alike, wherever in the answer it comes.
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "stop_token_ids"),
        *("logprobs", "top_logprobs", "skip_special_tokens", "separate_reasoning", "parallel_tool_calls"),
        # These have no effect on the tokens, apart from the limit, which is lowered to what is left.
        *("max_tokens", "max_completion_tokens", "stream", "stream_options"),
        *("user", "metadata", "client_metadata", "safety_identifier", "store", "service_tier", "priority"),
        *("cache_salt", "extra_key", "prompt_cache_key", "prompt_cache_retention", "session_id", "usage"),
    }
)
_UNSET = (b"false", b"0", b"0.0", b"[]", b"{}", b'""')
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("include_reasoning", "stream_reasoning", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    "seed": (),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


class Reason(StrEnum):
    """Why a broken stream was not continued, or not resumed at all. docs/failures.md explains each."""

    TURNED_OFF = "turned_off"
    SEVERAL_CHOICES = "several_choices"
    TOO_LONG = "too_long"
    UNSUPPORTED = "unsupported"
    NOT_PLAIN_TEXT = "not_plain_text"
    REQUEST_FIELD = "request_field"
    NO_TOKEN_IDS = "no_token_ids"
    HIDDEN_TOKENS = "hidden_tokens"
    UNCOUNTED = "uncounted"
    SERVER_DEFAULTS = "server_defaults"
    PROMPT_DIFFERS = "prompt_differs"
    LIMIT_REACHED = "limit_reached"
    DIVERGED = "diverged"
    ENGINES_FAILED = "engines_failed"
    REGION_LOST = "region_lost"


class NotProven(Exception):
    def __init__(self, reason: Reason, field: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field
        """The request's field that is the cause."""


class Probe(NamedTuple):
    """What a request for one token shows of its prompt."""

    prompt_ids: list[int]
    shows_text: bool
    """The token came as plain text. It did not if it was reasoning, a special token or a parser's marker."""
    stops: bool
    """The token ended the answer."""


def plain_text(body: Body, transcript: Transcript) -> str:
    """The answer so far, provided that it is all plain text and that the request allows a continuation."""
    channels = transcript.read()
    if channels.keys() - {OPENING} != {TEXT}:
        raise NotProven(Reason.NOT_PLAIN_TEXT)
    if (field := field_in_the_way(body)) is not None:
        raise NotProven(Reason.REQUEST_FIELD, field)
    return channels[TEXT]


def field_in_the_way(body: Body) -> str | None:
    """A field of the request that rules out a continuation."""
    for key in body.fields:
        if key not in _HARMLESS_FIELDS and not _is_neutral(body, key):
            return key
    return None


def _is_neutral(body: Body, field: str) -> bool:
    if body.raw(field) is None:
        return True
    if field in _NEUTRAL_VALUES:
        return body.get(field) in _NEUTRAL_VALUES[field]
    return body.raw(field) in _UNSET


PROBE_FIELDS = {"temperature": 0, "return_token_ids": True}
"""What makes vLLM and SGLang give the likeliest token, and the ids of the prompt that they really used.
Their /tokenize routes will not do: they ignore some of the fields that shape a prompt."""


def read_probe(raw: bytes) -> Probe:
    try:
        answer = loads(raw)
        choice = answer["choices"][0]
        text = choice["message"].get("content") if "message" in choice else choice["text"]
        ids = choice.get("prompt_token_ids") or answer["prompt_token_ids"]
        probe = Probe(ids, bool(text), choice["finish_reason"] == "stop")
    except SHAPE_ERRORS:
        raise NotProven(Reason.NO_TOKEN_IDS) from None
    if not (probe.prompt_ids and isinstance(probe.prompt_ids, list)):
        raise NotProven(Reason.NO_TOKEN_IDS)
    return probe


def check_nothing_hidden(text_ids: list[int], generated: int) -> None:
    """The text must account for every token that the engine had generated.

    It does not if a special token or reasoning was left out of it, or if the model spelled it with other
    tokens than the tokenizer does.
    """
    if generated != len(text_ids):
        raise NotProven(Reason.HIDDEN_TOKENS)


def check_continued_prompt(original: Probe, continued: Probe, text_ids: list[int]) -> None:
    if continued.prompt_ids != original.prompt_ids + text_ids:
        raise NotProven(Reason.PROMPT_DIFFERS)
    if not (continued.shows_text or continued.stops):  # A parser takes the rest for reasoning.
        raise NotProven(Reason.HIDDEN_TOKENS)
