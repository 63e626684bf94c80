"""Token counts, as engines report them and as clients are charged for them."""

from collections.abc import Collection
from typing import Any, NamedTuple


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
MAX_COUNT = 2**53


def count(holder: Any, key: str) -> int | None:
    """A token count from an engine's answer, or None for anything else."""
    value = holder[key] if type(holder) is dict and key in holder else None
    return value if type(value) is int and 0 <= value < MAX_COUNT else None


def total(usages: Collection[Usage]) -> Usage:
    """The usage of a batch, from that of each of its prompts."""
    columns = ([n for n in column if n is not None] for column in zip(*usages, strict=True))
    return Usage(*(sum(known) if known else None for known in columns))


class Charge(NamedTuple):
    """What a request is billed for, and what it counts against its tenant's rate limit."""

    input_tokens: int = 0
    """The whole prompt, cached tokens included."""
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False


FREE = Charge()
