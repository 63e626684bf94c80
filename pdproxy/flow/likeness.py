"""The evidence that a prefill server would give the answers that decode gives, so that it may be lent.

Servers are asked only when lending is first wanted, so a fleet that never needs it gets no such requests.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic

from pdproxy.engines.base import Traits
from pdproxy.fleet.catalogue import base_models
from pdproxy.fleet.checking import UNREADABLE
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.pool import Pool
from pdproxy.flow.aside import ask, send_aside
from pdproxy.routing.claims import DECODE, PREFILL

_TIMEOUT_S = 120.0  # Decode is full, so the question waits in its queue.
_ASK_AGAIN_S = 60.0
_send = partial(send_aside, timeout_s=_TIMEOUT_S)


class Likeness:
    def __init__(self, pool: Pool, on_change: Callable[[], None]) -> None:
        self._pool = pool
        self._on_change = on_change
        self._traits: dict[Server, Traits] = {}
        self._asked_at: dict[Server, float] = {}

    def differences(self, prefill: Endpoint) -> list[str] | None:
        """The flags in which it differs from the decode servers that it pairs with. None without evidence."""
        if (own := self._traits.get(prefill.server)) is None:
            return None
        known = filter(None, (self._traits.get(each.server) for each in self._partners(prefill)))
        found = ([flag for flag in own if own[flag] != theirs[flag]] for theirs in known)
        return min(found, key=len, default=None)

    def alike(self) -> set[str]:
        return {each.name for each in self._pool.usable[PREFILL] if self.differences(each) == []}

    def want(self, name: str) -> None:
        """Begin to gather the evidence that is missing about a prefill endpoint."""
        now, prefill = monotonic(), self._pool.endpoints.get(name)
        for endpoint in self._unknown(prefill) if prefill else ():
            if now - self._asked_at.get(endpoint.server, -_ASK_AGAIN_S) >= _ASK_AGAIN_S:
                self._asked_at[endpoint.server] = now
                self._pool.access.tasks.spawn(self._read(endpoint), f"traits {endpoint.name}")

    async def examine(self, prefills: Iterable[Endpoint]) -> None:
        """Gather the evidence that is missing, and wait for it."""
        unknown = {each for prefill in prefills for each in self._unknown(prefill)}
        await asyncio.gather(*map(self._read, unknown))

    def forget(self, server: Server) -> None:
        """It has left, or may have come back with other flags."""
        self._traits.pop(server, None)
        self._asked_at.pop(server, None)

    def _partners(self, prefill: Endpoint) -> list[Endpoint]:
        return [each for each in self._pool.usable[DECODE] if each.pairing == prefill.pairing]

    def _unknown(self, prefill: Endpoint) -> list[Endpoint]:
        """One decode server stands for them all."""
        partners = self._partners(prefill)
        stand_ins = [] if any(each.server in self._traits for each in partners) else partners[:1]
        return [each for each in (prefill, *stand_ins) if each.server not in self._traits]

    async def _read(self, endpoint: Endpoint) -> None:
        server, handshake = endpoint.server, self._pool.handshake
        model = next(iter(base_models(endpoint.models)), "")
        asked_at = self._asked_at.setdefault(server, monotonic())
        with suppress(*UNREADABLE):
            async with asyncio.timeout(_TIMEOUT_S):
                _, facts = await server.routes.get(handshake.facts_path or "")
                traits = await handshake.read_traits(model, facts, partial(ask, endpoint, send=_send))
            if traits and self._asked_at.get(server) == asked_at:
                self._traits[server] = traits | {"--max-model-len": endpoint.facts.context_tokens}
                self._on_change()
