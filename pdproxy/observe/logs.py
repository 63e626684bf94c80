"""JSON logs on standard error, written so that a slow reader never stalls a request."""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import MutableMapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, BinaryIO

import orjson
import structlog

from pdproxy.observe.report import Report

_MAX_WAITING_LINES = 50_000
_FLUSH_EVERY_S = 0.05

log = structlog.get_logger()


class LineWriter:
    """Writes lines in batches from a thread of its own, and counts those it has no room for."""

    def __init__(self, file: BinaryIO) -> None:
        self.dropped = 0
        self._file = file
        self._lines: deque[bytes] = deque()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        if len(self._lines) < _MAX_WAITING_LINES:
            self._lines.append(line)
        else:
            self.dropped += 1

    debug = info = warning = error = critical = write  # structlog calls these.

    def close(self) -> None:
        self._closing = True
        self._thread.join(2)

    def _run(self) -> None:
        while not self._closing or self._lines:
            if not self._lines:
                time.sleep(_FLUSH_EVERY_S)
                continue
            batch = memoryview(b"".join([self._lines.popleft() + b"\n" for _ in range(len(self._lines))]))
            with suppress(OSError):
                while batch:
                    batch = batch[self._file.write(batch) or 0 :]
            time.sleep(_FLUSH_EVERY_S)


class _Bridge(logging.Handler):
    """Libraries' warnings, in the same form as ours."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("library", source=record.name, message=record.getMessage(), exc_info=record.exc_info)


def configure(level: str) -> LineWriter:
    writer = LineWriter(open(sys.stderr.fileno(), "wb", buffering=0, closefd=False))  # noqa: SIM115
    _configure(level, writer, cache=True)
    return writer


def configure_unbuffered(level: str) -> None:
    """For a process that forks, and so must have no thread."""
    _configure(level, structlog.BytesLogger(sys.stderr.buffer), cache=False)


def _configure(level: str, output: object, *, cache: bool) -> None:
    structlog.configure(
        processors=[structlog.processors.format_exc_info, _render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: output,
        cache_logger_on_first_use=cache,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Bridge()], force=True)


def _render(_: Any, level: str, fields: MutableMapping[str, Any]) -> bytes:
    line = {"time": datetime.now(UTC), "level": level, "event": fields.pop("event"), **fields}
    try:
        return orjson.dumps(line, default=str, option=orjson.OPT_UTC_Z)
    except TypeError:  # A lone surrogate, or a huge integer.
        return orjson.dumps({key: ascii(value).strip("'") for key, value in line.items()})


def log_request(report: Report) -> None:
    usage, ttft_s = report.usage, report.ttft_s
    rare = {
        "tenant": report.tenant,
        "slices": report.slices,
        "retries": report.retries,
        "resumes": report.resumes,
        "anomalies": report.anomalies,
        "usage_is_estimate": report.usage_is_estimate,
    }
    log.info(
        "request",
        request_id=report.id,
        route=report.route,
        status=report.status,
        outcome=report.outcome,
        pool=report.pool,
        model=report.model,
        session=report.session,
        stream=report.stream,
        prefill=report.prefill,
        decode=report.decode,
        mode=report.mode,
        placement=report.placement,
        prompt_tokens=usage.prompt,
        cached_tokens=usage.cached,
        output_tokens=usage.output,
        waited_ms=int(report.waited_s * 1000),
        ttft_ms=None if ttft_s is None else int(ttft_s * 1000),
        duration_ms=int((report.ended_at - report.arrived_at) * 1000),
        **{key: value for key, value in rare.items() if value},
    )
