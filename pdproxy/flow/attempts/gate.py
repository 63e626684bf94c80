"""Keeps decode's first output from the client until it is known to rest on the right KV."""

from collections.abc import Callable

from pdproxy.fleet.leases import Lease
from pdproxy.upstream.exchange import Exchange


class Gate:
    """Stands between decode's socket and the relay. Within the lease it passes everything on at once."""

    def __init__(self, lease: Lease, exchange: Exchange, is_flowing: Callable[[], bool]) -> None:
        self._lease = lease
        self._exchange = exchange
        self._is_flowing = is_flowing
        self._held: list[bytes] = []
        self._relay = exchange.on_events
        if self._relay is not None:
            exchange.on_events = self._feed

    async def wait(self, check: Callable[[], None]) -> bool:
        """Wait for the leg's end. False, at once, if its output may rest on another request's KV.

        `check` raises if the attempt has been ended meanwhile. What is held then never reaches the client.
        """
        exchange = self._exchange
        while self._held or not exchange.done:
            if not (count := len(self._held)):
                await exchange.wait()
                continue
            # The counters say nothing about what arrives while they are read, unless a token came before.
            if not (self._is_flowing() or await self._lease.was_read_in_time()):
                return False
            check()
            data, self._held = b"".join(self._held[:count]), self._held[count:]
            exchange.set_paused(False)
            self._pass_on(data)
        is_whole_answer = not exchange.streaming and exchange.succeeded
        return not is_whole_answer or await self._lease.was_read_in_time()

    def _feed(self, data: bytes) -> None:
        if self._held or self._lease.may_have_ended:
            self._held.append(data)
            self._exchange.set_paused(True)
            self._exchange.wake()
        else:
            self._pass_on(data)

    def _pass_on(self, data: bytes) -> None:
        assert self._relay is not None
        self._relay(data)
        if not (self._held or self._exchange.done) and self._is_flowing():
            self._exchange.on_events = self._relay
