"""A workload's shape: users who each hold conversations, turn by turn."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    sub_agents: "tuple[Conversation, ...]" = ()
    """Conversations that start when this request is answered. The next turn waits for all of them."""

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
    draw: Callable[[random.Random], Conversation] | None = None
    """How a closed loop gets its next conversation."""
    digest: str = ""
    """Of the file that it was read from."""

    def within(self, max_context_tokens: int | None) -> "Workload":
        """The same workload, but a conversation ends before its first prompt that is longer than this."""
        if max_context_tokens is None or (draw := self.draw) is None:
            return self

        def draw_shorter(rng: random.Random) -> Conversation:
            for _ in range(1000):
                if turns := _within(draw(rng), max_context_tokens):
                    return turns
            raise WorkloadError(f"no conversation of {self.name} starts within {max_context_tokens:,} tokens")

        return closed_loop(self.name, draw_shorter, self.usual_load, self.usual_duration_s)


def _within(turns: Conversation, tokens: int) -> Conversation:
    kept = []
    for turn in itertools.takewhile(lambda turn: turn.request.input_tokens <= tokens, turns):
        if turn.request.sub_agents:
            sub_agents = tuple(_within(each, tokens) for each in turn.request.sub_agents)
            turn = turn._replace(request=turn.request._replace(sub_agents=sub_agents))
        kept.append(turn)
    return kept


def closed_loop(
    name: str, draw: Callable[[random.Random], Conversation], usual_load: float, duration_s: float = 4500.0
) -> Workload:
    """Users who start another conversation when one ends. `draw` gives ids from COMMON_IDS up for its own."""

    def user(number: int, start_s: float, seed: int) -> Iterator[Turn]:
        rng, started = random.Random(f"{seed}/{number}"), False
        for count in itertools.count():
            shift, session = (number * 2**12 + count) * 2**33, f"{seed}-{number}-{count}"
            for think_s, request in draw(rng):
                yield Turn(think_s if started else start_s, _as_own(request, shift, session))
                started = True

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        count = max(1, round(load))
        return (user(number, duration_s / 15 * number / count, seed) for number in range(count))

    return Workload(name, "conversations", users, True, usual_load, usual_duration_s=duration_s, draw=draw)


def _as_own(request: Request, shift: int, session: str) -> Request:
    """Give a request block ids that no other conversation has. Sub-agents send their parent's session."""
    runs = tuple([(first + shift if first >= COMMON_IDS else first, size) for first, size in request.runs])
    sub_agents = request.sub_agents and tuple(
        [Turn(think_s, _as_own(each, shift, session)) for think_s, each in turns]
        for turns in request.sub_agents
    )
    return Request(request.input_tokens, request.output_tokens, runs, session, request.tenant, sub_agents)


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    """The same blocks in as few runs as possible."""
    joined: list[tuple[int, int]] = []
    end = -1
    for first, count in runs:
        if first == end:
            joined[-1] = joined[-1][0], joined[-1][1] + count
        elif count:
            joined.append((first, count))
        else:
            continue
        end = first + count
    return tuple(joined)


def clip(runs: Runs, start: int, end: int) -> Runs:
    """The runs of the blocks from `start` up to `end`."""
    kept, at = [], 0
    for first, count in runs:
        low, high = max(start, at), min(end, at + count)
        if low < high:
            kept.append((first + low - at, high - low))
        at += count
    return tuple(kept)
