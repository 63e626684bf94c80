"""The traces that `pdproxy serve --record` writes, as traffic that can be made heavier or lighter."""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pdproxy.billing.trace import Entry
from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS
from pdsim.workloads.requests import BLOCK_TOKENS, COMMON_IDS, Request, Runs, Turn, Workload, clip

UNIT = "x the recording"
_COMMON_FROM = 3
"""A prefix in this many conversations, such as a system prompt, would be in new ones too."""
_MAX_DELAY_S = 120.0
_COPY_IDS = 2**40


def recorded_workload(name: str, entries: Sequence[Entry]) -> Workload:
    """A load of 2 is twice the conversations at their own pace, each copy a little later.

    Playing a trace faster would also double the requests, but not what the caches have to hold.
    """
    entries = sorted(entries, key=lambda entry: entry.arrived_at)
    start_s = entries[0].arrived_at
    span_s = entries[-1].arrived_at - start_s + 0.001
    conversations: defaultdict[int, list[Turn]] = defaultdict(list)
    numbers = conversation_numbers(entries)
    for entry, number, request in zip(entries, numbers, requests_of(entries, numbers), strict=True):
        conversations[number].append(Turn(entry.arrived_at - start_s, request))

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        turns: list[Turn] = []
        for number, conversation in conversations.items():
            rng = random.Random(f"{seed}/{number}")
            for copy in range(int(load + rng.random())):
                delay_s = rng.uniform(0, min(_MAX_DELAY_S, span_s / 8)) if copy else 0.0
                turns += (Turn(at_s + delay_s, _copied(request, copy)) for at_s, request in conversation)
        return (iter([turn]) for turn in sorted(turns, key=lambda turn: turn.think_s))

    return Workload(name, UNIT, users, False, 1.0, usual_duration_s=span_s)


def _copied(request: Request, copy: int) -> Request:
    runs = tuple((first + copy * _COPY_IDS * (first >= COMMON_IDS), count) for first, count in request.runs)
    return request._replace(runs=runs, session=request.session and f"{request.session}-{copy}")


def _chain(entry: Entry) -> list[bytes]:
    starts = range(0, len(entry.blocks), FINGERPRINT_BYTES)
    return [entry.blocks[at : at + FINGERPRINT_BYTES] for at in starts][: len(OFFSETS) - 1]


def conversation_numbers(entries: Sequence[Entry]) -> list[int]:
    """A conversation is a session, or else a series of prompts that each extend the one before."""
    sessions: dict[str, int] = {}
    tips: dict[bytes, tuple[int, int]] = {}
    numbers = []
    for number, entry in enumerate(entries):
        if entry.session:
            number = sessions.setdefault(entry.session, number)
        elif chain := _chain(entry):
            extended = (block for block in reversed(chain) if block in tips)
            if (tip := next(extended, None)) and tips[tip][1] < entry.size_bytes:
                number, _ = tips.pop(tip)
            tips[chain[-1]] = number, entry.size_bytes
        numbers.append(number)
    return numbers


def requests_of(entries: Sequence[Entry], numbers: Sequence[int]) -> Iterator[Request]:
    users: defaultdict[bytes, set[int]] = defaultdict(set)
    for entry, number in zip(entries, numbers, strict=True):
        for block in _chain(entry):
            if len(users[block]) < _COMMON_FROM:
                users[block].add(number)
    ids = _Ids({block for block, found in users.items() if len(found) == _COMMON_FROM})
    usual_output = statistics.median_low(
        [each.output_tokens for each in entries if each.output_tokens] or [1]
    )
    for entry in entries:
        output = entry.output_tokens or usual_output  # A request that was refused would have had some.
        yield Request(max(1, entry.input_tokens), output, ids.runs(entry), entry.session, entry.tenant)


class _Ids:
    """Turns blocks of bytes into blocks of tokens. Each keeps the length that it got when first seen."""

    def __init__(self, common: set[bytes]) -> None:
        self._common = common
        self._next = {True: 0, False: COMMON_IDS}
        self._known: dict[bytes, tuple[int, int]] = {}

    def runs(self, entry: Entry) -> Runs:
        runs: list[tuple[int, int]] = []
        length = 0
        for at, block in enumerate(_chain(entry)):
            if block not in self._known:
                part = (OFFSETS[at + 1] - OFFSETS[at]) / max(1, entry.size_bytes - OFFSETS[at])
                count = max(0, round(min(1.0, part) * (entry.input_tokens / BLOCK_TOKENS - length)))
                common = block in self._common
                self._known[block] = self._next[common], count
                self._next[common] += count
            first, count = self._known[block]
            length += count
            if runs and sum(runs[-1]) == first:
                runs[-1] = runs[-1][0], runs[-1][1] + count
            else:
                runs.append((first, count))
        return clip(tuple(runs), 0, entry.input_tokens // BLOCK_TOKENS)
