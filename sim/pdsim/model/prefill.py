"""One rank's scheduler: which prompts go into the next step, and what they find in the caches."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pdsim.model.cache import PrefixCache, SparseCache
from pdsim.model.clock import Clock
from pdsim.model.flight import Flight
from pdsim.model.scenario import Hardware, Scenario


@dataclass(slots=True, eq=False)
class Prompt:
    flight: Flight
    tokens: int
    """Less than the request's length if this is a slice."""
    on_done: Callable[[int], None]
    """Called with the number of tokens that were found in a cache."""
    room_tokens: int
    """The GPU memory that it needs while it runs. It is 0 if decode has already set that aside."""
    source: "Tiers | None" = None
    """The peer from which it pulls its prefix."""
    cached: int = 0
    left: int = 0


class Step(NamedTuple):
    """One rank's part of a step."""

    tokens: float
    """The prompt tokens in it, each weighted by what it costs."""
    load_s: float
    """How long it reads from host memory, which SGLang does while it computes."""
    done: list[Prompt]


class Tiers:
    """The caches that a rank can read: its GPU's, its host memory's, and the store that all ranks share."""

    def __init__(self, hardware: Hardware, scenario: Scenario, store: PrefixCache | None) -> None:
        self.gpu = new_cache(hardware.kv_tokens if hardware.prefix_cache else 0, scenario)
        self.host = new_cache(hardware.host_tokens, scenario) if hardware.host_tokens else None
        self.store = store
        self.hit_tokens = (
            self.host if self.host and hardware.host_tokens > hardware.kv_tokens else self.gpu
        ).hit_tokens
        """The longest prefix that the rank holds itself, in either tier."""
        self.all = [tier for tier in (self.gpu, self.host, self.store) if tier]

    def keep(self, flight: Flight, tokens: int) -> None:
        for tier in [self.gpu] if flight.skips_host else self.all:
            tier.keep(flight.runs, tokens)


def new_cache(capacity_tokens: int, scenario: Scenario) -> PrefixCache:
    return (SparseCache if scenario.sparse_state else PrefixCache)(capacity_tokens, scenario.page_tokens)


