"""Whether an engine lets a short prompt pass a long one, judged by the order in which it answers."""

from collections import deque
from typing import NamedTuple

from pdproxy.routing.jobs import Scheduling

_VOTES_KEPT = 12
_VOTES_NEEDED = 3


class Run(NamedTuple):
    """One prompt's stay on an endpoint."""

    sent_at: float
    queued_at: float
    """By this time the engine had surely tokenized it and put it in its queue."""
    done_at: float
    work: int
    ahead_tokens: float
    """The work that it found there."""


def passed(short: Run, long: Run, margin_s: float) -> bool | None:
    """Whether `short` passed `long`. None unless it came later, and early enough for that to show."""
    margin_s = min(margin_s, (long.done_at - long.sent_at) / 2)
    if 4 * short.work > long.work or not long.queued_at < short.sent_at < long.done_at - margin_s:
        return None
    if short.ahead_tokens >= 2 * long.work:  # In a crowd, prompts pass or wait for many other reasons.
        return None
    if short.done_at < long.done_at - margin_s / 3:
        return True
    # A short prompt that was itself slow to start would have been late on any engine.
    return False if short.queued_at < long.done_at - margin_s else None


class Order:
    """The latest verdicts of `passed`, for one endpoint or for a whole pool."""

    def __init__(self) -> None:
        self.scheduling = Scheduling.UNKNOWN
        self._votes: deque[bool] = deque(maxlen=_VOTES_KEPT)

    def vote(self, has_passed: bool) -> None:
        self._votes.append(has_passed)
        if len(self._votes) >= _VOTES_NEEDED:
            # Much else can delay a short prompt, but little else lets it pass, so a minority is enough.
            interleaves = 3 * sum(self._votes) > len(self._votes)
            self.scheduling = Scheduling.INTERLEAVED if interleaves else Scheduling.ARRIVAL_ORDER
