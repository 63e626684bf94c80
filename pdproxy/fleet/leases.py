"""Whether prefill still kept a request's KV when decode read it.

Once a lease has ended, vLLM's decode reads whatever lies in those blocks, and answers with status 200. The
proxy sees neither the lease's start nor the read. So a lease is timed from the moment the prefill leg is
sent until decode gives output. If that takes longer than the lease, the prefill's own counters must show
that the KV was kept.

An engine may have been given a shorter lease than its default, and reports that nowhere. So its counters are
read once the shortest possible lease has passed, and the default is relied on only if they tell nothing.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from pdproxy.common.tasks import Tasks
from pdproxy.engines.base import Handshake
from pdproxy.engines.vitals import Expiries, Vitals, total_expiries
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.health import State
from pdproxy.fleet.monitor import Monitor

SHORTEST_LEASE_S = 1.0
"""vLLM takes a whole number of seconds."""
_LOOKS_PER_LEASE = 30
_TRIES = 3
"""A busy server can be slow to give its metrics, and doing without them costs a whole attempt."""


def may_read_late(handshake: Handshake) -> bool:
    """Whether decode is called once prefill has answered, and takes the KV even after its lease."""
    return not (handshake.concurrent or handshake.lease_s is None or handshake.refuses_expired_kv)


class Lease:
    """Make it just before the prefill leg is sent."""

    __slots__ = ("_began_at", "_monitor", "_vitals", "has_counters", "length_s", "prefill")

    def __init__(self, monitor: Monitor, prefill: Endpoint, length_s: float) -> None:
        self.prefill = prefill
        self.length_s = length_s
        self.has_counters = True
        """False once the prefill has answered without them."""
        self._monitor = monitor
        self._began_at = monotonic()
        self._vitals = prefill.server.counters.latest

    @property
    def is_overdue(self) -> bool:
        return monotonic() - self._began_at >= self.length_s

    @property
    def may_have_ended(self) -> bool:
        if monotonic() - self._began_at < min(SHORTEST_LEASE_S, self.length_s):
            return False
        return self.is_overdue or total_expiries(self._vitals) is not None

    async def is_running(self) -> bool:
        """Whether it is known not to have ended by now."""
        return not self.may_have_ended or self.outlived(await self._read())

    async def was_read_in_time(self) -> bool:
        """Ask once decode has given output."""
        if await self.is_running():
            return True
        # The lease that ended may be another request's. Prefill also counts the reads that came too late,
        # but notices them only in its next step, which a probe brings about.
        if not (self.has_counters and await self._monitor.passes_probe(self.prefill)):
            return False
        now = await self._read()
        return now is not None and self._is_current() and now.late_reads == self._before.late_reads

    def outlived(self, reading: Expiries | None) -> bool:
        """Whether no lease at all had ended on its prefill by the time of this reading."""
        if reading is None or not self._is_current():
            return not self.is_overdue
        return reading.leases == self._before.leases

    @property
    def _before(self) -> Expiries:
        return total_expiries(self._vitals) or Expiries()

    def _is_current(self) -> bool:
        """The counters of a server that has restarted are new, and those of one that froze may lag."""
        health = self.prefill.server.health
        return health.state is State.UP and health.changed_at <= self._began_at

    async def _read(self) -> Expiries | None:
        readings = await _read_vitals(self.prefill.server)
        reading = total_expiries(readings or ())
        self.has_counters = readings is None or reading is not None
        return reading


class AbandonedLeases:
    """Closing a connection does not stop a decode leg that is held up on its way, so it may yet read late."""

    def __init__(self, spoil: Callable[[str], None], tasks: Tasks) -> None:
        self._spoil = spoil
        self._tasks = tasks
        self._watched: dict[Server, dict[str, tuple[Lease, float]]] = {}
        """By prefill and by decode's cache: the oldest lease, and the time by which the newest has ended."""

    def watch(self, lease: Lease, cache: str) -> None:
        """Give up the cache that the leg would write to, unless it turns out that the lease never expires."""
        server = lease.prefill.server
        if server not in self._watched:
            self._watched[server] = {}
            self._tasks.spawn(self._watch(server, lease.length_s / _LOOKS_PER_LEASE), f"leases {server.url}")
        oldest, _ = self._watched[server].get(cache, (lease, 0.0))
        self._watched[server][cache] = oldest, monotonic() + 1.1 * lease.length_s

    async def _watch(self, server: Server, pause_s: float) -> None:
        watched = self._watched[server]
        try:
            while watched:
                await asyncio.sleep(pause_s)
                has_left = not server.endpoints
                if not (
                    due := [cache for cache, (each, _) in watched.items() if has_left or each.may_have_ended]
                ):
                    continue
                asked_at = monotonic()
                reading = total_expiries(await _read_vitals(server) or ())
                for cache in due:
                    lease, ended_by = watched[cache]
                    if not (is_sound := not has_left and lease.outlived(reading)):
                        self._spoil(cache)
                    if not is_sound or asked_at > ended_by:
                        del watched[cache]
        finally:
            del self._watched[server]


async def _read_vitals(server: Server) -> list[Vitals] | None:
    """Empty if the server publishes no counters, and None if it does not answer."""
    for _ in range(_TRIES):
        if (readings := await server.counters.read()) or not server.counters.exist:
            return readings
    return None
