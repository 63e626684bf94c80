"""An engine's server and its ranks. It computes prompts in steps, and decodes its batch all the while."""

import itertools
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush, heapreplace

from pdsim.model.cache import PrefixCache
from pdsim.model.clock import Clock
from pdsim.model.flight import Flight
from pdsim.model.prefill import PrefillQueue, Prompt, Step, Tiers
from pdsim.model.scenario import Hardware, Scenario

REPORT_TOKENS = 256
"""How often a stream's progress is reported."""
BUSIEST_SHARE = 0.7
"""How much of a step's prefill time follows the busiest rank's tokens. This is an estimate.

Attention runs on each rank alone. The experts' work is spread over all ranks, and so follows the mean.
"""


@dataclass(slots=True, eq=False)
class Stream:
    """A request on a decode endpoint, with whom to tell about it."""

    flight: Flight
    on_first_token: Callable[[], None]
    on_end: Callable[[int], None]
    """Called with the tokens found in this engine's cache."""
    on_progress: Callable[[int], None] | None = None
    cached: int = 0


class Engine:
    """One rank of a server, which a router sees as an endpoint."""

    def __init__(self, name: str, server: "Server", tiers: Tiers) -> None:
        self.name = name
        self.server = server
        self.hardware = server.hardware
        self.scenario = server.scenario
        self.clock = server.clock
        self.tiers = tiers
        self.queue = PrefillQueue(self.hardware, self.scenario, self.tiers, self.clock, server.wake)
        self.decode_s = 0.0
        """What this rank's decoding requests add to a step."""
        self._unadmitted: deque[tuple[int, Callable[[], None]]] = deque()
        self.running = 0
        """The requests that hold KV for their answers here."""

    @property
    def waiting(self) -> int:
        return len(self.queue.waiting) + len(self._unadmitted)

    @property
    def unadmitted(self) -> int:
        """The requests that wait for KV or for a place in the batch."""
        return len(self._unadmitted)

    def compute(self, prompt: Prompt) -> None:
        self.queue.waiting.append(prompt)
        self.server.wake()

    def reserve(self, flight: Flight, then: Callable[[], None]) -> None:
        """Set KV aside for a request's prompt and answer. Requests get it in arrival order."""
        self._unadmitted.append((flight.request.input_tokens + flight.request.output_tokens, then))
        self._admit()

    def release(self, flight: Flight) -> None:
        self.queue.decoding_tokens -= flight.request.input_tokens + flight.request.output_tokens
        self.running -= 1
        if self.hardware.prefix_cache:
            self.tiers.keep(flight, flight.request.input_tokens)
        self._admit()

    def fetch(self, stream: Stream) -> float:
        """Take a prompt's KV from prefill, and return how long that lasts. What is cached here stays put."""
        flight = stream.flight
        if self.hardware.prefix_cache:
            stream.cached = self.tiers.gpu.hit_tokens(flight.runs)
            self.tiers.gpu.store(flight.runs, flight.request.input_tokens)
        return (flight.request.input_tokens - stream.cached) / self.scenario.transfer_tokens_per_s

    def _admit(self) -> None:
        while self._unadmitted and self.running < (self.hardware.max_requests or math.inf):
            tokens, then = self._unadmitted[0]
            if (in_use := self.queue.decoding_tokens) and in_use + tokens > self.hardware.kv_tokens:
                return
            self._unadmitted.popleft()
            self.queue.decoding_tokens += tokens
            self.running += 1
            then()


_Steps = list[tuple[PrefillQueue, Step]]


