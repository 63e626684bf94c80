"""Token counts, and the sums that turn several engine calls into one honest usage."""

from typing import Any, NamedTuple

from msgspec import Struct


class Usage(NamedTuple):
    """None means that the engine did not say."""

    prompt: int | None = None
    """The whole prompt, cached tokens included."""
    cached: int | None = None
    written: int | None = None
    """Prompt tokens newly written to the cache."""
    output: int | None = None

    def updated(self, later: "Usage") -> "Usage":
        if self is UNKNOWN:
            return later
        return Usage(*[old if new is None else new for old, new in zip(self, later, strict=True)])


UNKNOWN = Usage()


def count(holder: Any, key: str) -> int | None:
    """A token count from an engine's answer, or None for anything else."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if type(value) is int and 0 <= value < 2**53 else None


class Tally(Struct):
    """What a request's earlier engine calls mean for the usage that decode reports."""

    prefill: Usage | None = None
    """The first prefill leg's. A later one would find the cache that this one warmed."""
    prefill_lost: bool = False
    """KV was transferred, but prefill's answer never came."""
    sliced_computed: int = 0
    sliced_written: int = 0
    resumed_output: int = 0
    """Output that a resumed attempt was given as part of its prompt."""

    def add_slice(self, usage: Usage) -> None:
        if self.prefill is None:
            self.sliced_computed += max(0, (usage.prompt or 0) - (usage.cached or 0))
            self.sliced_written += usage.written or 0

    def add_prefill(self, usage: Usage) -> None:
        if self.prefill is None:
            self.prefill = usage

    def settle(self, reported: Usage) -> Usage:
        """Decode counts transferred KV as cached, so its cache counts are replaced, never added to."""
        output = None if reported.output is None else reported.output + self.resumed_output
        if reported.prompt is None:
            return reported._replace(output=output)
        prompt = max(0, reported.prompt - self.resumed_output)
        source = self.prefill or reported
        if self.prefill_lost and source is reported and (reported.cached or 0) >= prompt:
            source = UNKNOWN  # A real hit is never the whole prompt.
        cached = written = None
        if source.cached is not None or reported.cached is not None:
            cached = max(0, min((source.cached or 0) - self.sliced_computed, prompt))
        if source.written is not None or reported.written is not None:
            written = min((source.written or 0) + self.sliced_written, prompt - (cached or 0))
        return Usage(prompt, cached, written, output)
