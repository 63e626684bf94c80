"""The cases of docs/results.md in which pdproxy uses the whole fleet: lending, pulls and flex work."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from pdsim.model.fleets import FLEETS
from pdsim.model.scenario import Hardware, Scenario
from pdsim.model.simulation import PDPROXY, Outcome, Simulation, simulate
from pdsim.workloads import BUILT_IN, Request, Turn, Workload
from pdsim.workloads.requests import COMMON_IDS

TIERED = FLEETS["tiered"]
PREFILL, DECODE = TIERED.prefills[0], TIERED.decodes[0]
SLOW_PREFILL = replace(
    PREFILL,
    step_s=3 * DECODE.step_s,
    step_per_request_s=3 * DECODE.step_per_request_s,
    step_per_context_token_s=3 * DECODE.step_per_context_token_s,
)
"""It decodes three times slower than decode does."""
EITHER = replace(
    DECODE,
    prefill_tokens_per_s=PREFILL.prefill_tokens_per_s,
    kv_tokens=PREFILL.kv_tokens,
    host_tokens=PREFILL.host_tokens,
    prefix_cache=True,
)
"""The hardware of both roles, where they are alike."""
DRAIN_AT_S, DRAIN_S = 1200.0, 330.0


def split(prefills: int, decodes: int, prefill: Hardware = PREFILL, decode: Hardware = DECODE) -> Scenario:
    return replace(TIERED, prefills=(prefill,) * prefills, decodes=(decode,) * decodes)


def shifting_day(agents: Workload, policy: str, scenario: Scenario, load: int, seed: int) -> Outcome:
    """Users run agents for the first half of the counted time. Then each has three long texts written."""
    simulation = Simulation(policy, scenario, seed)
    shift_at_s = scenario.duration_s * (1 + scenario.warm_up_share) / 2

    def texts(rng: random.Random) -> Iterator[Turn]:
        for user in BUILT_IN["writing"].users(1, rng.getrandbits(32)):
            _, request = next(user)
            yield Turn(rng.expovariate(1 / 2), request._replace(runs=request.runs[:1]))

    def user(turns: Iterator[Turn], rng: random.Random) -> Iterator[Turn]:
        yield from itertools.takewhile(lambda _: simulation.clock.now < shift_at_s, turns)
        yield Turn(0.0, Request(64, 1, (), sub_agents=tuple(texts(rng) for _ in range(3))))

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        found = agents.within(scenario.max_context_tokens).users(load, seed)
        return (user(turns, random.Random(f"{seed}/{number}")) for number, turns in enumerate(found))

    return simulation.play(replace(agents, users=users, draw=None), load)


def hits_after_a_drain(agents: Workload, load: int, seed: int, *, drains: bool, pulls: bool) -> float:
    """The cache hits of the drained server's conversations, in their first turn after the drain."""
    scenario = replace(split(4, 8), peer_tiers=pulls, drain_s=DRAIN_S, duration_s=DRAIN_AT_S + DRAIN_S)
    simulation = Simulation(
        PDPROXY, replace(scenario, lose_prefill_at_s=DRAIN_AT_S if drains else None), seed
    )
    drained, homes = simulation.prefills[-1].name, {}

    def note_homes() -> None:
        pins = simulation.routers[0].scheduler.fleet.mirror.pins
        sessions = (f"{seed}-{user}-{count}" for user in range(load) for count in range(100))
        homes.update({session: None for session in sessions if pins.get("prefill", session) == drained})

    simulation.clock.after(DRAIN_AT_S, note_homes)
    for flight in simulation.play(agents, load).flights:
        if flight.arrived_at > DRAIN_AT_S and homes.get(flight.conversation, flight) is None:
            homes[flight.conversation] = flight
    moved = [flight for flight in homes.values() if flight]
    return 1 - sum(each.computed_tokens for each in moved) / sum(each.request.input_tokens for each in moved)


def with_endless_work(calm: Workload, tenant: str, workers: int) -> Workload:
    """Each worker asks for one summary after another."""

    def worker(number: int, seed: int) -> Iterator[Turn]:
        for count, user in enumerate(BUILT_IN["summarising"].users(1, seed * workers + number)):
            _, request = next(user)
            own = (2**62 + (number * 2**20 + count) * COMMON_IDS, request.runs[-1][1])
            yield Turn(0.0, request._replace(runs=(request.runs[0], own), tenant=tenant))

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        others = calm.users(load, seed) if load else ()
        return itertools.chain((worker(number, seed) for number in range(workers)), others)

    return replace(calm, users=users, draw=None)


def flex_figures(agents: Workload, scenario: Scenario, load: int, seed: int) -> dict[str, float]:
    """The spare capacity is what the prefill servers could compute beyond what the conversations need."""
    calm, scenario = agents.within(scenario.max_context_tokens), replace(scenario, flex_tenant="flex")
    alone = simulate(calm, load, PDPROXY, scenario, seed)
    both = simulate(
        with_endless_work(calm, "flex", 16 * scenario.prefill_endpoints), load, PDPROXY, scenario, seed
    )
    capacity = sum(each.prefill_tokens_per_s * each.ranks for each in scenario.prefills) * alone.counted_s
    needed, used = (
        sum(each.computed_tokens for each in run.finished) for run in (alone, both.of_tenant("flex"))
    )
    before, after = alone.summary(), both.of_tenant("").summary()
    figures = {"share": used / (capacity - needed)}
    for name in ("served_per_s", "ttft_p90_s", "cache_hits"):
        figures |= {name: before[name], f"{name} with flex": after[name]}
    return figures
