"""Small estimators. Each starts from a safe guess, and each can be reversed by later evidence."""

import math

from pdproxy.routing.prompts import Prompt

_SPEED_MEMORY_TOKENS = 200_000
_SPEED_PRIOR_TOKENS = 2_000
_FULL_WEIGHT_TOKENS = 8192
_REUSE_KEPT = 0.998  # The share follows the last 500 requests or so.
_MISSES_OF_A_FLUSH = 3
_STORE_VOTES, _MOST_STORE_VOTES = 3, 8


class Speed:
    """Prefill speed: a running mean in which long work counts most, since overheads hide that of short."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def learn(self, work: int, ahead: float, seconds: float) -> None:
        """Learn from `work` tokens that waited behind `ahead` others."""
        tokens = work + ahead
        # The work ahead is only an estimate, so a sample counts by the share that was its own.
        weight = (work / tokens * min(1.0, work / _FULL_WEIGHT_TOKENS)) ** 2
        self.fade(_SPEED_MEMORY_TOKENS / (_SPEED_MEMORY_TOKENS + weight * tokens))
        self._tokens += weight * tokens
        self._seconds += weight * seconds

    def fade(self, kept: float) -> None:
        self._tokens *= kept
        self._seconds *= kept

    @property
    def measured(self) -> float | None:
        """In tokens a second, without any prior. None until there is a sample."""
        return self._tokens / self._seconds if self._seconds > 0 else None

    def tokens_per_s(self, prior: float) -> float:
        return (self._tokens + _SPEED_PRIOR_TOKENS) / (self._seconds + _SPEED_PRIOR_TOKENS / prior)


class Batch:
    """How many requests a decode endpoint should be given, judged by the queue that its engine reports.

    vLLM does not publish its limit on a batch. The batch counts as full when requests wait, in two readings
    in a row, while it is as large as it has ever been. One reading may only have caught a KV transfer.
    """

    def __init__(self) -> None:
        self.places = math.inf
        """For the batch, for the requests that are still in prefill, and for a few that stand ready."""
        self.largest = 0
        self.running = self.waiting = 0
        """As last reported."""

    def is_in_question(self, booked: int) -> bool:
        """Whether a new reading could change anything."""
        return bool(self.waiting) or booked > max(1, self.largest)

    def learn(self, running: int, waiting: int, booked: int) -> None:
        if waiting and self.waiting and running == self.running == self.largest > 0:
            self.places = float(max(running, booked - waiting) + max(1, running // 8))
        elif booked >= self.places and (running != self.largest or not waiting):
            self.places += max(1, self.places // 4)  # The engine could do more than it is given.
        self.running, self.waiting, self.largest = running, waiting, max(running, self.largest)


class Flushes:
    """Whether a cache has been emptied, which engines do not report. Prompts that it had room for miss."""

    def __init__(self) -> None:
        self._misses = 0
        self._since = -math.inf

    def missed(self, now: float, *, is_believed: bool) -> bool:
        """True once enough have, and the last of them is believed."""
        if not self._misses:
            self._since = now
        self._misses += 1
        if is_flushed := is_believed and self._misses >= _MISSES_OF_A_FLUSH:
            self._misses = 0
        return is_flushed

    def hit(self, used_at: float) -> None:
        if used_at < self._since:  # A prompt that is older than those misses has survived.
            self._misses = 0


class Reuse:
    """The share of prompt tokens that an earlier turn of the same conversation had sent already."""

    def __init__(self) -> None:
        self._tokens, self._reused_tokens = 20_000.0, 10_000.0

    @property
    def share(self) -> float:
        return self._reused_tokens / self._tokens

    def learn(self, prompt: Prompt, shared_blocks: int, known_blocks: int) -> None:
        """The opening that many conversations share is left out."""
        shared = prompt.tokens_in(shared_blocks)
        self._tokens = _REUSE_KEPT * self._tokens + max(1, prompt.tokens - shared)
        self._reused_tokens = _REUSE_KEPT * self._reused_tokens + prompt.tokens_in(known_blocks) - shared


class SharedStore:
    """Whether the endpoints share a KV store, judged by hits on prefixes that only others have seen."""

    def __init__(self) -> None:
        self._votes = 0

    @property
    def is_seen(self) -> bool:
        return self._votes >= _STORE_VOTES

    def vote(self, was_cached: bool) -> None:
        """A miss counts double, since moving sessions without a store costs more than staying with one."""
        self._votes = min(_MOST_STORE_VOTES, self._votes + 1) if was_cached else max(0, self._votes - 2)
