"""The changes made to an engine's answer, whole or event by event."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.events import EngineError, Json, raise_if_error
from pdproxy.apis.meter import UsageMeter
from pdproxy.apis.rawjson import dumps, loads, loads_except
from pdproxy.apis.tiers import TIER_FIELD
from pdproxy.apis.usage import Usage, count, total

SHAPE_ERRORS = (ValueError, TypeError, AttributeError, LookupError)
"""What reading an answer raises when it is not JSON, or not in its API's shape."""

_ANSWER_FIELDS = {"messages": "content", "responses": "output", "generate": "meta_info"}
"""Where each API keeps what was generated, if that is not in `choices`."""


class PromptMismatch(EngineError):
    """The answer's prompt has another length than the one whose KV it was generated from."""


class WeightsMismatch(EngineError):
    """The answer is marked with other weights than those that computed its KV."""


def malformed(error: Exception) -> EngineError:
    return EngineError(f"the answer is malformed ({type(error).__name__})")


def read_answer(api: Api, raw: bytes, *, for_client: bool = False, undecoded: str = "") -> tuple[Any, Usage]:
    """An unstreamed answer and its usage. A batch on /generate answers with a list.

    An answer `for_client` must have output in it. A prefill leg's may have only its usage.
    `undecoded` names a list of numbers that is only passed on.
    """
    try:
        answer = loads_except(raw, undecoded) if undecoded else loads(raw)
        usages = []
        for payload in answer if answer and isinstance(answer, list) else [answer]:
            raise_if_error(payload)
            api.check_answer(payload)
            usages.append(usage := api.read_usage(api.find_usage(payload) or {}))
            if not (_has_output(api, payload) or (usage.prompt and not for_client)):
                raise EngineError("the response has no answer in it")
    except SHAPE_ERRORS as error:
        raise malformed(error) from error
    return answer, usages[0] if len(usages) == 1 else total(usages)


def _has_output(api: Api, payload: Json) -> bool:
    if (field := _ANSWER_FIELDS.get(api.name)) is not None:
        return isinstance(payload.get(field), list | dict)
    return bool(choices := payload.get("choices")) and isinstance(choices, list)


def _part_of(payload: Json) -> int | None:
    """The usage on a stream's chunk is that of its one choice. The total comes in a chunk with none."""
    choices: list[Json] = payload.get("choices") or []
    return count(choices[0], "index") if len(choices) == 1 else None


def _counts_one_prompt(usage: Json) -> bool:
    """An engine that runs tools itself reports the sum of the prompts of all its turns."""
    return len((usage.get("input_tokens_details") or {}).get("input_tokens_per_turn") or ()) <= 1


class Editor(Struct, eq=False):
    """Removes the handshake's fields from an engine's answer, and writes the meter's counts into it."""

    api: Api
    meter: UsageMeter
    private: frozenset[str] = frozenset()
    rewrite: Callable[[Json], bool] | None = None
    """Makes any further changes to an event or an answer, and says whether it made one."""
    tier: str = ""
    """The service tier to name in the answer, in place of the engine's."""
    prefill_answer: Any = None
    kv_tokens: int | None = None
    """The length of the prompt whose KV this attempt's decode was given. Its own count must be the same."""
    kv_weights: str | None = None
    weights: str | None = None
    """The versions with which this attempt's prefill and decode have marked their answers."""

    def start(self, body: Body, private: frozenset[str]) -> None:
        """Begin on a destination that gets this request, and whose answers may hold these fields."""
        self.private, self.prefill_answer = private, None
        self.begin_attempt(None)
        self.meter.start(body)

    def begin_attempt(self, kv_weights: str | None) -> None:
        """`kv_weights` are those with which its answers must be marked, if they have a mark."""
        self.kv_tokens, self.kv_weights, self.weights = None, kv_weights, None

    def edit(self, payload: Json, usage: Json | None) -> bool:
        """Edit one event, or a whole answer, whose usage object is `usage`. True if anything changed."""
        is_clean = self.private.isdisjoint
        changed = not is_clean(payload) and self._strip(payload)
        for holder in payload.get("choices") or (payload.get("response"),):
            if type(holder) is dict and not is_clean(holder):
                changed = self._strip(holder)
        if self.weights is None and (usage or self.kv_weights):
            self.weights = self.api.weights(payload)
            if self.weights and self.kv_weights and self.weights != self.kv_weights:
                raise WeightsMismatch("prefill and decode ran different weights")
        if self.prefill_answer is not None:
            changed |= self.api.graft(payload, self.prefill_answer)
        if self.rewrite is not None:
            changed |= self.rewrite(payload)
        if self.tier and (holder := self.api.tier_holder(payload)):
            holder[TIER_FIELD], changed = self.tier, True
        if usage is None:
            return changed
        reported = self.api.read_usage(usage)
        part = _part_of(payload) if self.api.name != "generate" else count(payload, "index")
        if (
            self.kv_tokens not in (None, reported.prompt)
            and _counts_one_prompt(usage)
            and (part is None or self.api.prompts(self.meter.body) == 1)
        ):
            self.check_prompt(reported)
        corrected = self.meter.add_answer(reported, part)
        if corrected == reported:
            return changed
        self.api.write_usage(usage, corrected)
        return True

    def check_prompt(self, reported: Usage) -> None:
        if self.kv_tokens and (self.meter.checked(reported).prompt or self.kv_tokens) != self.kv_tokens:
            raise PromptMismatch("prefill and decode counted different prompt lengths")

    def _strip(self, holder: Json) -> bool:
        for field in self.private.intersection(holder):
            del holder[field]
        return True

    def edit_whole(self, raw: bytes) -> bytes:
        answer, usage = read_answer(self.api, raw, for_client=True)
        if isinstance(answer, list):
            self.check_prompt(usage)
        self.meter.keep_answer(answer)
        try:
            if not isinstance(answer, list):
                return dumps(answer) if self.edit(answer, self.api.find_usage(answer)) else raw
            for index, payload in enumerate(answer):
                # The copy shares the objects that get edited.
                self.edit({**payload, "index": index}, self.api.find_usage(payload))
        except SHAPE_ERRORS as error:
            raise malformed(error) from error
        return dumps(answer)
