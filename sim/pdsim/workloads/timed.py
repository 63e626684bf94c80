"""Traces of requests with arrival times: Mooncake's and Bailian's JSON Lines, and Azure's CSV."""

import csv
import random
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from pdsim.workloads.lines import BlockSize, Length, Lines, Time, check_blocks, parse
from pdsim.workloads.requests import BLOCK_TOKENS, Request, Runs, Turn, Workload, WorkloadError, clip, merged

SPREAD_S = 3.0
"""Mooncake's timestamps are coarse, so each request is spread over this much of the trace's time."""
_COUNT = re.compile(r"\d{1,7}(\.0)?|\d\.\d+[eE]\+?0?[0-6]")
"""Not 1.400 or 1,400, which could each be two numbers."""
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class _MooncakeLine(msgspec.Struct, kw_only=True):
    timestamp: Time
    """In milliseconds."""
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    block_size: BlockSize = 512
    session: str | None = None


class _BailianLine(msgspec.Struct):
    timestamp: Time
    """In seconds."""
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    chat_id: int | str
    parent_chat_id: int | str
    """The request before it in its conversation, or -1."""
    block_size: BlockSize = 16


def read_mooncake(path: Path, lines: Lines) -> Workload:
    blocks, timed = _Blocks(path), []
    for (number, _), line in zip(lines, parse(path, lines, _MooncakeLine), strict=True):
        timed.append((line.timestamp / 1000, blocks.request(number, line, line.session)))
    return _open_loop(path, timed, SPREAD_S)


def read_bailian(path: Path, lines: Lines) -> Workload:
    blocks, timed = _Blocks(path), []
    sessions: dict[str, str] = {}
    numbered = zip(lines, parse(path, lines, _BailianLine), strict=True)
    for (number, _), line in sorted(numbered, key=lambda pair: pair[1].timestamp):
        session = sessions[str(line.chat_id)] = sessions.get(str(line.parent_chat_id), str(line.chat_id))
        timed.append((line.timestamp, blocks.request(number, line, session)))
    return _open_loop(path, timed, 0.0)


def read_azure(path: Path, lines: Lines) -> Workload:
    """It has lengths only, so no prompt shares a prefix with another."""
    starts = (at for at, (_, line) in enumerate(lines) if "contexttokens" in line.lower())
    if (start := next(starts, None)) is None:
        raise WorkloadError(
            f"{path}, line {lines[0][0]}: expected a JSON object, or the header {','.join(_AZURE_COLUMNS)}"
        )
    delimiter = max(",;\t", key=lines[start][1].count)
    header, *rows = (_cells(f"{path}, line {number}", line, delimiter) for number, line in lines[start:])
    names = [name.strip().lower() for name in header]
    if missing := [name for name in _AZURE_COLUMNS if name.lower() not in names]:
        raise WorkloadError(f"{path}, line {lines[start][0]}: the header has no column {missing[0]}")
    columns = {name: names.index(name.lower()) for name in _AZURE_COLUMNS}
    blocks, timed = _Blocks(path), []
    for (number, _), row in zip(lines[start + 1 :], rows, strict=True):
        if not "".join(row).strip():
            continue
        if len(row) <= max(columns.values()) or "".join(row[len(header) :]).strip():
            raise WorkloadError(
                f"{path}, line {number}: it has {len(row)} cells, and the header {len(header)}"
            )
        cells = {name: row[at].strip() for name, at in columns.items()}
        at_s, tokens, output = _azure_row(f"{path}, line {number}", cells)
        timed.append((at_s, Request(tokens, output, blocks.unique(tokens))))
    if not timed:
        raise WorkloadError(f"{path} holds no requests")
    return _open_loop(path, timed, 0.0)


def _cells(place: str, line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter))
    except csv.Error as error:
        raise WorkloadError(f"{place}: {error}") from None


def _azure_row(place: str, cells: dict[str, str]) -> tuple[float, int, int]:
    try:
        at = datetime.fromisoformat(cells["TIMESTAMP"])
    except ValueError:
        raise WorkloadError(
            f"{place}: write `{cells['TIMESTAMP']}` as a time such as 2023-11-16 18:17:03.979"
        ) from None
    for name in _AZURE_COLUMNS[1:]:
        if not _COUNT.fullmatch(cells[name]):
            raise WorkloadError(f"{place}: {name} is `{cells[name]}`; write a count of tokens such as 4808")
    tokens, output = (max(1, round(float(cells[name]))) for name in _AZURE_COLUMNS[1:])
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp(), tokens, output


class _Blocks:
    """Numbers a trace's blocks anew, so that an id stands for the whole prefix up to its block.

    A trace may hash each block alone, and then equal ids after different prefixes are no cache hit.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._next = 0
        self._known: dict[tuple[int, ...], int] = {}

    def request(self, number: int, line: _MooncakeLine | _BailianLine, session: str | None) -> Request:
        tokens = max(1, line.input_length)
        if line.hash_ids:
            check_blocks(f"{self._path}, line {number}", len(line.hash_ids), line.block_size, tokens)
        runs = self._runs(line.hash_ids, line.block_size) if line.hash_ids else self.unique(tokens)
        return Request(tokens, max(1, line.output_length), clip(runs, 0, tokens // BLOCK_TOKENS), session)

    def unique(self, tokens: int) -> Runs:
        self._next += tokens // BLOCK_TOKENS
        return merged([(self._next - tokens // BLOCK_TOKENS, tokens // BLOCK_TOKENS)])

    def _runs(self, ids: Sequence[int], block_size: int) -> Runs:
        group, count = max(1, BLOCK_TOKENS // block_size), max(1, block_size // BLOCK_TOKENS)
        first, runs = -1, []
        for at in range(0, len(ids) - group + 1, group):
            key = (first, *ids[at : at + group])
            if key not in self._known:
                self._known[key] = self._next
                self._next += count
            first = self._known[key]
            runs.append((first, count))
        return merged(runs)


def _open_loop(path: Path, timed: Sequence[tuple[float, Request]], spread_s: float) -> Workload:
    first_s, last_s = min(at_s for at_s, _ in timed), max(at_s for at_s, _ in timed)

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        rng = random.Random(seed)
        turns = [Turn((at_s - first_s + rng.uniform(0, spread_s)) / load, request) for at_s, request in timed]
        return (iter([turn]) for turn in sorted(turns, key=lambda turn: turn.think_s))

    return Workload(path.stem, "speed-up", users, False, 2.0, last_s - first_s + max(spread_s, 0.001))
