"""Runs several copies of the proxy on the same ports, and keeps them running."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import structlog

from pdproxy.process.stderr import write_or_drop

STARTUP_S = 10.0
"""A worker that fails this soon after the start is not restarted, because it would only fail again."""
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
POLL_S = 0.1
MAX_MESSAGE_CHARS = 2000
"""Small enough that writing it to a pipe cannot block."""

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

log = structlog.get_logger()


def claim_port(host: str, port: int) -> int:
    """Raise OSError if the port is taken, and turn 0 into a free port.

    SO_REUSEPORT would let the workers share the port with another pdproxy, with no error.
    """
    family, _, _, _, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)
        return int(probe.getsockname()[1])


def supervise(count: int, serve_one: Callable[[int], None]) -> int:
    """Run `serve_one(index)` in `count` forked processes until SIGTERM or SIGINT. Return the exit status.

    Call it before any event loop or thread exists. `serve_one` binds its ports with SO_REUSEPORT, returns
    once a signal has made it drain, and raises SystemExit with a message if it cannot start.
    """
    return _Supervisor(count, serve_one).run()


@dataclass
class _Worker:
    index: int
    process: BaseProcess | None = None
    exit_message: Connection | None = None
    start_at: float = 0.0
    backoff_s: float = 0.0


class _Supervisor:
    def __init__(self, count: int, serve_one: Callable[[int], None]) -> None:
        self._workers = [_Worker(index) for index in range(count)]
        self._serve_one = serve_one
        self._lifeline = os.pipe()
        self._began = time.monotonic()
        self._stopping = False
        self._status = 0

    def run(self) -> int:
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self._forward(number))
        while not self._stopping or any(worker.process for worker in self._workers):
            for worker in self._workers:
                if worker.process is None and worker.start_at <= time.monotonic():
                    self._start(worker)
                elif worker.process is not None and worker.process.exitcode is not None:
                    self._handle_exit(worker, worker.process.exitcode)
            wait([worker.process.sentinel for worker in self._workers if worker.process], POLL_S)
        return self._status

    def _forward(self, number: int) -> None:
        self._stopping = self._stopping or number != signal.SIGHUP
        for worker in self._workers:
            if worker.process and worker.process.pid and worker.process.exitcode is None:
                os.kill(worker.process.pid, number)

    def _start(self, worker: _Worker) -> None:
        # Blocked across the fork, so that no signal misses the child or runs this class's handler in it.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            if not self._stopping:
                forking = multiprocessing.get_context("fork")
                worker.exit_message, outlet = forking.Pipe(duplex=False)
                worker.process = forking.Process(target=self._work, args=(worker.index, outlet))
                worker.process.start()
                worker.start_at = time.monotonic()
                outlet.close()
                log.info("worker started", worker=worker.index, pid=worker.process.pid)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _handle_exit(self, worker: _Worker, status: int) -> None:
        message, now = _read_exit_message(worker.exit_message), time.monotonic()
        worker.process = None
        if self._stopping:
            self._status = self._status or max(status, 0)
        elif status > 0 and not worker.backoff_s and now - self._began < STARTUP_S:
            write_or_drop((message or f"worker {worker.index} could not start").encode(errors="replace"))
            self._status = status
            self._forward(signal.SIGTERM)
        else:
            settled = now - worker.start_at > MAX_BACKOFF_S
            worker.backoff_s = FIRST_BACKOFF_S if settled else min(2 * worker.backoff_s, MAX_BACKOFF_S)
            worker.backoff_s = max(worker.backoff_s, FIRST_BACKOFF_S)
            worker.start_at = now + worker.backoff_s
            log.warning(
                "worker ended",
                worker=worker.index,
                status=status,
                message=message,
                restart_in_s=worker.backoff_s,
            )

    def _work(self, index: int, exit_message: Connection) -> None:
        """Runs in the forked worker. The reason for a failure goes to the supervisor through the pipe."""
        os.close(self._lifeline[1])
        threading.Thread(target=_die_with_parent, args=(self._lifeline[0],), daemon=True).start()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        try:
            self._serve_one(index)
        except SystemExit as stop:
            if not isinstance(stop.code, str):
                raise
            exit_message.send(stop.code[:MAX_MESSAGE_CHARS])
            sys.exit(1)
        except Exception:
            exit_message.send(traceback.format_exc()[-MAX_MESSAGE_CHARS:])
            sys.exit(1)


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Returns only when the last holder of the other end, the parent, is gone.
    os._exit(1)


def _read_exit_message(pipe: Connection | None) -> str:
    if pipe is None:
        return ""
    with pipe:
        try:
            return str(pipe.recv()) if pipe.poll() else ""
        except EOFError:
            return ""
