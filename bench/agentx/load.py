"""Runs aiperf's AgentX scenario, and reads its log and its records."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from bench.agentx import figures, servers
from pdsim.launch import LaunchError
from tests.real_engines import install
from tests.real_engines.launches import MODEL

VERSION = "0.13.0"
_ENVIRONMENT = {
    "AIPERF_DATASET_MMAP_CACHE_DIR": str(install.CACHE / "aiperf-datasets"),
    "AIPERF_HTTP_X_SESSION_ID_FROM_CORRELATION_ID": "true",
    "AIPERF_HTTP_X_SMG_ROUTING_KEY_FROM_CORRELATION_ID": "true",
    "AIPERF_TIMING_CANCEL_DRAIN_TIMEOUT": "1",
    "DO_NOT_TRACK": "1",
    "TMPDIR": "/dev/shm",
}
_BEGAN = re.compile(rb"Phase profiling \(profiling\) started")
_ENDED = re.compile(rb"Phase profiling \(profiling\) sending complete \| sent=([\d,]+),")


def aiperf() -> Path:
    folder = install.cached(f"aiperf-{VERSION}", lambda new: install.Venv(new).install(f"aiperf=={VERSION}"))
    return folder / "bin/aiperf"


async def play(
    url: str,
    traces: Path,
    conversations: int,
    duration_s: float,
    seed: int,
    folder: Path,
    at_window_edge: Callable[[], Awaitable[None]],
) -> dict:
    """`at_window_edge` is called when the measured window begins, and when it ends."""
    # The override allows a folder of traces and a run under 900 s. It changes nothing else.
    flags = f"""
        --scenario inferencex-agentx-mvp --unsafe-override --custom-dataset-type weka_trace
        --url {url} --endpoint-type chat --streaming --model {MODEL} --use-server-token-count
        --concurrency {conversations} --random-seed {seed} --burst-phase-starts
        --benchmark-duration {duration_s} --benchmark-grace-period {figures.GRACE_S}
        --workers-max 1 --record-processor-service-count 1
        --no-gpu-telemetry --no-server-metrics --ui-type none
    """
    paths = (
        "--input-file",
        traces,
        "--tokenizer",
        servers.model(),
        "--output-artifact-dir",
        folder / "aiperf",
    )
    # In offline mode aiperf takes the tokenizer's folder for the name of a repository.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_OFFLINE")}
    process = await asyncio.create_subprocess_exec(
        *(aiperf(), "profile", *flags.split(), *paths),
        env=environment | _ENVIRONMENT | {"PYTHONUNBUFFERED": "1"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=2**24,
    )
    sent = 0
    with (folder / "aiperf.log").open("wb", buffering=0) as log:
        async for line in process.stdout:
            log.write(line)
            if (ended := _ENDED.search(line)) or _BEGAN.search(line):
                sent = int(ended[1].replace(b",", b"")) if ended else 0
                await at_window_edge()
    status = await process.wait()
    file = folder / "aiperf/profile_export.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    result = read_records(records, sent)
    if (status or not sent) and not result["failed"]:  # aiperf gives up if a request of the warm-up fails.
        raise LaunchError("aiperf failed")
    return result


def read_records(records: list[dict], sent: int) -> dict:
    """aiperf's own summary leaves out the requests that failed and those that were still open."""
    ended = [each for each in records if not each["metadata"]["was_cancelled"]]
    warm_up = [each["metadata"] for each in ended if each["metadata"]["benchmark_phase"] == "warmup"]
    measured = [each for each in ended if each["metadata"]["benchmark_phase"] == "profiling"]
    began_ns = min((each["metadata"]["request_start_ns"] for each in measured), default=0)
    answers = [
        figures.Answer(
            (each["metadata"]["request_end_ns"] - began_ns) / 1e9,
            _metric(each, "time_to_first_token") / 1000,
            _metric(each, "usage_prompt_tokens"),
            _metric(each, "usage_completion_tokens"),
        )
        for each in filter(_is_answer, measured)
    ]
    failed = sum(not _is_answer(each) for each in ended)
    starts = sorted((each["source_trace_id"], each["source_outer_idx"]) for each in warm_up)
    return figures.of_answers(answers) | {
        "failed": failed,
        "failed_in_warm_up": failed - (len(measured) - len(answers)),
        "unfinished": sent - len(measured),
        "warmed_turns": dict(starts),
    }


def _metric(record: dict, name: str):
    return record.get("metrics", {}).get(name, {}).get("value")


def _is_answer(record: dict) -> bool:
    """It has every token that it asked for. A stream that ends in an error event has status 200 too."""
    needed = ("time_to_first_token", "usage_prompt_tokens", "usage_completion_tokens")
    whole = all(_metric(record, name) for name in needed) and not _metric(record, "osl_mismatch_diff_pct")
    return whole and not record.get("error")
