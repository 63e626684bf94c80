"""A request that is turned away keeps its place, so that no request can be refused for ever.

A client sends a refused request again, perhaps to another replica. Its wait then counts from its first try.
"""

from collections.abc import Callable

from pdproxy.routing.jobs import Job
from pdproxy.routing.mirror import Places

# These are multiples of `ttft_target`, so 1 is 5 s by default:
_WORTH_KEEPING = 1.0  # a request that has waited less than this loses little by starting again
_KEPT = 360.0  # a place that is older than this belongs to a client that gave up


class PlaceKeeper:
    def __init__(self, places: Places, share: Callable[[str, float | None], None], target_s: float) -> None:
        """`share` writes a place into `places`, on this replica and on the others."""
        self._places = places
        self._share = share
        self._target_s = target_s

    def first_try_at(self, job: Job, now: float) -> float:
        """When the client of a job that has just arrived first sent it. Its kept place is used up."""
        if not self._places or (since := self._places.get(_name(job))) is None:
            return now
        self._share(_name(job), None)
        return since if 0 <= now - since < _KEPT * self._target_s else now

    def keep(self, job: Job, now: float) -> None:
        """A waiting job was refused, or its client left."""
        if job.prompt.chain and now - job.first_try_at >= _WORTH_KEEPING * self._target_s:
            self._share(_name(job), job.first_try_at)


def _name(job: Job) -> str:
    """What a request is known by when it returns: its prompt's last fingerprint."""
    return job.prompt.chain[-8:].hex()
