"""How conversations come back: how much of the traffic continues one, and after how long."""

_KEEP = 0.998  # the means follow the last 500 requests or so
_PRIOR_REQUESTS = 20
_PRIOR_SHARE = 0.5  # until that many requests have arrived


class Reuse:
    """Both figures are weighted by tokens, and leave out prefixes that many conversations share."""

    def __init__(self) -> None:
        self.gap_s: float | None = None
        """The mean time from the prefill of one turn to the arrival of the next."""
        self._requests = 0
        self._tokens = 0.0
        self._reused_tokens = 0.0

    @property
    def share(self) -> float:
        """The share of prompt tokens that an earlier turn had sent already."""
        return self._reused_tokens / self._tokens if self._requests >= _PRIOR_REQUESTS else _PRIOR_SHARE

    def learn(self, tokens: int, reused_tokens: int, gap_s: float) -> None:
        self._requests += 1
        self._tokens = _KEEP * self._tokens + max(1, tokens)
        self._reused_tokens = _KEEP * self._reused_tokens + reused_tokens
        if reused_tokens:
            mean_s = self.gap_s or 0.0
            self.gap_s = mean_s + (gap_s - mean_s) * reused_tokens / self._reused_tokens
