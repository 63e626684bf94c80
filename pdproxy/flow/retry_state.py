"""What the retry policy remembers about one request."""

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool


class RetryState:
    """Made at a request's first failure or first helper call, so an ordinary request has none."""

    def __init__(self) -> None:
        self.failures = 0
        self.attempts = 0
        """The failures that reached an engine."""
        self.deaths: set[str] = set()
        """The servers that died while they had this request."""
        self.blamed: set[tuple[Endpoint, ...]] = set()
        self.stale: dict[Endpoint, Pool] = {}

    def for_sample(self) -> "RetryState":
        """One choice of a fan-out has its own attempts, since one fault can fail all the choices at once."""
        state = RetryState()
        state.deaths, state.blamed = self.deaths, self.blamed
        return state
