"""Traffic to play: recorded traces, and built-in synthetic workloads."""

from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from pdsim.workloads.requests import BLOCK_TOKENS, Conversation, Request, Turn, Workload, WorkloadError
from pdsim.workloads.synthetic import BUILT_IN
from pdsim.workloads.traces import read_trace
from pdsim.workloads.weka import files_of

__all__ = [
    "BLOCK_TOKENS",
    "BUILT_IN",
    "Conversation",
    "Request",
    "Turn",
    "Workload",
    "WorkloadError",
    "open_workload",
]


def open_workload(name_or_path: str) -> Workload:
    """A built-in workload by its name, or a trace by the path of its file or folder."""
    if (name := name_or_path.lower()) in BUILT_IN:
        return BUILT_IN[name]
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise WorkloadError(
            f"{name_or_path} is neither a file nor a built-in workload ({', '.join(BUILT_IN)})"
        )
    workload = read_trace(path)
    return replace(workload, digest=xxh3_64_hexdigest(b"".join(map(Path.read_bytes, files_of(path)))))
