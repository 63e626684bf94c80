"""Traces of agents' conversations, which are played in a closed loop."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from pdsim.workloads.lines import Length, Lines, Time, check_blocks, parse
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

MAX_THINK_S = 300.0
MAX_CONTEXT_TOKENS = 262_144
COMMON_TOKENS = 10_240
"""Ids are local to a conversation, but this much of the tools and system prompt is taken as common to all."""

Count = Annotated[int, msgspec.Meta(ge=0)]
WholeBlocks = Annotated[int, msgspec.Meta(ge=BLOCK_TOKENS, multiple_of=BLOCK_TOKENS)]


class TurnLine(msgspec.Struct):
    think_s: Time
    input_length: Length
    output_length: Length
    hash_runs: list[tuple[Count, Count]]
    sub_agents: "list[list[TurnLine]]" = []


class ConversationLine(msgspec.Struct):
    turns: list[TurnLine]
    block_size: WholeBlocks = BLOCK_TOKENS
    preamble_tokens: Length = COMMON_TOKENS


def read_conversations(path: Path, lines: Lines) -> Workload:
    parsed = zip(lines, parse(path, lines, ConversationLine), strict=True)
    return drawn_from(path, (conversation(f"{path}, line {number}", line) for (number, _), line in parsed))


def drawn_from(path: Path, conversations: Iterable[Conversation]) -> Workload:
    kept = [turns for turns in conversations if turns]
    if not kept:
        raise WorkloadError(f"{path} holds no conversation that starts within {MAX_CONTEXT_TOKENS:,} tokens")
    return closed_loop(path.stem, lambda rng: rng.choice(kept), usual_load=64)


def conversation(place: str, line: ConversationLine, max_think_s: float = MAX_THINK_S) -> Conversation:
    scale = line.block_size // BLOCK_TOKENS
    turns: list[Turn] = []
    for turn in line.turns:
        if turn.input_length > MAX_CONTEXT_TOKENS:
            break
        if ids := sum(count for _, count in turn.hash_runs):
            check_blocks(f"{place}, turn {len(turns) + 1}", ids, line.block_size, turn.input_length)
        blocks = turn.input_length // BLOCK_TOKENS
        common = min(min(COMMON_TOKENS, line.preamble_tokens) // BLOCK_TOKENS, blocks)
        own = tuple((COMMON_IDS + first * scale, count * scale) for first, count in turn.hash_runs)
        runs = ((0, common), *clip(own, common, blocks))
        # A sub-agent has a system prompt of its own, so it shares only what its ids say.
        sub_agents = tuple(
            conversation(f"{place}, a sub-agent", ConversationLine(each, line.block_size, 0), max_think_s)
            for each in turn.sub_agents
        )
        request = Request(max(1, turn.input_length), max(1, turn.output_length), runs, sub_agents=sub_agents)
        turns.append(Turn(min(turn.think_s, max_think_s), request))
    return turns
