"""A workload's shape: users who each hold conversations, turn by turn."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

BLOCK_TOKENS = 64
COMMON_IDS = 2**32
"""Block ids below this are shared between conversations."""

Runs = tuple[tuple[int, int], ...]
"""Block ids as (first id, count). Equal ids mean an equal prefix up to and including that block."""


class WorkloadError(ValueError):
    pass


class Request(NamedTuple):
    input_tokens: int
    output_tokens: int
    runs: Runs
    """The prompt's whole blocks. The tokens after them are its own."""
    session: str | None = None
    tenant: str = ""

    def block_ids(self, stride: int = 1) -> list[int]:
        """The id of every `stride`-th block, which stands for a block `stride` times as long."""
        ids: list[int] = []
        skip = stride - 1
        for first, count in self.runs:
            ids.extend(range(first + skip, first + count, stride))
            skip = (skip - count) % stride
        return ids


class Turn(NamedTuple):
    think_s: float
    """The pause between the end of the user's previous request, or the start of the run, and this one."""
    request: Request


Conversation = Sequence[Turn]


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    """What its load counts."""
    users: Callable[[float, int], Iterator[Iterator[Turn]]]
    """For a load and a seed: each user's turns, the users in order of their first turn.

    A closed loop has `load` users who never stop. An open loop has a user for each request.
    """
    closed: bool
    usual_load: float
    """About what the reference fleet can carry: where a search for goodput starts."""
    span_s: float | None = None
    """How long an open-loop trace lasts at a load of 1."""
    usual_duration_s: float = 4500.0
    """Long enough to settle and to count some thousands of requests."""


def closed_loop(
    name: str, draw: Callable[[random.Random], Conversation], usual_load: float, duration_s: float = 4500.0
) -> Workload:
    """Users who start another conversation when one ends. `draw` gives ids from COMMON_IDS up for its own."""

    def user(number: int, start_s: float, seed: int) -> Iterator[Turn]:
        rng, started = random.Random(f"{seed}/{number}"), False
        for count in itertools.count():
            shift = (number * 2**12 + count) * 2**33
            for think_s, request in draw(rng):
                runs = tuple((first + shift * (first >= COMMON_IDS), size) for first, size in request.runs)
                yield Turn(
                    think_s if started else start_s,
                    request._replace(runs=runs, session=f"{seed}-{number}-{count}"),
                )
                started = True

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        count = max(1, round(load))
        return (user(number, duration_s / 15 * number / count, seed) for number in range(count))

    return Workload(name, "conversations", users, True, usual_load, usual_duration_s=duration_s)


def clip(runs: Runs, start: int, end: int) -> Runs:
    """The runs of the blocks from `start` up to `end`."""
    kept, at = [], 0
    for first, count in runs:
        low, high = max(start, at), min(end, at + count)
        if low < high:
            kept.append((first + low - at, high - low))
        at += count
    return tuple(kept)
