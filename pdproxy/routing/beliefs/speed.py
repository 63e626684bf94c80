"""How fast an endpoint computes prompts and produces tokens."""

import math

_MEMORY_TOKENS = 200_000
_PRIOR_TOKENS = 2_000
_SHORT_TOKENS = 4096  # the response time of so little work shows an endpoint's latency
_FULL_WEIGHT_TOKENS = 8192


class PrefillSpeed:
    """A running mean in which long prompts count most, because overheads hide the speed of short ones."""

    def __init__(self) -> None:
        self.latency_s = 0.0
        """The part of a response time that is not computing, and that requests can spend side by side."""
        self.tokens = 0.0
        """How much evidence there is."""
        self.measured_at = 0.0
        self.retests = 0
        """How often in a row a low speed has been put to the test again."""
        self._seconds = 0.0

    def guess(self, tokens_per_s: float) -> None:
        """Replace the evidence with a guess, which the next long prompt outweighs."""
        self.tokens, self._seconds = 2 * _PRIOR_TOKENS, 2 * _PRIOR_TOKENS / tokens_per_s

    def learn(self, work: int, ahead: float, seconds: float, tokens_per_s: float, *, is_slice: bool) -> float:
        """Learn from `work` tokens that waited behind `ahead` others. Returns the sample's weight.

        A slice is not tokenized and not transferred, so it has little of the usual latency.
        """
        tokens = work + ahead
        if work < _SHORT_TOKENS and not ahead and not is_slice:
            self.latency_s += 0.1 * (max(0.0, seconds - tokens / tokens_per_s) - self.latency_s)
        # The work ahead is only an estimate, so a sample counts by the share that was its own.
        weight = (work / tokens) ** 2 * min(1.0, work / _FULL_WEIGHT_TOKENS)
        keep = _MEMORY_TOKENS / (_MEMORY_TOKENS + weight * tokens)
        self.tokens = keep * self.tokens + weight * tokens
        computing_s = seconds if is_slice else max(seconds - self.latency_s, seconds / 4)
        self._seconds = keep * self._seconds + weight * computing_s
        return weight

    def tokens_per_s(self, prior: float) -> float:
        return (self.tokens + _PRIOR_TOKENS) / (self._seconds + _PRIOR_TOKENS / prior)


class DecodeSpeed:
    def __init__(self) -> None:
        self.tpot_s = 0.0
        """The recent time per output token, or 0 while there is no evidence."""
        self._requests = 0.0
        self._best_tpot_s = math.inf

    def learn(self, tpot_s: float, requests: int) -> None:
        weight = 1 / (3 + requests) if self.tpot_s else 1.0
        self.tpot_s += weight * (tpot_s - self.tpot_s)
        self._requests += weight * (requests - self._requests)
        self._best_tpot_s = min(self._best_tpot_s, self.tpot_s)

    def is_crowded(self, requests: int, tpot_target_s: float) -> bool:
        """Whether this batch would miss a target that the endpoint is known to meet with a smaller one."""
        if not 0 < self._best_tpot_s < 0.7 * tpot_target_s:
            return False
        return requests >= max(8, self._requests * 0.95 * tpot_target_s / self.tpot_s)
