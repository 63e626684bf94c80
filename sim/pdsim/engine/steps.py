"""How an engine shares its steps among the prompts that wait to be computed."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from pdsim.engine.cache import Hit, Tiers
from pdsim.engine.settings import Settings

# Ranks that step together each run attention for their own tokens, and share the work of the experts.
_BUSIEST_RANK_SHARE = 0.7


@dataclass(eq=False)
class Prefill:
    """One prompt, from its arrival until its last token is computed."""

    cache: Tiers
    chain: list[int]
    tokens: int
    use_cache: bool
    most_offloaded: int | None = None
    arrived_at: float = field(default_factory=monotonic)
    hit: Hit | None = None
    """What the cache held when the prompt got its first step."""
    computed_tokens: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def look_up(self) -> Hit:
        return self.hit or (self.cache.match(self.chain, self.tokens) if self.use_cache else Hit())

    def left_tokens(self) -> int:
        return self.tokens - self.look_up().tokens - self.computed_tokens

    def keep(self) -> None:
        """Put what has been computed in the cache."""
        if self.hit is not None:
            blocks = (self.hit.tokens + self.computed_tokens) // self.cache.block_tokens
            self.cache.store(self.chain[:blocks], self.hit.corrupt, self.most_offloaded)


Batch = dict[Prefill, int]
"""How many tokens of each prompt a rank computes in one step."""


class Steps:
    """The steps of one rank, or of all the ranks that step together."""

    def __init__(self, settings: Settings, ranks: int, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `ends_at`, the end of the step in progress, has changed."""
        self._settings = settings
        self._queues: list[list[Prefill]] = [[] for _ in range(ranks)]
        self._on_change = on_change
        self._in_step: set[Prefill] = set()
        self._abandoned = asyncio.Event()
        self.ends_at = 0.0
        self._runner: asyncio.Task[None] | None = None

    async def compute(self, prefill: Prefill, rank: int) -> None:
        queue = self._queues[rank % len(self._queues)]
        queue.append(prefill)
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())  # It ends when the queues are empty.
        try:
            await prefill.done.wait()
        finally:
            if not prefill.done.is_set():
                self._withdraw(prefill, queue)

    def begun(self) -> Batch:
        """The prompts that have had a step, each with the tokens whose KV it holds."""
        prefills = (each for queue in self._queues for each in queue if each.hit is not None)
        return {each: each.tokens - each.left_tokens() + self._in_this_step(each) for each in prefills}

    def _in_this_step(self, prefill: Prefill) -> int:
        """Without `step_tokens`, one step stands for all of a prompt's chunks, so it can be partly done."""
        if self._settings.step_tokens or prefill not in self._in_step or math.isinf(self._settings.speed):
            return 0
        to_go = (
            max(0.0, self.ends_at - monotonic()) * self._settings.speed * self._settings.prefill_tokens_per_s
        )
        return max(0, prefill.left_tokens() - math.ceil(to_go))

    def _withdraw(self, prefill: Prefill, queue: list[Prefill]) -> None:
        queue.remove(prefill)
        prefill.computed_tokens += self._in_this_step(prefill)
        prefill.keep()
        self._in_step.discard(prefill)
        if not self._in_step:
            self._abandoned.set()

    async def _run(self) -> None:
        while any(self._queues):
            batches = [self._plan(queue) for queue in self._queues]
            self._in_step = {prefill for batch in batches for prefill in batch}
            await self._take(self._begin(batches))
            for queue, batch in zip(self._queues, batches, strict=True):
                for prefill in [each for each in batch if each in self._in_step]:
                    prefill.computed_tokens += batch[prefill]
                    if not prefill.left_tokens():
                        queue.remove(prefill)
                        prefill.keep()
                        prefill.done.set()

    def _plan(self, queue: list[Prefill]) -> Batch:
        settings = self._settings
        if settings.scheduling == "shortest":
            queue = sorted(queue, key=Prefill.left_tokens)
        if not settings.step_tokens:
            return {prefill: prefill.left_tokens() for prefill in queue[:1]}
        is_capped = settings.scheduling == "capped" and len(queue) > 1
        most_tokens = settings.prompt_step_tokens if is_capped else settings.step_tokens
        batch, room = {}, settings.step_tokens
        for prefill in queue:
            if not room:
                break
            batch[prefill] = min(prefill.left_tokens(), most_tokens, room)
            room -= batch[prefill]
        return batch

    def _begin(self, batches: list[Batch]) -> float:
        """Start the prompts that are new in this step, and return the step's length in engine seconds."""
        settings, loaded_tokens = self._settings, 0
        for batch in batches:
            new = [prefill for prefill in batch if prefill.hit is None]
            for prefill in new:
                prefill.hit = prefill.look_up()
            loaded_tokens = max(loaded_tokens, sum(prefill.look_up().host_tokens for prefill in new))
        sizes = [sum(batch.values()) for batch in batches]
        tokens = _BUSIEST_RANK_SHARE * max(sizes) + (1 - _BUSIEST_RANK_SHARE) * sum(sizes) / len(sizes)
        compute_s = tokens / settings.prefill_tokens_per_s
        return settings.prefill_overhead_s + compute_s + loaded_tokens / settings.host_tokens_per_s

    async def _take(self, step_s: float) -> None:
        """Let a step pass. It ends early if all of its requests are aborted."""
        if math.isinf(self._settings.speed):
            return
        # Counted from when the last step was due to end, so that late timers cost no throughput.
        begins_at = max(self.ends_at, *(prefill.arrived_at for prefill in self._in_step))
        self.ends_at = begins_at + step_s / self._settings.speed
        self._abandoned.clear()
        self._on_change()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.ends_at - monotonic()):
                await self._abandoned.wait()
            self.ends_at = min(self.ends_at, monotonic())
            self._on_change()
