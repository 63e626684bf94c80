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
    longest_attempt_s: float = math.inf

    def attempt_s(self, prompt_tokens: int) -> float:
        """How long an attempt may take to finish its prefill leg, or to give a stream's first token."""
        allowed_s = self.settings.first_token_timeout_s * (1 + prompt_tokens / _TOKENS_PER_TIMEOUT)
        return min(allowed_s, self.longest_attempt_s if self.streamed else self.request_left_s())

    def request_left_s(self) -> float:
        return self.arrived_at + self.settings.request_timeout_s - monotonic()
