"""What the rest of pdproxy may ask of a client API."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from pdproxy.apis import sse
from pdproxy.apis.body import NO_EDITS, Body, Edits
from pdproxy.apis.errors import CONTEXT_LENGTH_EXCEEDED, Refusal
from pdproxy.apis.events import Event, Json, Stamp
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import MAX_COUNT, Usage

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")


class Api(ABC):
    """The defaults are those of OpenAI's chat and completions."""

    name: str
    path: str
    prompt_fields: tuple[str, ...]
    """In the order in which chat templates render them."""
    limit_fields: tuple[str, ...] = ("max_tokens",)
    """The first that is set counts. The last is known to every engine."""
    sampling_field: str | None = None
    """The object that holds the limit and the other sampling settings, if the body itself does not."""
    turns_field: str | None = None
    """The list of a conversation's turns."""
    has_choices = False
    """A request may ask for `n` answers."""
    is_for_trainers = False
    """Its clients abort answers on purpose, and want what there is. Its events are not taken apart."""

    prompt_key, output_key = "prompt_tokens", "completion_tokens"
    details_key, written_key = "prompt_tokens_details", "created_cache_tokens"

    # The request

    def check(self, body: Body) -> None:  # noqa: B027
        """Raise a Refusal for a request that no pool can serve."""

    def sampling(self, body: Body) -> Body:
        return body if self.sampling_field is None else body.child(self.sampling_field)

    def limit(self, body: Body) -> int | None:
        sampling = self.sampling(body)
        for field in filter(sampling.raw, self.limit_fields):
            if (limit := sampling.integer(field)) is not None:
                return limit
        return None

    def with_sampling(self, body: Body, edits: Edits, more: Edits = NO_EDITS) -> Body:
        """`more` are edits of the body itself, which are made in the same copy."""
        if self.sampling_field is not None:
            edits = {self.sampling_field: self.sampling(body).edited(edits).encode()}
        return body.edited({**edits, **more})

    def with_limit(self, body: Body, limit: int, more: Edits = NO_EDITS) -> Body:
        fields = [*filter(self.sampling(body).raw, self.limit_fields)] or self.limit_fields[-1:]
        return self.with_sampling(body, dict.fromkeys(fields, b"%d" % limit), more)

    def choices(self, body: Body) -> int:
        """How many answers each prompt gets."""
        return max(1, self.sampling(body).integer("n") or 1) if self.has_choices else 1

    def prompts(self, body: Body) -> int:
        return 1

    def token_ids(self, body: Body) -> int:
        """The prompt's length if it is given as token ids, else 0."""
        return 0

    def needs_prompt_pass(self, body: Body) -> bool:
        """Whether the answer holds something that only the engine that computes the prompt can give."""
        return False

    def with_usage(self, body: Body, *, running: bool = False) -> tuple[Body, bool, bool]:
        """A stream's request, changed so that it ends in a usage event and, if `running`, has a usage on
        every event. The two flags say which of these the client had not asked for."""
        return body, False, False

    def continued(self, body: Body, text: str) -> Body | None:
        """A request for the rest of an answer that began with `text`, if this API has one."""
        return None

    # The answer

    @abstractmethod
    def read_event(self, payload: Json) -> Event:
        """Raises EngineError for an event that reports a failure."""

    def check_answer(self, payload: Json) -> None:  # noqa: B027
        """Raise EngineError for an unstreamed answer that the engine gave up on."""

    def is_aborted(self, payload: Json) -> bool:
        """Whether somebody told the engine to end this answer."""
        return False

    def weights(self, payload: Json) -> str | None:
        """The version of the weights that wrote its first token, if the engine marks that."""
        return None

    def stamps(self, payload: Json) -> Iterable[Stamp]:
        return ()

    def mend(self, payload: Json, position: int) -> None:  # noqa: B027
        """Fit an event of a resumed attempt in as event number `position`."""

    def graft(self, payload: Json, prefill_answer: Any) -> bool:
        """Copy into decode's answer what only prefill's has, other than usage. True if anything changed."""
        return False

    def find_usage(self, payload: Json) -> Json | None:
        usage = payload.get("usage")
        return usage if type(usage) is dict else None

    def tier_holder(self, payload: Json) -> Json | None:
        """The object in an event, or in a whole answer, that names the service tier."""
        return payload

    def read_usage(self, usage: Json) -> Usage:
        if type(details := usage.get(self.details_key)) is not dict:
            details = {}
        cached, written = details.get("cached_tokens"), details.get(self.written_key)
        given = usage.get(self.prompt_key), cached, written, usage.get(self.output_key)
        return Usage(*[each if type(each) is int and 0 <= each < MAX_COUNT else None for each in given])

    def write_usage(self, usage: Json, counts: Usage) -> None:
        details = usage.get(self.details_key)
        details = details if isinstance(details, dict) else {}
        prompt, cached, written, output = counts
        if cached is not None:
            details["cached_tokens"] = cached
        if written is not None:
            details[self.written_key] = written
        put(usage, {self.prompt_key: prompt, self.output_key: output, self.details_key: details or None})
        if prompt is not None and output is not None:
            usage["total_tokens"] = prompt + output

    # The list of models

    def describe_models(self, models: dict[str, Json], one: str = "") -> Json:
        """The answer to `/v1/models`, or to `/v1/models/ONE`. `models` has the engines' entries by name."""
        return dict(models[one]) if one else {"object": "list", "data": list(models.values())}

    # Errors

    def refusal_body(self, refusal: Refusal) -> bytes:
        """The body of an error response. An engine's own body passes unchanged, unless it reports a
        context overflow: clients shorten their conversation only when they recognise that error."""
        if refusal.engine_body and refusal.overflow is None:
            return refusal.engine_body
        return self.error_body(refusal)

    def error_body(self, refusal: Refusal) -> bytes:
        return dumps({"error": self.error_object(refusal)})

    def error_object(self, refusal: Refusal) -> Json:
        message, param, code = refusal.message, refusal.param, refusal.reason
        if (overflow := refusal.overflow) is not None:
            param, code = self.prompt_fields[-1], CONTEXT_LENGTH_EXCEEDED
            # Clients that do not read the code look for these words, which OpenAI uses.
            if overflow.limit and "maximum context length is" not in message:
                message = f"This model's maximum context length is {overflow.limit} tokens. {message}"
        return {"message": message, "type": error_type(refusal.status), "param": param, "code": code}

    def error_event(self, refusal: Refusal, position: int) -> bytes:
        """The last event of a stream that failed, in the form that makes the API's own SDK raise."""
        return sse.frame(self.error_body(refusal))


def put(holder: Json, values: Json) -> None:
    """Set the values that are known."""
    for key, value in values.items():
        if value is not None:
            holder[key] = value


def first_weights(marks: Any) -> str | None:
    """vLLM and SGLang list the spans of an answer that each version wrote. SGLang may name only one."""
    if not isinstance(marks, dict):
        return None
    spans = marks.get("weight_versions")
    version = spans[0]["version"] if spans else marks.get("weight_version")
    return None if version is None else str(version)


def appended(array: bytes | None, item: Json) -> bytes | None:
    """A raw JSON array with one more item; None unless it is an array with items."""
    if not array or not array.startswith(b"[") or not array[1:].lstrip().startswith(b"{"):
        return None
    return b"%b,%b]" % (array[:-1], dumps(item))


def is_batch(prompt: bytes | None) -> bool:
    """A list of strings or of token lists. A flat list of numbers is one prompt."""
    return prompt is not None and prompt.startswith(b"[") and prompt[1:].lstrip().startswith((b'"', b"["))


def count_token_ids(prompt: bytes | None) -> int:
    if prompt is None or not prompt.startswith(b"[") or b'"' in prompt:
        return 0
    return prompt.count(b",") + 1
