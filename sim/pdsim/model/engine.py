"""An engine's server and its ranks. It computes prompts in steps, and decodes its batch all the while."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush, heapreplace

from pdsim.model.cache import PrefixCache
from pdsim.model.clock import Clock
from pdsim.model.flight import Flight
from pdsim.model.prefill import PrefillQueue, Prompt, Tiers
from pdsim.model.scenario import Hardware, Scenario

REPORT_TOKENS = 96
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
        self._kv_in_use = 0

    @property
    def waiting(self) -> int:
        return len(self.queue.waiting) + len(self._unadmitted)

    def compute(self, prompt: Prompt) -> None:
        self.queue.waiting.append(prompt)
        self.server.wake()

    def reserve(self, flight: Flight, then: Callable[[], None]) -> None:
        """Set KV aside for a request's prompt and answer. Requests get it in arrival order."""
        self._unadmitted.append((flight.request.input_tokens + flight.request.output_tokens, then))
        self._admit()

    def release(self, flight: Flight) -> None:
        self._kv_in_use -= flight.request.input_tokens + flight.request.output_tokens
        if self.hardware.prefix_cache:
            self.tiers.gpu.store(flight.runs, flight.request.input_tokens)
        self._admit()

    def fetch(self, stream: Stream) -> float:
        """Take a prompt's KV from prefill, and return how long that lasts. What is cached here stays put."""
        flight = stream.flight
        if self.hardware.prefix_cache:
            stream.cached = self.tiers.gpu.hit_tokens(flight.runs)
            self.tiers.gpu.store(flight.runs, flight.request.input_tokens)
        return (flight.request.input_tokens - stream.cached) / self.scenario.transfer_tokens_per_s

    def _admit(self) -> None:
        while self._unadmitted:
            tokens, then = self._unadmitted[0]
            if self._kv_in_use and self._kv_in_use + tokens > self.hardware.kv_tokens:
                return
            self._unadmitted.popleft()
            self._kv_in_use += tokens
            then()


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
        self.ranks = [
            Engine(each, self, tiers or Tiers(hardware, scenario.page_tokens, store)) for each in names
        ]
        self._queues = [rank.queue for rank in self.ranks]
        self._tokenizers_free_at = [0.0] * (scenario.tokenizers_per_rank or 0) * hardware.ranks
        self._computing = False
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
        tokens = [queue.start_step() for queue in self._queues]
        if not (busiest := max(tokens)):
            return
        self._advance()
        self._computing = True
        self._alarm += 1
        weighted = BUSIEST_SHARE * busiest + (1 - BUSIEST_SHARE) * sum(tokens) / len(tokens)
        seconds = max(
            weighted / self.hardware.prefill_tokens_per_s, *[queue.load_s for queue in self._queues]
        )
        self.clock.after(self._decode_step_s + seconds, self._end_step)

    def _end_step(self) -> None:
        done = [prompt for queue in self._queues if queue.running for prompt in queue.end_step()]
        self._decoded += self.hardware.tokens_per_step
        self._decoded_at = self.clock.now
        for prompt in done:
            prompt.on_done(prompt.cached)
        self._computing = False
        self._pass_marks()
        self.wake()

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
            self._weigh(rank, stream, -1)
            stream.on_end(stream.cached)
            flight.end(now)
            rank.release(flight)
            return
        if stream.on_progress:
            stream.on_progress(sent)
            left = min(left, REPORT_TOKENS)
        heappush(self._marks, (mark + left, next(self._numbers), rank, stream, sent + left))
