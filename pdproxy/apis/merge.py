"""One answer with `n` choices, made from `n` answers with one choice each."""

from collections.abc import Sequence
from typing import Any

from pdproxy.apis import sse
from pdproxy.apis.base import Api
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.usage import Usage, count


def merged_usage(usages: Sequence[Usage]) -> Usage:
    """The prompt counts once, as cached as it was before any of the samples computed it."""
    cached = [usage.cached for usage in usages if usage.cached is not None]
    outputs = [usage.output for usage in usages if usage.output is not None]
    first = next((usage for usage in usages if usage.prompt is not None), usages[0])
    return first._replace(cached=min(cached, default=None), output=sum(outputs) if outputs else None)


def merge_answers(api: Api, raws: Sequence[bytes], usage: Usage) -> bytes:
    """Choices are ordered by prompt, then by sample, as the engines order them."""
    answers = [loads(raw) for raw in raws]
    first = answers[0]
    if isinstance(first, list) or "choices" not in first:
        lists = (answer if isinstance(answer, list) else [answer] for answer in answers)
        return dumps([item for samples in zip(*lists, strict=True) for item in samples])
    for sample, answer in enumerate(answers):
        _renumber(answer, sample, len(answers))
    choices = (choice for answer in answers for choice in answer["choices"])
    first["choices"] = sorted(choices, key=lambda choice: choice["index"])
    if (counts := api.find_usage(first)) is not None:
        api.write_usage(counts, usage)
    return dumps(first)


class StreamMerger:
    def __init__(self, api: Api, samples: int) -> None:
        self._api = api
        self._samples = samples
        self._stamps: dict[Any, Any] = {}
        self._usage_event: Json | None = None

    def feed(self, sample: int, events: bytes) -> bytes:
        """Takes whole events. Each sample's usage event and end are kept back for `close`."""
        out = []
        for event in sse.Splitter().feed(events):
            fields, data = sse.parse(event)
            if data is None or data == b"[DONE]":
                continue
            payload = loads(data)
            for slot, holder, key in self._api.stamps(payload):
                if holder is payload and key in holder:
                    holder[key] = self._stamps.setdefault(slot, holder[key])
            if payload.get("choices") == [] and payload.get("usage"):
                self._usage_event = payload
            else:
                _renumber(payload, sample, self._samples)
                out.append(sse.frame(dumps(payload), fields))
        return b"".join(out)

    def close(self, usage: Usage) -> bytes:
        if self._usage_event is None:
            return sse.DONE
        self._api.write_usage(self._usage_event["usage"], usage)
        return sse.frame(dumps(self._usage_event)) + sse.DONE


def _renumber(payload: Json, sample: int, samples: int) -> None:
    for choice in payload.get("choices", [payload]):
        choice["index"] = (count(choice, "index") or 0) * samples + sample
