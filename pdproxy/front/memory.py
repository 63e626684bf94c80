"""The bytes that are held for clients, and which request gives way when they exceed `max_buffered_bytes`."""

import asyncio
from collections import Counter
from typing import Any

from pdproxy.apis.errors import Refusal, busy
from pdproxy.flow.context import Progress, RequestContext


class Memory:
    def __init__(self, limit_bytes: int) -> None:
        self.held_bytes = 0
        self._limit_bytes = limit_bytes
        self._holders: dict[Progress, tuple[RequestContext, asyncio.Task[Any] | None]] = {}

    def hold(self, context: RequestContext, size_bytes: int) -> None:
        """Count more bytes, until the request is released. Call it from the request's own task.

        If they do not fit, other requests are cancelled to make room, or else this raises a Refusal.
        """
        context.progress.buffered_bytes += size_bytes
        self.held_bytes += size_bytes
        self._holders[context.progress] = context, asyncio.current_task()
        while self.held_bytes > self._limit_bytes:
            shed = self._least_entitled(context)
            if shed.progress is context.progress or (task := self._holders[shed.progress][1]) is None:
                raise _memory_full()
            shed.progress.cut_short = _memory_full()
            task.cancel()
            self.release(shed)

    def release(self, context: RequestContext) -> None:
        self.held_bytes -= context.progress.buffered_bytes
        context.progress.buffered_bytes = 0
        self._holders.pop(context.progress, None)

    def _least_entitled(self, asking: RequestContext) -> RequestContext:
        """The newest request of the tenant that holds most for its share, among the lowest priority.

        A request that has reached an engine is spared, unless its tenant holds over half of all the bytes.
        """
        held: Counter[str] = Counter()
        for each, _ in self._holders.values():
            held[each.tenant] += each.progress.buffered_bytes

        def may_go(each: RequestContext) -> bool:
            if each.tenant == asking.tenant:
                return each.progress is asking.progress or each.priority < asking.priority
            return not each.progress.attempts or 2 * held[each.tenant] > self._limit_bytes

        running = (each for each, task in self._holders.values() if task and not task.done())
        return max(
            filter(may_go, running),
            key=lambda each: (
                -each.priority,
                held[each.tenant] / each.share,
                not each.progress.attempts,
                each.arrived_at,
            ),
            default=asking,
        )


def _memory_full() -> Refusal:
    return busy(503, "memory_full", "The proxy holds too many requests. Try again shortly.")
