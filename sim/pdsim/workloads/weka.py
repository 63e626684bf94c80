"""The traces of WEKA's kv-cache-tester: a JSON file for each conversation, with its sub-agents inside."""

from pathlib import Path

import msgspec

from pdsim.workloads.conversations import (
    ConversationLine,
    Count,
    TurnLine,
    WholeBlocks,
    conversation,
    drawn_from,
)
from pdsim.workloads.lines import Length, Time, read_lines
from pdsim.workloads.requests import BLOCK_TOKENS, Workload, WorkloadError, merged


class _Call(msgspec.Struct, tag="n", kw_only=True):
    t: Time
    input_length: Length = msgspec.field(name="in")
    output_length: Length = msgspec.field(name="out")
    hash_ids: list[Count] = []
    api_time: Time | None = None
    """How long the recorded answer took."""


class _StreamedCall(_Call, tag="s"):
    pass


class _SubAgent(msgspec.Struct, tag="subagent"):
    t: Time
    requests: "list[_Call | _StreamedCall | _SubAgent]"


class _Trace(msgspec.Struct):
    requests: list[_Call | _StreamedCall | _SubAgent]
    block_size: WholeBlocks = BLOCK_TOKENS
    tool_tokens: Length = 0
    system_tokens: Length = 0


def files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for pattern in ("*.json", "*.json.gz") for file in path.glob(pattern))
    return sorted(file for file in files if not file.name.startswith("."))


def read_weka(path: Path) -> Workload:
    if not (files := files_of(path)):
        raise WorkloadError(f"{path} has no .json file. A folder is read as WEKA's traces, one in each file")
    return drawn_from(path, (conversation(str(file), read_file(file)) for file in files))


def read_file(file: Path) -> ConversationLine:
    try:
        trace = msgspec.json.decode("".join(line for _, line in read_lines(file)), type=_Trace)
    except (msgspec.DecodeError, RecursionError) as error:
        raise WorkloadError(f"{file} is not one of WEKA's traces: {error}") from error
    turns, _ = _turns(trace.requests, 0.0, 0.0)
    return ConversationLine(turns, trace.block_size, trace.tool_tokens + trace.system_tokens)


def _turns(
    entries: list[_Call | _StreamedCall | _SubAgent], start_s: float, free_s: float
) -> tuple[list[TurnLine], float]:
    """The turns of an agent that began at `start_s`, and when it ended. Its first pause is from `free_s`.

    A pause runs from the end of the previous answer, or of the last sub-agent that this answer started.
    """
    # Some files count a sub-agent's times from its own start, and others from the conversation's.
    offset_s = start_s if entries and entries[0].t < start_s else 0.0
    turns: list[TurnLine] = []
    answered_s = free_s
    for entry in entries:
        at_s = offset_s + entry.t
        if isinstance(entry, _SubAgent):
            own, ended_s = _turns(entry.requests, at_s, answered_s)
            free_s = max(free_s, ended_s)
            if not turns:  # The trace lacks the request that started it.
                turns, answered_s = own, free_s
            elif own:
                turns[-1].sub_agents.append(own)
        else:
            runs = merged((block, 1) for block in entry.hash_ids)
            turns.append(
                TurnLine(max(0.0, at_s - free_s), entry.input_length, entry.output_length, list(runs))
            )
            answered_s = free_s = at_s + (entry.api_time or 0.0)
    return turns, free_s
