"""One run: a workload at one load, through one policy, on one fleet."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pdsim.model.cache import PageCache
from pdsim.model.clock import Clock
from pdsim.model.engine import Engine
from pdsim.model.flight import STRIDE, Flight
from pdsim.model.ledger import Truth
from pdsim.model.replica import Replica
from pdsim.model.rivals import RIVALS, Limit, Rival
from pdsim.model.scenario import Scenario
from pdsim.workloads import Turn, Workload

PDPROXY, LIMIT = "pdproxy", "limit"
POLICIES = (PDPROXY, *RIVALS, LIMIT)
_GRACE_S = 600.0  # a counted request still open this long after the end never answered


@dataclass(frozen=True)
class Outcome:
    """The requests that arrived after the warm-up. One that was refused has an infinite TTFT."""

    flights: Sequence[Flight]
    counted_s: float
    scenario: Scenario

    def of_tenant(self, tenant: str) -> "Outcome":
        flights = [flight for flight in self.flights if flight.request.tenant == tenant]
        return Outcome(flights, self.counted_s, self.scenario)

    def summary(self) -> dict[str, float]:
        flights, count = self.flights, max(1, len(self.flights))
        ttft_s, tpot_s = self.scenario.ttft_target_s, self.scenario.tpot_target_s
        good = sum(flight.ttft_s <= ttft_s and flight.tpot_s <= tpot_s for flight in flights)
        served = [flight for flight in flights if flight.ttft_s < math.inf]
        prompt_tokens = max(1, sum(flight.request.input_tokens for flight in served))
        ttfts = sorted(flight.ttft_s for flight in flights)
        return {
            "requests": len(flights),
            "attainment": good / count,
            "good_per_s": good / self.counted_s,
            "cache_hits": 1 - sum(flight.computed_tokens for flight in served) / prompt_tokens,
            "ttft_p50_s": quantile(ttfts, 0.5),
            "ttft_p90_s": quantile(ttfts, 0.9),
            "ttft_p99_s": quantile(ttfts, 0.99),
            "ttft_max_s": quantile(ttfts, 1.0),
            "tpot_p90_s": quantile(sorted(flight.tpot_s for flight in served), 0.9),
            "local": sum(flight.local for flight in flights) / count,
            "refused": sum(flight.refused for flight in flights) / count,
        }


def quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else math.inf


def _routers(policy: str, scenario: Scenario, clock: Clock, seed: int) -> list[Callable[[Flight], None]]:
    store = PageCache(scenario.store_tokens) if scenario.store_tokens else None
    prefills = [Engine(f"p{at}", each, scenario, clock, store) for at, each in enumerate(scenario.prefills)]
    store = None if prefills else store
    decodes = [Engine(f"d{at}", each, scenario, clock, store) for at, each in enumerate(scenario.decodes)]
    if policy == LIMIT:
        return [Limit(prefills or decodes, decodes, seed).serve]
    if policy == PDPROXY:
        truth = Truth(clock, scenario.lag_s)
        return [Replica(prefills, decodes, scenario, truth).serve for _ in range(scenario.replicas)]
    return [Rival(policy, prefills, decodes, scenario, seed + at).serve for at in range(scenario.replicas)]


class _Users:
    """Plays a workload. Each request goes to a replica drawn by lot, as behind a plain load balancer."""

    def __init__(
        self, clock: Clock, routers: Sequence[Callable[[Flight], None]], sessions: bool, seed: int
    ) -> None:
        self.clock = clock
        self.routers = routers
        self.sessions = sessions
        self.rng = random.Random(seed)
        self.flights: list[Flight] = []

    def admit(self, users: Iterator[Iterator[Turn]]) -> None:
        if (user := next(users, None)) is not None:
            turn = next(user)
            self.clock.after(turn.think_s - self.clock.now, self._send, user, turn)
            self.clock.after(turn.think_s - self.clock.now, self.admit, users)

    def _send(self, user: Iterator[Turn], turn: Turn) -> None:
        request = turn.request if self.sessions else turn.request._replace(session=None)
        flight = Flight(request, request.block_ids(STRIDE), self.clock.now, lambda _: self._think(user))
        self.flights.append(flight)
        self.rng.choice(self.routers)(flight)

    def _think(self, user: Iterator[Turn]) -> None:
        if turn := next(user, None):
            self.clock.after(turn.think_s, self._send, user, turn)


def simulate(workload: Workload, load: float, policy: str, scenario: Scenario, seed: int) -> Outcome:
    end_s = scenario.duration_s or (math.inf if workload.span_s else workload.usual_duration_s)
    end_s = min(end_s, (workload.span_s or math.inf) / load)
    clock = Clock()
    users = _Users(clock, _routers(policy, scenario, clock, seed), scenario.sessions, seed)
    users.admit(workload.users(load, seed))
    clock.run_until(end_s)
    counted = unfinished = [flight for flight in users.flights if flight.arrived_at >= end_s / 5]
    # Traffic goes on meanwhile, or the last requests would have the fleet to themselves.
    while unfinished and clock.now < end_s + _GRACE_S:
        clock.run_until(clock.now + scenario.ttft_target_s)
        unfinished = [flight for flight in unfinished if flight.tpot_s == math.inf and not flight.refused]
    return Outcome(counted, 0.8 * end_s, scenario)
