"""Plays a recording as it happened, and gives each request's times as they would have been recorded."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from pdproxy.billing.trace import Entry
from pdsim.model.cache import PrefixCache
from pdsim.model.clients import Clients
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import Simulation, quantile
from pdsim.workloads.recorded import conversation_numbers, requests_of
from pdsim.workloads.requests import BLOCK_TOKENS, Request, Turn, clip, merged

_TOOL_CALL_S = 30.0
"""A turn that follows an answer this soon was waiting for it. A later one keeps its recorded time."""
_UNSEEN_HIT_TOKENS = 1024
_LOOK_EVERY_S = 30.0
_LONGEST_S = 7200.0
"""A request that is still open this long after the last was due is taken as never answered."""
_ENDLESS_TOKENS = 2**60


class Served(NamedTuple):
    """One request. None stands for what was not recorded."""

    ttft_s: float | None
    tpot_s: float | None
    duration_s: float
    input_tokens: int
    cached_tokens: int | None


def as_recorded(entry: Entry) -> Served:
    """Only a complete answer shows its time per token."""
    tpot_s = None
    if entry.ttft_s and entry.outcome == "ok" and (entry.output_tokens or 0) > 1:
        tpot_s = (entry.duration_s - entry.ttft_s) / ((entry.output_tokens or 0) - 1)
    return Served(entry.ttft_s, tpot_s, entry.duration_s, entry.input_tokens, entry.cached_tokens)


def figures(served: Sequence[Served]) -> dict[str, float | None]:
    ttfts_s = sorted(each.ttft_s for each in served if each.ttft_s is not None)
    tpots_s = sorted(each.tpot_s for each in served if each.tpot_s is not None)
    counted = [each for each in served if each.cached_tokens is not None]
    prompt_tokens = sum(each.input_tokens for each in counted)
    return {
        "ttft_mean_s": fmean(ttfts_s) if ttfts_s else None,
        **{f"ttft_p{n}_s": quantile(ttfts_s, n / 100) if ttfts_s else None for n in (25, 50, 75, 90, 99)},
        "tpot_p50_s": quantile(tpots_s, 0.5) if tpots_s else None,
        "tpot_p90_s": quantile(tpots_s, 0.9) if tpots_s else None,
        "duration_mean_s": fmean(each.duration_s for each in served),
        "cache_hits": sum(each.cached_tokens or 0 for each in counted) / prompt_tokens
        if prompt_tokens
        else None,
    }


class Playback:
    def __init__(self, entries: Sequence[Entry]) -> None:
        """`entries` are in order of arrival."""
        self.entries = entries
        self.recorded = list(map(as_recorded, entries))
        self.conversations = conversation_numbers(entries)
        self.requests = list(requests_of(entries, self.conversations))
        self.span_s = entries[-1].arrived_at - entries[0].arrived_at
        self.possible_hits: list[int] = []
        """Each request's hit in one cache that never forgets."""
        self._cached_before: list[Request] = []
        """What engines found although the recording does not show it, since it began with warm caches."""
        cache, begun = PrefixCache(_ENDLESS_TOKENS), set()
        for entry, number, request in zip(entries, self.conversations, self.requests, strict=True):
            runs, found = merged(request.runs), entry.cached_tokens or 0
            hit = min(cache.hit_tokens(runs), request.input_tokens - 1)
            if number not in begun and found > hit + _UNSEEN_HIT_TOKENS:
                self._cached_before.append(
                    Request(found, 1, clip(runs, 0, found // BLOCK_TOKENS), request.session)
                )
            self.possible_hits.append(max(hit, found))
            begun.add(number)
            cache.store(runs, request.input_tokens)

    @property
    def cached_before_tokens(self) -> int:
        return sum(each.input_tokens for each in self._cached_before)

    def play(self, policy: str, scenario: Scenario, seed: int) -> list[Served]:
        """One for each entry. Its times are infinite if it was never answered."""
        simulation = Simulation(policy, scenario, seed)
        clock = simulation.clock
        clients = Clients(clock, simulation.routers, seed, sessions=True, retries=0)
        if self._cached_before:
            clients.admit(iter([iter([Turn(0.0, request) for request in self._cached_before])]))
            self._run(clients, simulation, len(self._cached_before), math.inf)
        clients.admit(self._users(clock.now))
        self._run(
            clients,
            simulation,
            len(clients.flights) + len(self.requests),
            clock.now + self.span_s + _LONGEST_S,
        )
        flights = {id(flight.request): flight for flight in clients.flights if not flight.refused}
        served = []
        for request, recorded in zip(self.requests, self.recorded, strict=True):
            flight, tokens = flights.get(id(request)), request.input_tokens
            ttft_s, tpot_s = (flight.ttft_s, flight.tpot_s) if flight else (math.inf, math.inf)
            served.append(
                Served(
                    recorded.ttft_s and ttft_s,
                    recorded.tpot_s and tpot_s,
                    flight.ended_at - flight.arrived_at if flight else math.inf,
                    tokens,
                    max(0, tokens - flight.computed_tokens) if flight else None,
                )
            )
        return served

    def _run(self, clients: Clients, simulation: Simulation, flights: int, until: float) -> None:
        clock, ended = simulation.clock, 0
        while ended < flights and clock.now < until:
            clock.run_until(clock.now + _LOOK_EVERY_S)
            while ended < len(clients.flights) and clients.flights[ended].ended:
                ended += 1

    def _users(self, start_s: float) -> Iterator[Iterator[Turn]]:
        """So an agent that gets its answers sooner also sends its next turns sooner."""
        users: list[list[Turn]] = []
        waiting: defaultdict[int, list[tuple[float, list[Turn]]]] = defaultdict(list)
        for entry, number, request in zip(self.entries, self.conversations, self.requests, strict=True):
            at_s = entry.arrived_at - self.entries[0].arrived_at
            own = waiting[number] = [each for each in waiting[number] if at_s - each[0] < _TOOL_CALL_S]
            if before := max(
                (each for each in own if each[0] <= at_s), key=lambda each: each[0], default=None
            ):
                waiting[number] = own = [each for each in own if each is not before]
                ended_s, turns = before
                turns.append(Turn(at_s - ended_s, request))
            else:
                users.append(turns := [Turn(start_s + at_s, request)])
            own.append((at_s + entry.duration_s, turns))
        return map(iter, users)
