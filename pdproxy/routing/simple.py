"""The simple policies: round robin, least tokens and session hash."""

import itertools
from collections.abc import Sequence

from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.settings import Policy


class Simple:
    """One role's simple policy."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.pins = policy == "least_tokens"
        self._turns = itertools.count()
        self._credit: dict[str, float] = {}

    def rank(self, job: Job, endpoints: Sequence[Endpoint]) -> tuple[list[Endpoint], Reason]:
        """The endpoints that will do, best first."""
        if self.policy == "least_tokens":
            turn = next(self._turns) % len(endpoints)
            rotated = [*endpoints[turn:], *endpoints[:turn]]
            tokens = job.prompt.tokens
            return sorted(rotated, key=lambda e: (e.load.tokens + tokens) / e.weight), Reason.LOAD
        if self.policy == "session_hash" and job.session is not None:
            weights = {each.name: each.weight for each in endpoints}
            name = rank_by_hash(weights, job.session, separator="")[0]
            return [each for each in endpoints if each.name == name], Reason.HASH
        return [self._in_turn(endpoints)], Reason.ROUND_ROBIN

    def _in_turn(self, endpoints: Sequence[Endpoint]) -> Endpoint:
        self._credit = {each.name: self._credit.get(each.name, 0.0) + each.weight for each in endpoints}
        chosen = max(endpoints, key=lambda each: self._credit[each.name])
        self._credit[chosen.name] -= sum(each.weight for each in endpoints)
        return chosen
