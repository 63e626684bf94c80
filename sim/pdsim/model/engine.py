"""An engine: it computes prompts in steps, and between them decodes its batch."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush

from pdsim.model.cache import PageCache
from pdsim.model.clock import Clock
from pdsim.model.flight import PAGE_TOKENS, Flight
from pdsim.model.scenario import Hardware, Scenario

REPORT_TOKENS = 96
"""How often a stream's progress is reported."""


@dataclass(slots=True, eq=False)
class _Prompt:
    flight: Flight
    tokens: int
    on_done: Callable[[int], None]
    cached: int = -1
    left: int = 0


@dataclass(slots=True, eq=False)
class Stream:
    """A request on a decode endpoint, with whom to tell about it."""

    flight: Flight
    on_first_token: Callable[[], None]
    on_end: Callable[[int], None]
    """Called with the tokens found in this engine's cache."""
    on_progress: Callable[[int], None] | None = None
    whole: bool = False
    cached: int = 0

    @property
    def kv_tokens(self) -> int:
        return self.flight.request.input_tokens + self.flight.request.output_tokens


class Engine:
    def __init__(
        self, name: str, hardware: Hardware, scenario: Scenario, clock: Clock, store: PageCache | None = None
    ) -> None:
        self.name = name
        self.hardware = hardware
        self.scenario = scenario
        self.clock = clock
        self.cache = PageCache(hardware.kv_tokens)
        self.store = store
        self._prompts: deque[_Prompt] = deque()
        self._computing = 0
        self._unadmitted: deque[Stream] = deque()
        self._kv_in_use = 0
        # Decoding is advanced only when the batch changes: each stream waits for a mark on `_decoded`.
        self._marks: list[tuple[float, int, Stream, int]] = []
        self._decoded = 0.0
        self._decoded_at = 0.0
        self._numbers = itertools.count()
        self._alarm = 0

    @property
    def waiting(self) -> int:
        return len(self._prompts) - self._computing + len(self._unadmitted)

    def prefill(self, flight: Flight, tokens: int, on_done: Callable[[int], None]) -> None:
        """Compute the first `tokens` of a prompt, then report how many of them were cached."""
        tokenize_s = flight.request.input_tokens / self.scenario.tokenize_tokens_per_s
        self.clock.after(tokenize_s, self._enqueue, _Prompt(flight, tokens, on_done))

    def decode(self, stream: Stream) -> None:
        """Fetch a request's KV, or compute it if the request is whole, and stream its answer."""
        tokenize_s = stream.flight.request.input_tokens / self.scenario.tokenize_tokens_per_s
        self.clock.after(tokenize_s, self._admit, stream)

    def _enqueue(self, prompt: _Prompt) -> None:
        self._prompts.append(prompt)
        if not self._computing:
            self._advance()
            self._start_step()

    def _start_step(self) -> None:
        scenario, seconds = self.scenario, self.hardware.step_s
        budget = scenario.batch_tokens or math.inf
        for prompt in self._prompts:
            if prompt.cached < 0:
                seconds += self._look_up(prompt)
            chunk = int(min(prompt.left, budget, scenario.long_prefill_tokens or math.inf))
            prompt.left -= chunk
            budget -= chunk
            # KV is allocated, and so evicts, when it is scheduled.
            self.cache.store(prompt.flight.pages[: (prompt.tokens - prompt.left) // PAGE_TOKENS])
            seconds += chunk / self.hardware.prefill_tokens_per_s
            self._computing += 1
            if budget <= 0 or not scenario.batch_tokens:
                break
        self.clock.after(seconds + self.hardware.step_per_request_s * len(self._marks), self._end_step)
        self._alarm += 1

    def _look_up(self, prompt: _Prompt) -> float:
        """Find what is cached, and return the time that loading from the shared store takes."""
        pages = prompt.flight.pages[: prompt.tokens // PAGE_TOKENS]
        here = self.cache.hit_tokens(pages)
        loaded = max(0, self.store.hit_tokens(pages) - here) if self.store else 0
        prompt.cached = min(here + loaded, prompt.tokens - 1)
        prompt.left = prompt.tokens - prompt.cached
        prompt.flight.computed_tokens += prompt.left
        return loaded / self.scenario.store_tokens_per_s

    def _end_step(self) -> None:
        batch = [self._prompts.popleft() for _ in range(self._computing)]
        self._prompts.extendleft(prompt for prompt in reversed(batch) if prompt.left)
        self._computing = 0
        self._decoded += self.hardware.tokens_per_step
        self._decoded_at = self.clock.now
        for prompt in batch:
            if not prompt.left:
                pages = prompt.flight.pages[: prompt.tokens // PAGE_TOKENS]
                self.cache.store(pages)
                if self.store:
                    self.store.store(pages)
                prompt.on_done(prompt.cached)
        self._pass_marks()
        if self._prompts:
            self._start_step()

    def _admit(self, stream: Stream | None = None) -> None:
        """Requests get KV in arrival order, for their whole length at once."""
        if stream:
            self._unadmitted.append(stream)
        while self._unadmitted:
            stream = self._unadmitted[0]
            if self._kv_in_use and self._kv_in_use + stream.kv_tokens > self.hardware.kv_tokens:
                return
            self._unadmitted.popleft()
            self._kv_in_use += stream.kv_tokens
            self._fill(stream)

    def _fill(self, stream: Stream) -> None:
        flight = stream.flight
        tokens = flight.request.input_tokens
        if stream.whole:
            flight.local = True
            prompt = _Prompt(flight, tokens, lambda cached: self.clock.after(0, self._join, stream, cached))
            self.clock.after(0, self._enqueue, prompt)
        else:
            cached = self.cache.hit_tokens(flight.pages)
            self.cache.store(flight.pages)
            self.clock.after(
                (tokens - cached) / self.scenario.transfer_tokens_per_s, self._join, stream, cached
            )

    def _join(self, stream: Stream, cached: int) -> None:
        stream.cached = cached
        self._advance()
        mark = self._decoded + (0 if stream.whole else self.hardware.tokens_per_step)
        if stream.whole:
            self._reach(stream, 1, mark)
        else:
            heappush(self._marks, (mark, next(self._numbers), stream, 1))
        self._set_alarm()

    def _token_s(self) -> float:
        hardware = self.hardware
        return (hardware.step_s + hardware.step_per_request_s * len(self._marks)) / hardware.tokens_per_step

    def _advance(self) -> None:
        if not self._computing:
            self._decoded += (self.clock.now - self._decoded_at) / self._token_s()
            self._decoded_at = self.clock.now

    def _set_alarm(self) -> None:
        if self._marks and not self._computing:
            self._alarm += 1
            self.clock.after((self._marks[0][0] - self._decoded) * self._token_s(), self._ring, self._alarm)

    def _ring(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._advance()
            self._pass_marks()

    def _pass_marks(self) -> None:
        while self._marks and self._marks[0][0] <= self._decoded + 1e-6:
            mark, _, stream, sent = heappop(self._marks)
            self._reach(stream, sent, mark)
        self._set_alarm()

    def _reach(self, stream: Stream, sent: int, mark: float) -> None:
        flight, now = stream.flight, self.clock.now
        if sent == 1:
            flight.ttft_s = now - flight.arrived_at
            stream.on_first_token()
        left = flight.request.output_tokens - sent
        if left <= 0:
            self._kv_in_use -= stream.kv_tokens
            self.cache.store(flight.pages)
            stream.on_end(stream.cached)
            flight.end(now)
            self._admit()
            return
        if stream.on_progress:
            stream.on_progress(sent)
            left = min(left, REPORT_TOKENS)
        heappush(self._marks, (mark + left, next(self._numbers), stream, sent + left))