class PrefillQueue:
    """Running prompts go on first. Waiting ones then start in order, while the step and the GPU have room."""

    def __init__(
        self,
        hardware: Hardware,
        scenario: Scenario,
        tiers: Tiers,
        clock: Clock,
        on_loaded: Callable[[], None],
    ) -> None:
        self.waiting: deque[Prompt] = deque()
        self.running: list[Prompt] = []
        self.decoding_tokens = 0
        """The GPU memory that is set aside for answers."""
        self._load_s = 0.0
        self._extra_tokens = 0.0
        self._doubling_tokens = hardware.doubling_tokens
        self._scenario = scenario
        self._tiers = tiers
        self._clock = clock
        self._on_loaded = on_loaded
        self._capacity = hardware.kv_tokens
        self._in_use = 0
        self._loaded: deque[Prompt] = deque()
        self._link_free_at = 0.0
        self._budget = scenario.batch_tokens or math.inf
        self._cap = math.inf

    def plan_step(self) -> Step | None:
        """Fill a step. None if there is nothing to put in it."""
        if not (self.running or self.waiting or self._loaded):
            return None
        self._load_s = self._extra_tokens = 0.0
        if cap := self._scenario.long_prefill_tokens:  # vLLM lifts the cap for a prompt that is alone.
            self._cap = cap if len(self.running) + len(self.waiting) + len(self._loaded) > 1 else math.inf
        shortest_first = self._scenario.shortest_first
        budget, reserved = self._budget, self._sort_and_reserve() if shortest_first else 0
        tokens = 0
        for prompt in self.running:
            tokens += self._compute(prompt, budget - reserved - tokens)
        while tokens < budget and (self._scenario.batch_tokens or not tokens):
            if self._loaded:
                prompt = self._loaded.popleft()
            elif self.waiting and self._may_start(self.waiting[0], budget - tokens):
                prompt = self.waiting.popleft()
                if not self._start(prompt):
                    continue
            else:
                break
            self.running.append(prompt)
            tokens += self._compute(prompt, budget - tokens)
        if done := [prompt for prompt in self.running if not prompt.left]:
            self.running = [prompt for prompt in self.running if prompt.left]
        return Step(tokens + self._extra_tokens, self._load_s, done) if tokens else None

    def complete(self, prompt: Prompt) -> None:
        self._in_use -= prompt.room_tokens
        self._tiers.keep(prompt.flight, prompt.tokens - self._scenario.drafts)

    def _sort_and_reserve(self) -> int:
        """Put the least uncached work first, and say how much of the step the running prompt must give up.

        SGLang tracks only one unfinished prompt. So others pass it only if they fit into this step whole.
        """
        if len(self.waiting) > 1:
            self.waiting = deque(sorted(self.waiting, key=self._uncached))
        reserved = 0
        for prompt in self.waiting if self.running else ():
            work = self._uncached(prompt)
            if work >= self.running[0].left or reserved + work > self._budget - self._scenario.page_tokens:
                break
            reserved += work
        return reserved

    def _uncached(self, prompt: Prompt) -> int:
        return prompt.tokens - min(self._tiers.hit_tokens(prompt.flight.runs), self._reusable(prompt))

    def _reusable(self, prompt: Prompt) -> int:
        """The last token is always computed, and so is the rest of its page."""
        return (prompt.tokens - 1) // self._scenario.page_tokens * self._scenario.page_tokens

    def _may_start(self, prompt: Prompt, budget: float) -> bool:
        if self._in_use and self._in_use + prompt.room_tokens > self._capacity - self.decoding_tokens:
            return False
        if self._scenario.shortest_first and any(other.left for other in self.running):
            return self._uncached(prompt) <= budget
        return True

    def _start(self, prompt: Prompt) -> bool:
        """Look the prompt up in each tier. False means that it must wait until its prefix is loaded."""
        tiers, scenario, runs, most = self._tiers, self._scenario, prompt.flight.runs, self._reusable(prompt)
        on_gpu = min(most, tiers.gpu.hit_tokens(runs))
        on_host = max(on_gpu, min(most, tiers.host.hit_tokens(runs))) if tiers.host else on_gpu
        remote = prompt.source.host if prompt.source else tiers.store
        prompt.cached = max(on_host, min(most, remote.hit_tokens(runs))) if remote else on_host
        prompt.left = prompt.tokens - prompt.cached
        if scenario.sparse_state:
            for tier in tiers.all:
                tier.branch(runs, most)
        prompt.flight.computed_tokens += prompt.left
        self._in_use += prompt.room_tokens
        host_s = (on_host - on_gpu) / scenario.host_tokens_per_s
        load_s = (prompt.cached - on_host) / scenario.store_tokens_per_s
        if prompt.source:
            load_s += scenario.pull_s
        if scenario.engine == "sglang":
            self._load_s += host_s
        else:
            load_s += host_s
        if not load_s:
            return True
        # Other prompts go on meanwhile, but this one holds its GPU memory, and loads take turns.
        tiers.gpu.store(runs, prompt.cached)
        self._link_free_at = max(self._link_free_at, self._clock.now) + load_s
        self._clock.after(self._link_free_at - self._clock.now, self._finish_loading, prompt)
        return False

    def _finish_loading(self, prompt: Prompt) -> None:
        self._loaded.append(prompt)
        self._on_loaded()

    def _compute(self, prompt: Prompt, budget: float) -> int:
        chunk = int(min(prompt.left, budget, self._cap))
        prompt.left -= chunk
        end = prompt.tokens - prompt.left
        if self._doubling_tokens:
            self._extra_tokens += chunk * (end - chunk / 2) / self._doubling_tokens
        # KV is allocated, and so evicts, when it is scheduled.
        self._tiers.gpu.store(prompt.flight.runs, end - self._scenario.drafts)
        return chunk
