"""One run: a workload at one load, through one policy, on one fleet."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pdsim.model.clients import Clients, Router
from pdsim.model.clock import Clock
from pdsim.model.engine import Server
from pdsim.model.flight import Flight
from pdsim.model.ledger import Truth
from pdsim.model.prefill import new_cache
from pdsim.model.replica import Replica
from pdsim.model.rivals import RIVALS, Limit, Rival
from pdsim.model.scenario import Hardware, Scenario
from pdsim.model.yardstick import Yardstick
from pdsim.workloads import Workload

PDPROXY, YARDSTICK, LIMIT = "pdproxy", "yardstick", "limit"
POLICIES = (PDPROXY, *RIVALS, YARDSTICK, LIMIT)
LONG_WAIT_S = 60.0
_GRACE_S = 900.0
"""A counted request that is still open this long after the end is taken as never answered."""


@dataclass(frozen=True)
class Outcome:
    flights: Sequence[Flight]
    """The requests that arrived in the counted time. One that was never answered has an infinite TTFT."""
    finished: Sequence[Flight]
    """The requests whose answers ended in the counted time."""
    counted_s: float
    scenario: Scenario
    stopped_at: float

    def of_tenant(self, tenant: str) -> "Outcome":
        flights, finished = (
            [flight for flight in each if flight.request.tenant == tenant]
            for each in (self.flights, self.finished)
        )
        return replace(self, flights=flights, finished=finished)

    def summary(self) -> dict[str, float]:
        """A refused request counts once, however often its client sent it, and is never in target."""
        flights, count = self.flights, max(1, len(self.flights))
        ttft_s, tpot_s = self.scenario.ttft_target_s, self.scenario.tpot_target_s
        good = sum(f.ttft_s <= ttft_s and f.tpot_s <= tpot_s and not f.refusals for f in flights)
        served = [flight for flight in flights if flight.ttft_s < math.inf]
        prompt_tokens = max(1, sum(flight.request.input_tokens for flight in served))
        ttfts = sorted(flight.ttft_s for flight in flights)
        # Left out of the mean, they would reward a router for starving its longest prompts.
        unanswered = [self.stopped_at - f.arrived_at for f in flights if f.ttft_s == math.inf and not f.ended]
        gaps = sorted(flight.longest_gap_s for flight in served)
        kept_waiting = {flight.conversation for flight in flights if flight.ttft_s > max(LONG_WAIT_S, ttft_s)}
        return {
            "requests": len(flights),
            "served_per_s": len(self.finished) / self.counted_s,
            "tokens_per_s": sum(flight.request.output_tokens for flight in self.finished) / self.counted_s,
            "ttft_mean_s": fmean(ttfts[: len(served)] + unanswered or [math.inf]),
            "ttft_p50_s": quantile(ttfts, 0.5),
            "ttft_p90_s": quantile(ttfts, 0.9),
            "ttft_p99_s": quantile(ttfts, 0.99),
            "ttft_max_s": quantile(ttfts, 1.0),
            "over_a_minute": len(kept_waiting) / max(1, len({flight.conversation for flight in flights})),
            "lost": len(flights) - len(served),
            "refused": sum(flight.refused or flight.refusals > 0 for flight in flights) / count,
            "refusals_per_request": sum(flight.refusals for flight in flights) / count,
            "attainment": good / count,
            "good_per_s": good / self.counted_s,
            "cache_hits": 1 - sum(flight.computed_tokens for flight in served) / prompt_tokens,
            "tpot_p90_s": quantile(sorted(flight.tpot_s for flight in served), 0.9),
            "gap_p99_s": quantile(gaps, 0.99),
            "gap_max_s": quantile(gaps, 1.0),
            "local": sum(flight.local for flight in flights) / count,
            "lent": sum(flight.lent for flight in flights) / count,
        }


def quantile(ordered: Sequence[float], share: float) -> float:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else math.inf


class Simulation:
    """The servers and the routers of one run. Servers can be added and removed while it plays."""

    def __init__(self, policy: str, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.seed = seed
        self.clock = Clock()
        self.routers = _routers(policy, scenario, self.clock, seed)
        self._store = new_cache(scenario.store_tokens, scenario) if scenario.store_tokens else None
        self._numbers = {"p": itertools.count(), "d": itertools.count()}
        self.prefills = [self.new_server("p", hardware) for hardware in scenario.prefills]
        self.decodes = [self.new_server("d", hardware) for hardware in scenario.decodes]
        self.announce_servers()
        if scenario.lose_prefill_at_s is not None:
            self.clock.after(scenario.lose_prefill_at_s, self._lose_prefill)

    def new_server(self, role: str, hardware: Hardware) -> Server:
        """A server with empty caches. `role` is "p" or "d"."""
        store = self._store if role == "p" or not self.scenario.prefills else None
        return Server(f"{role}{next(self._numbers[role])}", hardware, self.scenario, self.clock, store)

    def announce_servers(self) -> None:
        """Tell the routers of a change to `prefills` or `decodes`. A removed server finishes its requests."""
        prefills, decodes = (
            [rank for each in role for rank in each.ranks] for role in (self.prefills, self.decodes)
        )
        for router in self.routers:
            router.set_endpoints(prefills, decodes)

    def _lose_prefill(self) -> None:
        self.prefills.pop()
        self.announce_servers()

    def play(self, workload: Workload, load: float) -> Outcome:
        scenario, clock = self.scenario, self.clock
        end_s = scenario.duration_s or (math.inf if workload.span_s else workload.usual_duration_s)
        end_s = min(end_s, (workload.span_s or math.inf) / load)
        start_s = scenario.warm_up_share * end_s
        retries = scenario.retries if workload.closed else 0
        clients = Clients(clock, self.routers, self.seed, sessions=scenario.sessions, retries=retries)
        clients.admit(workload.within(scenario.max_context_tokens).users(load, self.seed))
        clock.run_until(end_s)
        counted = unfinished = [flight for flight in clients.flights if flight.arrived_at >= start_s]
        finished = [
            each for each in clients.flights if start_s <= each.ended_at <= end_s and not each.refused
        ]
        # Traffic goes on meanwhile, or the last requests would have the fleet to themselves.
        while unfinished and clock.now < end_s + _GRACE_S:
            clock.run_until(clock.now + scenario.ttft_target_s)
            unfinished = [flight for flight in unfinished if not flight.ended]
        return Outcome(counted, finished, end_s - start_s, scenario, clock.now)


def _routers(policy: str, scenario: Scenario, clock: Clock, seed: int) -> list[Router]:
    if policy == PDPROXY:
        truth = Truth(clock, scenario.lag_s)
        return [Replica(scenario, truth) for _ in range(scenario.replicas)]
    if policy == YARDSTICK:
        return [Yardstick(scenario, seed)]
    return [Limit(seed) if policy == LIMIT else Rival(policy, scenario, seed)]


def simulate(workload: Workload, load: float, policy: str, scenario: Scenario, seed: int) -> Outcome:
    return Simulation(policy, scenario, seed).play(workload, load)
