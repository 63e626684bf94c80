"""The changes made to an engine's answer, whole or event by event."""

from collections.abc import Collection
from typing import Any

from pdproxy.apis.base import Api
from pdproxy.apis.events import EngineError, Json, raise_if_error
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.usage import UNKNOWN, Tally, Usage

SHAPE_ERRORS = (ValueError, TypeError, AttributeError, LookupError)
"""What reading an answer raises when it is not JSON, or not in its API's shape."""


def malformed(error: Exception) -> EngineError:
    return EngineError(f"the answer is malformed ({type(error).__name__})")


def read_answer(api: Api, raw: bytes) -> tuple[Any, Usage]:
    """An unstreamed answer and its usage. A batch on /generate answers with a list."""
    try:
        answer = loads(raw)
        usages = []
        for payload in answer if isinstance(answer, list) else [answer]:
            raise_if_error(payload)
            api.check_answer(payload)
            usages.append(api.read_usage(api.find_usage(payload) or {}))
    except SHAPE_ERRORS as error:
        raise malformed(error) from error
    return answer, usages[0] if len(usages) == 1 else total(usages)


def total(usages: Collection[Usage]) -> Usage:
    columns = ([n for n in column if n is not None] for column in zip(*usages, strict=True))
    return Usage(*(sum(known) if known else None for known in columns))


class Editor:
    """Removes the handshake's fields from decode's answer, and puts prefill's counts in."""

    __slots__ = ("api", "prefill_answer", "private", "tally", "usage")

    def __init__(self, api: Api, private: Collection[str]) -> None:
        self.api = api
        self.private = frozenset(private)
        self.tally = Tally()
        self.prefill_answer: Any = None
        self.usage = UNKNOWN
        """What the client was told, or would have been."""

    def edit(self, payload: Json, usage: Json | None) -> bool:
        """`usage` is where the payload has it. True if anything changed."""
        changed = False
        for holder in (payload, payload.get("response"), *(payload.get("choices") or ())):
            if holder and isinstance(holder, dict) and not self.private.isdisjoint(holder):
                for field in self.private.intersection(holder):
                    del holder[field]
                changed = True
        if self.prefill_answer is not None:
            changed |= self.api.graft(payload, self.prefill_answer)
        if usage is None:
            return changed
        reported = self.api.read_usage(usage)
        settled = reported if isinstance(self.prefill_answer, list) else self.tally.settle(reported)
        self.usage = self.usage.updated(settled)
        if settled != reported:
            self.api.write_usage(usage, settled)
        return changed or settled != reported

    def edit_whole(self, raw: bytes) -> bytes:
        answer, _ = read_answer(self.api, raw)
        try:
            if not isinstance(answer, list):
                return dumps(answer) if self.edit(answer, self.api.find_usage(answer)) else raw
            for index, payload in enumerate(answer):
                # The copy shares the objects that get edited.
                self.edit({**payload, "index": index}, self.api.find_usage(payload))
        except SHAPE_ERRORS as error:
            raise malformed(error) from error
        edited = dumps(answer)
        _, self.usage = read_answer(self.api, edited)
        return edited
