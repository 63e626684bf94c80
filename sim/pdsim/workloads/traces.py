"""Readers of traces in JSON Lines: pdproxy's recordings, Mooncake's requests, and agents' conversations."""

import gzip
import io
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from pdproxy.billing.trace import Entry
from pdsim.workloads.recorded import recorded_workload
from pdsim.workloads.requests import (
    BLOCK_TOKENS,
    COMMON_IDS,
    Conversation,
    Request,
    Runs,
    Turn,
    Workload,
    WorkloadError,
    clip,
    closed_loop,
)

MAX_THINK_S = 300.0
MAX_CONTEXT_TOKENS = 262_144
COMMON_TOKENS = 10_240
"""Ids are local to a conversation, but this much of the tools and system prompt is taken as common to all."""
SPREAD_S = 3.0
"""Mooncake's timestamps are coarse, so each request is spread over this much of the trace's time."""

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Length = Annotated[int, msgspec.Meta(ge=0, le=2**25)]
_Time = Annotated[float, msgspec.Meta(ge=0)]
_BlockSize = Annotated[int, msgspec.Meta(ge=BLOCK_TOKENS, multiple_of=BLOCK_TOKENS)]
_Line = TypeVar("_Line")


class _RequestLine(msgspec.Struct):
    timestamp: _Time
    input_length: _Length
    output_length: _Length
    hash_ids: list[_Count]
    block_size: _BlockSize = 512
    session: str | None = None


class _TurnLine(msgspec.Struct):
    think_s: _Time
    input_length: _Length
    output_length: _Length
    hash_runs: list[tuple[_Count, _Count]]


class _ConversationLine(msgspec.Struct):
    turns: list[_TurnLine]
    block_size: _BlockSize = BLOCK_TOKENS
    preamble_tokens: _Length = COMMON_TOKENS


def read_trace(path: Path) -> Workload:
    lines = _read_lines(path)
    if (entries := _entries(path, lines)) is not None:
        return recorded_workload(path.stem, entries)
    if "turns" in _parse(path, lines[:1], dict)[0]:
        return _conversations(path, _parse(path, lines, _ConversationLine))
    return _requests(path, _parse(path, lines, _RequestLine))


def read_recording(path: Path) -> list[Entry] | None:
    """None if it is a trace of another format."""
    return _entries(path, _read_lines(path))


def _read_lines(path: Path) -> list[tuple[int, str]]:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise WorkloadError(f"cannot read {path} as JSON Lines: {error}") from error
    lines = [(at, line) for at, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    if not lines:
        raise WorkloadError(f"{path} holds no requests")
    return lines


def _entries(path: Path, lines: list[tuple[int, str]]) -> list[Entry] | None:
    """A crash, or a copy made while pdproxy was writing, leaves a line that is cut short."""
    if '"pdproxy_trace"' not in lines[0][1]:
        return None
    whole = [(at, line) for at, line in lines if line.rstrip().endswith("}") or not line.startswith("{")]
    return _parse(path, whole or lines, Entry)


def _parse(path: Path, lines: list[tuple[int, str]], shape: type[_Line]) -> list[_Line]:
    decoder, parsed = msgspec.json.Decoder(shape, strict=False), []
    for number, line in lines:
        try:
            parsed.append(decoder.decode(line))
        except msgspec.DecodeError as error:
            raise WorkloadError(f"{path}, line {number}: {error}") from error
    return parsed


def _conversations(path: Path, lines: list[_ConversationLine]) -> Workload:
    conversations = [turns for line in lines if (turns := _conversation(line))]
    if not conversations:
        raise WorkloadError(f"{path} holds no conversation that starts within {MAX_CONTEXT_TOKENS:,} tokens")
    return closed_loop(path.stem, lambda rng: rng.choice(conversations), usual_load=64)


def _conversation(line: _ConversationLine) -> Conversation:
    scale, turns = line.block_size // BLOCK_TOKENS, []
    for turn in line.turns:
        if turn.input_length > MAX_CONTEXT_TOKENS:
            break
        blocks = turn.input_length // BLOCK_TOKENS
        common = min(min(COMMON_TOKENS, line.preamble_tokens) // BLOCK_TOKENS, blocks)
        own = tuple((COMMON_IDS + first * scale, count * scale) for first, count in turn.hash_runs)
        runs = ((0, common), *clip(own, common, blocks))
        request = Request(max(1, turn.input_length), max(1, turn.output_length), runs)
        turns.append(Turn(min(turn.think_s, MAX_THINK_S), request))
    return turns


def _requests(path: Path, lines: list[_RequestLine]) -> Workload:
    first_ms = min(line.timestamp for line in lines)
    timed = [((line.timestamp - first_ms) / 1000, _request(line)) for line in lines]

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        rng = random.Random(seed)
        turns = [Turn((at_s + rng.uniform(0, SPREAD_S)) / load, request) for at_s, request in timed]
        return (iter([turn]) for turn in sorted(turns, key=lambda turn: turn.think_s))

    return Workload(path.stem, "speed-up", users, False, 2.0, max(at_s for at_s, _ in timed) + SPREAD_S)


def _request(line: _RequestLine) -> Request:
    runs = clip(
        _as_runs(line.hash_ids, line.block_size // BLOCK_TOKENS), 0, line.input_length // BLOCK_TOKENS
    )
    return Request(max(1, line.input_length), max(1, line.output_length), runs, line.session)


def _as_runs(ids: list[int], scale: int) -> Runs:
    runs: list[tuple[int, int]] = []
    for block in ids:
        if runs and sum(runs[-1]) == block * scale:
            runs[-1] = runs[-1][0], runs[-1][1] + scale
        else:
            runs.append((block * scale, scale))
    return tuple(runs)