class Server:
    """Ranks that step together. A prompt on any of them slows the step of all."""

    def __init__(
        self,
        name: str,
        hardware: Hardware,
        scenario: Scenario,
        clock: Clock,
        store: PrefixCache | None = None,
        tiers: Tiers | None = None,
    ) -> None:
        """With `tiers`, the ranks use those caches in place of empty ones of their own."""
        self.name = name
        self.hardware = hardware
        self.scenario = scenario
        self.clock = clock
        names = [f"{name}@{rank}" for rank in range(hardware.ranks)] if hardware.ranks > 1 else [name]
        self.ranks = [Engine(each, self, tiers or Tiers(hardware, scenario, store)) for each in names]
        self._queues = [rank.queue for rank in self.ranks]
        self._tokenizers_free_at = [0.0] * (scenario.tokenizers_per_rank or 0) * hardware.ranks
        self._computing = False
        self._next_step: _Steps = []
        self._overlaps = scenario.overlap and scenario.batch_tokens is not None
        self._stalls: list[tuple[float, float]] = []
        """When steps with prompts ended, and how long they took. Each is longer than all later ones."""
        # Decode steps are not events. `_decoded` counts the tokens that a request would have had by now if it
        # had always been in the batch, and each stream waits for that count to reach its next mark.
        self._marks: list[tuple[float, int, Engine, Stream, int]] = []
        self._decoded = 0.0
        self._decoded_at = 0.0
        self._decode_step_s = hardware.step_s
        self._numbers = itertools.count()
        self._alarm = 0

    def tokenize(self, tokens: int) -> float:
        """Queue a prompt for the tokenizers, and return how long it takes until it is done."""
        seconds, free_at = tokens / self.scenario.tokenize_tokens_per_s, self._tokenizers_free_at
        if free_at:
            seconds += max(0.0, free_at[0] - self.clock.now)
            heapreplace(free_at, self.clock.now + seconds)
        return seconds

    def wake(self) -> None:
        """Start a step with prompts in it, unless one is running."""
        if self._computing:
            return
        if not (steps := self._next_step or self._plan_step()):
            return
        self._next_step = self._plan_step() if self._overlaps else []
        self._advance()
        self._computing = True
        self._alarm += 1
        tokens = [step.tokens for _, step in steps]
        weighted = BUSIEST_SHARE * max(tokens) + (1 - BUSIEST_SHARE) * sum(tokens) / len(self.ranks)
        seconds = self._decode_step_s + max(
            weighted / self.hardware.prefill_tokens_per_s, *[step.load_s for _, step in steps]
        )
        self.clock.after(seconds, self._end_step, steps, seconds)

    def _plan_step(self) -> _Steps:
        return [(queue, step) for queue in self._queues if (step := queue.plan_step())]

    def _end_step(self, steps: _Steps, seconds: float) -> None:
        self._decoded += self.hardware.tokens_per_step
        self._decoded_at = self.clock.now
        if self._marks:
            while self._stalls and self._stalls[-1][1] <= seconds:
                self._stalls.pop()
            self._stalls.append((self.clock.now, seconds))
        for queue, step in steps:
            for prompt in step.done:
                queue.complete(prompt)
                prompt.on_done(prompt.cached)
        self._computing = False
        self._pass_marks()
        self.wake()

    def _longest_step_s(self, since: float) -> float:
        """Steps without prompts differ little, so the current one stands for them all."""
        at = bisect_right(self._stalls, (since + 1e-9, math.inf))
        return max(self._decode_step_s, self._stalls[at][1] if at < len(self._stalls) else 0.0)

    def join(self, rank: Engine, stream: Stream, *, has_first_token: bool) -> None:
        """Add a request whose KV is in place to the batch."""
        self._advance()
        self._weigh(rank, stream, 1)
        if has_first_token:
            self._reach(rank, stream, 1, self._decoded)
        else:
            mark = self._decoded + self.hardware.tokens_per_step
            heappush(self._marks, (mark, next(self._numbers), rank, stream, 1))
        self._set_alarm()

    def _weigh(self, rank: Engine, stream: Stream, sign: int) -> None:
        """A request's context is taken at the middle of its answer."""
        hardware, request = self.hardware, stream.flight.request
        context = request.input_tokens + request.output_tokens / 2
        rank.decode_s += sign * (hardware.step_per_request_s + hardware.step_per_context_token_s * context)
        self._decode_step_s = hardware.step_s + max([each.decode_s for each in self.ranks])

    def _advance(self) -> None:
        if self._marks and not self._computing:
            steps = (self.clock.now - self._decoded_at) / self._decode_step_s
            self._decoded += steps * self.hardware.tokens_per_step
        self._decoded_at = self.clock.now

    def _set_alarm(self) -> None:
        if self._marks and not self._computing:
            self._alarm += 1
            steps = (self._marks[0][0] - self._decoded) / self.hardware.tokens_per_step
            self.clock.after(steps * self._decode_step_s, self._ring, self._alarm)

    def _ring(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._advance()
            self._pass_marks()

    def _pass_marks(self) -> None:
        while self._marks and self._marks[0][0] <= self._decoded + 1e-6:
            mark, _, rank, stream, sent = heappop(self._marks)
            self._reach(rank, stream, sent, mark)
        self._set_alarm()

    def _reach(self, rank: Engine, stream: Stream, sent: int, mark: float) -> None:
        flight, now = stream.flight, self.clock.now
        if sent == 1:
            flight.ttft_s = now - flight.arrived_at
            stream.on_first_token()
        left = flight.request.output_tokens - sent
        if left <= 0:
            if sent > 1:
                flight.longest_gap_s = self._longest_step_s(flight.arrived_at + flight.ttft_s)
            self._weigh(rank, stream, -1)
            stream.on_end(stream.cached)
            flight.end(now)
            rank.release(flight)
            return
        if stream.on_progress:
            stream.on_progress(sent)
            left = min(left, REPORT_TOKENS)
        heappush(self._marks, (mark + left, next(self._numbers), rank, stream, sent + left))
