"""How long work takes and how much fits: prefill steps, a decode batch, and a KV limit."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from pdsim.engine import model
from pdsim.engine.cache import Tiers
from pdsim.engine.calls import Call, Choice
from pdsim.engine.settings import Settings
from pdsim.engine.steps import Prefill, Steps


class Gpu:
    def __init__(self, settings: Settings, counters: Counter[str]) -> None:
        self.settings = settings
        self.counters = counters
        self.caches = [
            Tiers(settings.kv_tokens, settings.host_kv_tokens, settings.block_tokens)
            for _ in range(settings.ranks)
        ]
        self.used_tokens = 0
        self.waiting = 0
        self.running = 0
        self.reservations = 0
        self._admission = asyncio.Lock()
        self._freed = asyncio.Event()
        groups, ranks = (1, settings.ranks) if settings.lockstep else (settings.ranks, 1)
        self._prefill_steps = [Steps(settings, ranks, self._on_prefill_step) for _ in range(groups)]
        self._prefill_ends_at = 0.0
        self._steps = 0.0
        self._steps_counted_at = monotonic()

    @asynccontextmanager
    async def reserved(self, tokens: int) -> AsyncIterator[None]:
        """Hold KV space and a place in the batch, waiting for them in arrival order."""
        self.waiting += 1
        try:
            async with self._admission:
                while self.reservations and not self._has_room(tokens):
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self.waiting -= 1
        self.used_tokens += tokens
        self.reservations += 1
        try:
            yield
        finally:
            self.used_tokens -= tokens
            self.reservations -= 1
            self._freed.set()

    def _has_room(self, tokens: int) -> bool:
        has_place = self.reservations < (self.settings.max_requests or math.inf)
        return has_place and self.used_tokens + tokens <= self.settings.kv_tokens

    async def prefill(self, call: Call, choice: Choice, *, use_cache: bool = True) -> None:
        """Compute the prompt here. The decode batch stalls meanwhile."""
        cache, chain = self.caches[call.rank], self.chain(call, choice)
        prefill = Prefill(cache, chain, choice.prompt_tokens, use_cache, call.most_offloaded)
        try:
            await self._prefill_steps[call.rank % len(self._prefill_steps)].compute(prefill, call.rank)
        finally:
            self.counters["computed_tokens"] += prefill.computed_tokens
            self.counters["begun_tokens"] += prefill.tokens * (prefill.hit is not None)
        hit, kv = prefill.look_up(), model.read(choice.prompt, self.settings.weights)
        choice.kv = kv.corrupted() if hit.corrupt else kv
        choice.cached_tokens, choice.host_tokens = hit.tokens, hit.host_tokens
        choice.written_tokens = len(prefill.chain) * self.settings.block_tokens - hit.tokens
        self.counters.update(cached_tokens=hit.tokens, host_tokens=hit.host_tokens)

    @property
    def begun(self) -> int:
        """The requests that it is computing or decoding."""
        return self.running + sum(len(steps.begun()) for steps in self._prefill_steps)

    @property
    def held_tokens(self) -> int:
        """The KV that requests hold. On a prefill engine, that is what they have computed so far."""
        return self.used_tokens or sum(sum(steps.begun().values()) for steps in self._prefill_steps)

    def _on_prefill_step(self) -> None:
        self._count_steps()
        self._prefill_ends_at = max(steps.ends_at for steps in self._prefill_steps)

    async def receive(self, call: Call, choice: Choice, kv: model.Kv, *, use_cache: bool) -> None:
        """Take KV that another engine computed, unchecked. Wrong KV also spoils later cache hits."""
        chain = self.chain(call, choice) if use_cache else []
        cache = self.caches[call.rank]
        hit, _, corrupt = cache.match(chain, choice.prompt_tokens)
        moved = choice.prompt_tokens - hit
        await self.spend(moved / self.settings.transfer_tokens_per_s)
        right = model.read(choice.prompt, self.settings.weights)
        cache.store(chain, corrupt or kv != right, call.most_offloaded)
        choice.kv = right.corrupted() if corrupt else kv
        choice.cached_tokens = choice.prompt_tokens
        self.counters.update(cached_tokens=hit, transferred_tokens=moved, transfers=1)

    async def spend(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self.settings.speed)

    @asynccontextmanager
    async def batched(self) -> AsyncIterator[float]:
        """Join the decode batch. Yields the step at which the request joined."""
        joined = self._count_steps()
        self.running += 1
        try:
            yield joined
        finally:
            self._count_steps()
            self.running -= 1

    async def steps_after(self, step: float, wanted: int) -> int:
        """Wait for at least one step past `step`, and say how many of `wanted` have run."""
        if math.isinf(self.settings.speed):
            await asyncio.sleep(0)
            return 1
        step_s = self.step_s()
        batch = min(wanted, max(1, math.ceil(self.settings.event_gap_s / step_s)))
        while (done := self._count_steps() - step) < batch:
            stall_s = max(0, self._prefill_ends_at - monotonic())
            await asyncio.sleep(max(0.001, min(stall_s, 0.25) + (batch - done) * self.step_s()))
        return min(wanted, int(done)) if step_s < self.settings.event_gap_s else 1

    def step_s(self) -> float:
        step_s = self.settings.step_s + self.settings.step_per_request_s * self.running
        return max(step_s / self.settings.speed, 1e-6)

    def _count_steps(self) -> float:
        now = monotonic()
        self._steps += max(0, now - max(self._steps_counted_at, self._prefill_ends_at)) / self.step_s()
        self._steps_counted_at = now
        return self._steps

    def chain(self, call: Call, choice: Choice) -> list[int]:
        namespace = f"{call.adapter}{call.body.get('cache_salt') or ''}"
        return self.caches[call.rank].gpu.chain(choice.prompt, namespace)
