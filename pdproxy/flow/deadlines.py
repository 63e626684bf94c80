"""How long a request may wait, at each step. Every kind of attempt asks here."""

from time import monotonic

from pdproxy.flow.settings import FlowSettings

_TOKENS_PER_TIMEOUT = 25_000


class Deadlines:
    """One request's time limits. The calls made on its behalf share them."""

    __slots__ = ("_arrived_at", "queued_s", "settings", "streamed")

    def __init__(self, settings: FlowSettings, arrived_at: float, streamed: bool = False) -> None:
        self.settings = settings
        self.streamed = streamed
        """Whether the client asked for a stream. A helper call is unstreamed, but has the stream's limits."""
        self.queued_s = 0.0
        """The time spent in queues, over all slices and retries, since the client last got output."""
        self._arrived_at = arrived_at

    def for_sample(self) -> "Deadlines":
        """The same limits for one choice of a fan-out. The choices wait side by side, not in turn."""
        deadlines = Deadlines(self.settings, self._arrived_at, self.streamed)
        deadlines.queued_s = self.queued_s
        return deadlines

    def queue_left_s(self) -> float:
        left_s = self.settings.max_wait_s - self.queued_s
        return max(0.0, left_s if self.streamed else min(left_s, self.request_left_s()))

    def attempt_s(self, prompt_tokens: int) -> float:
        """How long an attempt may take to finish its prefill leg, or to give a stream's first token."""
        allowed_s = self.settings.first_token_timeout_s * (1 + prompt_tokens / _TOKENS_PER_TIMEOUT)
        return allowed_s if self.streamed else min(allowed_s, self.request_left_s())

    def request_left_s(self) -> float:
        return self._arrived_at + self.settings.request_timeout_s - monotonic()
