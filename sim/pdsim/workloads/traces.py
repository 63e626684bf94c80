"""Finds out which format a trace has, and reads pdproxy's own recordings."""

from pathlib import Path

from pdproxy.billing.trace import Entry
from pdsim.workloads.conversations import read_conversations
from pdsim.workloads.lines import Lines, parse, read_lines
from pdsim.workloads.recorded import recorded_workload
from pdsim.workloads.requests import Workload, WorkloadError
from pdsim.workloads.timed import read_azure, read_bailian, read_mooncake
from pdsim.workloads.weka import read_weka

FORMATS = (
    "a recording of pdproxy's, JSON Lines of conversations or in Mooncake's or Bailian's format, "
    "Azure's CSV, and WEKA's JSON files, alone or as a folder"
)


def read_trace(path: Path) -> Workload:
    if path.is_dir():
        return read_weka(path)
    lines = read_lines(path)
    if (entries := _entries(path, lines)) is not None:
        return recorded_workload(path.stem, entries)
    first = lines[0][1].strip()
    if not first.startswith(("{", "[")):
        return read_azure(path, lines)
    if '"turns"' in first:
        return read_conversations(path, lines)
    if any('"requests":' in line for _, line in lines):
        return read_weka(path)
    if '"input_length"' in first or '"timestamp"' in first:
        return read_bailian(path, lines) if '"parent_chat_id"' in first else read_mooncake(path, lines)
    raise WorkloadError(f"{path}, line {lines[0][0]}: this is not a known kind of trace. Those are {FORMATS}")


def read_recording(path: Path) -> list[Entry] | None:
    """None if it is a trace of another format."""
    return _entries(path, read_lines(path))


def _entries(path: Path, lines: Lines) -> list[Entry] | None:
    """Lines that are cut short are skipped. A crash leaves one, as does a copy made while pdproxy writes."""
    if '"pdproxy_trace"' not in lines[0][1]:
        return None
    whole = [(at, line) for at, line in lines if line.rstrip().endswith("}") or not line.startswith("{")]
    return parse(path, whole or lines, Entry)
