"""How engines and other regions are asked about themselves."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.fleet.health import LONG_AGO, Signal
from pdproxy.upstream.origin import IDLE_S, Origin

FETCH_ERRORS = (aiohttp.ClientError, TimeoutError)
UNREADABLE = (*FETCH_ERRORS, *SHAPE_ERRORS)
NO_SUCH_ROUTE = (404, 405)
_MAX_BYTES = 16 * 1024 * 1024
_STARTS_IN_A_TURN = 4


T = TypeVar("T")


class Fetched(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Access:
    """How a pool's engines are reached."""

    session: aiohttp.ClientSession
    headers: Mapping[str, str]
    tls: ssl.SSLContext | None
    timeout_s: float
    connect_timeout_s: float
    tasks: Tasks
    _routine: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_IN_A_TURN))
    _urgent: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_IN_A_TURN))

    async def take_turn(self, *, routine: bool = False) -> None:
        """Lets a few calls start in each turn of the event loop, so that hundreds of them cannot stall it.
        Calls to an endpoint in doubt do not wait behind the routine ones."""
        async with self._routine if routine else self._urgent:
            await asyncio.sleep(0)


class ServerRoutes:
    """One server's routes, and the one record of those that it lacks."""

    def __init__(self, url: str, access: Access) -> None:
        self.url = url
        self.access = access
        self.lacking: set[str] = set()
        """Each call to one of these would be one more error in the engine's log."""

    def among(self, paths: Iterable[str]) -> list[str]:
        """Those that it may have."""
        return [path for path in paths if path not in self.lacking]

    async def get(self, path: str, timeout_s: float | None = None) -> tuple[int, bytes]:
        """Raises one of FETCH_ERRORS."""
        access, timeout_s = self.access, timeout_s or self.access.timeout_s
        status, body, _ = await fetch(access.session, self.url + path, access.headers, access.tls, timeout_s)
        if status in NO_SUCH_ROUTE:
            self.lacking.add(path)
        elif status == 200:
            self.lacking.discard(path)
        return status, body

    async def get_json(self, path: str) -> Any:
        """None if the engine has no such route, or does not answer."""
        with suppress(*UNREADABLE):
            status, raw = await self.get(path)
            return loads(raw) if status == 200 else None
        return None


class Readings(Generic[T]):
    """Asks a server one thing, never twice at once. Those who ask before a reading begins share it."""

    def __init__(
        self, read: Callable[[], Awaitable[T]], access: Access, name: str, rest_s: float = 0
    ) -> None:
        """The server is left alone for `rest_s` after each reading."""
        self._read = read
        self._rest_s = rest_s
        self._access = access
        self._name = name
        self._one_at_a_time = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None
        self._ended_at = LONG_AGO

    def ask(self) -> asyncio.Task[T]:
        """A reading that begins after this call."""
        self._next = self._next or self._access.tasks.spawn(self._run(), self._name)
        return self._next

    def refresh(self, max_age_s: float) -> None:
        """Begin one, unless one is on its way or the last is younger than this."""
        if not self._one_at_a_time.locked() and monotonic() - self._ended_at >= max_age_s:
            self.ask()

    async def _run(self) -> T:
        async with self._one_at_a_time:
            await asyncio.sleep(self._ended_at + self._rest_s - monotonic())
            await self._access.take_turn()
            self._next = None
            reading = await self._read()
            self._ended_at = monotonic()
            return reading


async def keep_checking(
    origin: Origin, check: Callable[[Callable[[], bool]], Awaitable[None]], interval_s: float
) -> None:
    """`check` is given a way to ask whether the server has sent anything to a request since the check began.

    A server that has is only busy, even if the check itself timed out.
    """

    async def check_once() -> None:
        reads = origin.reads()
        await check(lambda: origin.reads() != reads)
        origin.close_idle(IDLE_S)

    await repeat(check_once, interval_s)


async def fetch(
    session: aiohttp.ClientSession,
    url: str,
    headers: Mapping[str, str],
    tls: ssl.SSLContext | None,
    timeout_s: float,
) -> Fetched:
    """A GET, bounded in time and size. Raises one of FETCH_ERRORS."""
    async with (
        asyncio.timeout(timeout_s),
        session.get(url, headers=headers, ssl=tls or True, allow_redirects=False) as response,
    ):
        body = bytearray()
        while len(body) < _MAX_BYTES and (chunk := await response.content.readany()):
            body += chunk
        return Fetched(response.status, bytes(body), response.headers)


def diagnose(error: Exception, path: str) -> tuple[Signal, str]:
    """What a failed GET of `path` says about the server's health, and the words for an operator."""
    if isinstance(error, TimeoutError):
        return Signal.TIMED_OUT, f"{path} timed out"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = "refused" if isinstance(error.os_error, ConnectionRefusedError) else error.os_error
        return Signal.REFUSED, f"cannot connect: {cause}"
    return Signal.FAILED, f"{path} failed: {type(error).__name__}"


def complaint(path: str, status: int) -> str:
    return f"{path} answered {status}" + ("; check engine_api_key" if status in (401, 403) else "")
