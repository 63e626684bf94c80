"""How long a request may wait, at each step. Every kind of attempt asks here."""

import math
from time import monotonic

from msgspec import Struct

from pdproxy.flow.settings import FlowSettings

_TOKENS_PER_TIMEOUT = 25_000


class Deadlines(Struct, gc=False):
    """One request's time limits. The calls made on its behalf share them."""

    settings: FlowSettings
    arrived_at: float
    streamed: bool = False
    """Whether the client asked for a stream. A helper call is unstreamed, but has the stream's limits."""
    queued_s: float = 0.0
    """The time spent in queues, over all slices and retries, since the client last got output."""
    longest_attempt_s: float = math.inf
    is_patient: bool = False
    """It waits for as long as its client does, so no limit counts its time in a queue."""

    def waited(self, seconds: float) -> None:
        if self.is_patient:
            self.arrived_at += seconds
        else:
            self.queued_s += seconds

    def queue_left_s(self) -> float:
        if self.is_patient:
            return math.inf
        left_s = self.settings.max_wait_s - self.queued_s
        return max(0.0, left_s if self.streamed else min(left_s, self.request_left_s()))

    def attempt_s(self, prompt_tokens: int) -> float:
        """How long an attempt may take to finish its prefill leg, or to give a stream's first token."""
        allowed_s = self.settings.first_token_timeout_s * (1 + prompt_tokens / _TOKENS_PER_TIMEOUT)
        return min(allowed_s, self.longest_attempt_s if self.streamed else self.request_left_s())

    def request_left_s(self) -> float:
        return self.arrived_at + self.settings.request_timeout_s - monotonic()
