"""Draining: a replica that is shutting down lets its open requests end first."""

import asyncio
from time import monotonic
from typing import Any

from pdproxy.apis.errors import Refusal, busy
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import CLIENT_CLOSED

GRACE_S = 5.0
"""New requests are served for this long, while balancers notice that the replica is not ready."""
_QUIET_S = 1.0
_LOOK_S = 0.05


class Drain:
    def __init__(self) -> None:
        self.began_at: float | None = None
        self.cut = False
        """Time is up, and the open requests are being cancelled."""
        self.open: dict[asyncio.Task[Any], RequestContext] = {}
        self._last_arrival = float("-inf")

    def admit(self, task: asyncio.Task[Any], context: RequestContext) -> None:
        now = context.arrived_at
        if self.began_at is not None and (self.cut or now > self.began_at + GRACE_S):
            raise shutting_down()
        self._last_arrival = now
        self.open[task] = context

    async def run(self, timeout_s: float, hurry: asyncio.Event) -> None:
        self.began_at = monotonic()
        while (now := monotonic()) < self.began_at + timeout_s and not hurry.is_set():
            if not self.open and now > self._last_arrival + _QUIET_S:
                break
            for task, context in self.open.items():
                if context.flex and now > context.arrived_at + _QUIET_S and _is_queued(context):
                    _cut_short(task, context)  # It might wait for hours, and can do that on another replica.
            await asyncio.sleep(_LOOK_S)
        self.cut = True
        for task, context in self.open.items():
            _cut_short(task, context)
        if self.open:
            await asyncio.wait(list(self.open), timeout=2)


def _is_queued(context: RequestContext) -> bool:
    """It waits for a pool, and its client has had no output."""
    progress = context.progress
    is_idle = all(each.ended_at and each.outcome != CLIENT_CLOSED for each in progress.attempts)
    return bool(progress.pool) and is_idle and context.writer.can_restart and not context.writer.answered


def _cut_short(task: asyncio.Task[Any], context: RequestContext) -> None:
    context.progress.cut_short = shutting_down()
    task.cancel()


def shutting_down() -> Refusal:
    return busy(503, "shutting_down", "The proxy is shutting down. Send the request again.")
