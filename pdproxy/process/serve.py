"""Starting and stopping the proxy: signals, limits, and one process or several workers."""

import asyncio
import resource
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import structlog
import uvloop

from pdproxy.app.parts import Worker
from pdproxy.app.reloading import Reloader
from pdproxy.app.replica import App, listen_error
from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError, Source
from pdproxy.observe import logs
from pdproxy.process.garbage import collect_garbage
from pdproxy.process.stderr import write_or_drop
from pdproxy.process.workers import claim_port, supervise
from pdproxy.settings import Settings

_SAME_SIGNAL_S = 0.5
"""A worker can get one signal twice: from the terminal, and from its supervisor."""

log = structlog.get_logger()


def serve(settings: Settings, source: Source) -> int:
    """Run until a signal. Raises ConfigError if it cannot start."""
    with suppress(ValueError, OSError):  # Each stream takes two or three descriptors.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    reloader = Reloader(source, settings)
    if settings.workers == 1:
        _run(settings, reloader, None)
        return 0
    ports = {"port": _claim(settings.host, settings.port, "--port")}
    ports["admin_port"] = _claim(settings.admin_host, settings.admin_port, "--admin-port")
    logs.configure_unbuffered(settings.log_level, write_or_drop)
    with TemporaryDirectory(prefix="pdproxy-") as folder:
        serve_one = partial(_run_worker, settings.model_copy(update=ports), reloader, Path(folder))
        return supervise(settings.workers, serve_one)


def _claim(host: str, port: int, flag: str) -> int:
    try:
        return claim_port(host, port)
    except OSError as error:
        raise listen_error(host, port, flag, error) from None


def _run_worker(settings: Settings, reloader: Reloader, folder: Path, index: int) -> None:
    try:
        _run(settings, reloader, Worker(index, folder))
    except ConfigError as error:
        raise SystemExit(f"pdproxy: {error}") from None


def _run(settings: Settings, reloader: Reloader, worker: Worker | None) -> None:
    writer = logs.configure(settings.log_level, shared=worker is not None)
    try:
        uvloop.run(_until_signalled(settings, reloader, worker))
    finally:
        writer.close()


async def _until_signalled(settings: Settings, reloader: Reloader, worker: Worker | None) -> None:
    """The first signal drains. A later Ctrl-C cuts the drain short."""
    stop, hurry, stopped_at = asyncio.Event(), asyncio.Event(), 0.0

    def on_signal(number: int) -> None:
        nonlocal stopped_at
        if not stop.is_set():
            stopped_at = monotonic()
            stop.set()
        elif number == signal.SIGINT and monotonic() > stopped_at + _SAME_SIGNAL_S:
            hurry.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.ask)
    app = App(settings, worker)
    app.before_listening = partial(reloader.catch_up, app) if worker else None
    async with app, reloader.watching(app):
        tasks = Tasks()
        tasks.keep_running(partial(collect_garbage, app.clients.drain.open.__len__), "garbage collection")
        await stop.wait()
        log.info("draining", open_requests=len(app.clients.drain.open))
        await app.clients.drain.run(settings.drain_timeout_s, hurry)
        await tasks.close()
    if app.lost_records:
        raise SystemExit(1)  # The log is blocked, so the exit status is all that can say so.
