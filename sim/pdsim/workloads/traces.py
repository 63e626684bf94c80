"""Finds out which format a trace has. Reads pdproxy's recordings and traces of agents' conversations."""

from pathlib import Path
from typing import Annotated

import msgspec

from pdproxy.billing.trace import Entry
from pdsim.workloads.lines import Length, Lines, Time, check_blocks, parse, read_lines
from pdsim.workloads.recorded import recorded_workload
from pdsim.workloads.requests import (
    BLOCK_TOKENS,
    COMMON_IDS,
    Conversation,
    Request,
    Turn,
    Workload,
    WorkloadError,
    clip,
    closed_loop,
)
from pdsim.workloads.timed import read_azure, read_bailian, read_mooncake

MAX_THINK_S = 300.0
MAX_CONTEXT_TOKENS = 262_144
COMMON_TOKENS = 10_240
"""Ids are local to a conversation, but this much of the tools and system prompt is taken as common to all."""

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _TurnLine(msgspec.Struct):
    think_s: Time
    input_length: Length
    output_length: Length
    hash_runs: list[tuple[_Count, _Count]]
    sub_agents: "list[list[_TurnLine]]" = []


class _ConversationLine(msgspec.Struct):
    turns: list[_TurnLine]
    block_size: Annotated[int, msgspec.Meta(ge=BLOCK_TOKENS, multiple_of=BLOCK_TOKENS)] = BLOCK_TOKENS
    preamble_tokens: Length = COMMON_TOKENS


def read_trace(path: Path) -> Workload:
    lines = read_lines(path)
    if (entries := _entries(path, lines)) is not None:
        return recorded_workload(path.stem, entries)
    if not lines[0][1].lstrip().startswith("{"):
        return read_azure(path, lines)
    (first,) = parse(path, lines[:1], dict)
    if "turns" in first:
        return _conversations(path, lines)
    return read_bailian(path, lines) if "parent_chat_id" in first else read_mooncake(path, lines)


def read_recording(path: Path) -> list[Entry] | None:
    """None if it is a trace of another format."""
    return _entries(path, read_lines(path))


def _entries(path: Path, lines: Lines) -> list[Entry] | None:
    """Lines that are cut short are skipped. A crash leaves one, as does a copy made while pdproxy writes."""
    if '"pdproxy_trace"' not in lines[0][1]:
        return None
    whole = [(at, line) for at, line in lines if line.rstrip().endswith("}") or not line.startswith("{")]
    return parse(path, whole or lines, Entry)


def _conversations(path: Path, lines: Lines) -> Workload:
    conversations = [
        turns
        for (number, _), line in zip(lines, parse(path, lines, _ConversationLine), strict=True)
        if (
            turns := _conversation(
                f"{path}, line {number}", line.turns, line.block_size, line.preamble_tokens
            )
        )
    ]
    if not conversations:
        raise WorkloadError(f"{path} holds no conversation that starts within {MAX_CONTEXT_TOKENS:,} tokens")
    return closed_loop(path.stem, lambda rng: rng.choice(conversations), usual_load=64)


def _conversation(place: str, lines: list[_TurnLine], block_size: int, preamble_tokens: int) -> Conversation:
    scale = block_size // BLOCK_TOKENS
    turns: list[Turn] = []
    for turn in lines:
        if turn.input_length > MAX_CONTEXT_TOKENS:
            break
        if ids := sum(count for _, count in turn.hash_runs):
            check_blocks(f"{place}, turn {len(turns) + 1}", ids, block_size, turn.input_length)
        blocks = turn.input_length // BLOCK_TOKENS
        common = min(min(COMMON_TOKENS, preamble_tokens) // BLOCK_TOKENS, blocks)
        own = tuple((COMMON_IDS + first * scale, count * scale) for first, count in turn.hash_runs)
        runs = ((0, common), *clip(own, common, blocks))
        # A sub-agent has a system prompt of its own, so it shares only what its ids say.
        sub_agents = tuple(
            _conversation(f"{place}, a sub-agent", each, block_size, 0) for each in turn.sub_agents
        )
        request = Request(max(1, turn.input_length), max(1, turn.output_length), runs, sub_agents=sub_agents)
        turns.append(Turn(min(turn.think_s, MAX_THINK_S), request))
    return turns
