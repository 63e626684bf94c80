"""JSON logs on standard error, written so that a slow reader never stalls a request."""

import logging
import select
import sys
import time
from collections.abc import Callable, MutableMapping
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any, BinaryIO

import orjson
import structlog

from pdproxy.common.line_queue import LineQueue

_MAX_WAITING_LINES = 50_000
_FLUSH_EVERY_S = 0.05

log = structlog.get_logger()


class LineWriter(LineQueue):
    """Writes lines in batches from a thread of its own, and counts those that it cannot write."""

    def __init__(self, file: BinaryIO, *, shared: bool = False) -> None:
        """With `shared`, other processes write to the same file, and must not cut into a line."""
        self._batch_bytes = select.PIPE_BUF if shared else sys.maxsize  # A pipe keeps this much together.
        self._no_room = self._unwritten = 0  # Each thread updates only one of these.
        self._file = file
        super().__init__("log", _FLUSH_EVERY_S)

    @property
    def dropped(self) -> int:
        return self._no_room + self._unwritten

    def write(self, line: bytes) -> None:
        if len(self._lines) < _MAX_WAITING_LINES:
            self._lines.append(line)
        else:
            self._no_room += 1

    debug = info = warning = error = critical = write  # structlog calls these.

    async def write_surely(self, lines: list[bytes]) -> bool:
        """These are never dropped for want of room. Waits for the reader, and says whether it got them."""
        unwritten = self._unwritten
        self._lines.extend(lines)
        await self._flushed()
        return self._unwritten == unwritten

    def close(self) -> None:
        self._stop(timeout_s=2)

    def _flush(self) -> None:
        batch = bytearray()
        for _ in range(len(self._lines)):
            line = self._lines.popleft()
            if batch and len(batch) + len(line) >= self._batch_bytes:
                self._write_batch(bytes(batch))
                batch.clear()
            batch += line + b"\n"
        self._write_batch(bytes(batch))

    def _write_batch(self, lines: bytes) -> None:
        rest = memoryview(lines)
        try:
            while rest:
                written = self._file.write(rest)
                if written is None:  # A full pipe that another process has made non-blocking.
                    time.sleep(_FLUSH_EVERY_S)
                rest = rest[written or 0 :]
        except OSError:
            self._unwritten += bytes(rest).count(b"\n")


_writer: LineWriter | None = None
_logs_info = True


class _Bridge(logging.Handler):
    """Writes the warnings of libraries in the same form as our own lines."""

    def emit(self, record: logging.LogRecord) -> None:
        log.warning("library", source=record.name, message=record.getMessage(), exc_info=record.exc_info)


def configure(level: str, *, shared: bool = False) -> LineWriter:
    global _writer, _logs_info
    _writer = LineWriter(open(sys.stderr.fileno(), "wb", buffering=0, closefd=False), shared=shared)  # noqa: SIM115
    _logs_info = level in ("debug", "info")
    _configure(level, _writer, cache=True)
    return _writer


def dropped_lines() -> int:
    return _writer.dropped if _writer else 0


async def error_surely(event: str, lines: list[dict[str, Any]]) -> bool:
    """Log an event for each of these sets of fields, and wait until the log's reader can have them."""
    if _writer is not None:
        return await _writer.write_surely(
            [_render(None, "error", {"event": event, **each}) for each in lines]
        )
    for fields in lines:
        log.error(event, **fields)
    return True


def configure_unbuffered(level: str, write: Callable[[bytes], None] | None = None) -> None:
    """Log without a thread, as a process that forks must. `write` takes each line in place of stderr."""
    write = write or structlog.BytesLogger(sys.stderr.buffer).msg
    output = SimpleNamespace(debug=write, info=write, warning=write, error=write, critical=write)
    _configure(level, output, cache=False)


def _configure(level: str, output: object, *, cache: bool) -> None:
    structlog.configure(
        processors=[structlog.processors.format_exc_info, _render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: output,
        cache_logger_on_first_use=cache,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Bridge()], force=True)


def _render(_: Any, level: str, fields: MutableMapping[str, Any]) -> bytes:
    return _encode({"time": datetime.now(UTC), "level": level, "event": fields.pop("event"), **fields})


def _encode(line: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(line, default=str, option=orjson.OPT_UTC_Z)
    except TypeError:  # A lone surrogate, or a huge integer.
        return orjson.dumps({key: _encodable(value) for key, value in line.items()}, option=orjson.OPT_UTC_Z)


def _encodable(value: Any) -> Any:
    try:
        orjson.dumps(value)
    except TypeError:
        return ascii(value).strip("'")
    return value


def logs_requests() -> bool:
    return _logs_info


def write_info(line: dict[str, Any]) -> None:
    """Write a line that has its own time, level and event. Through structlog it would cost twice as much."""
    if _writer is None:
        log.info(**line)
    else:
        _writer.write(_encode(line))
