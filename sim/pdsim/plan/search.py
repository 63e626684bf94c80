"""The search over layouts of a GPU budget, each judged by the load that it carries in the simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pdsim.model.goodput import ATTAINMENT, find_goodput, score
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY, Outcome, simulate
from pdsim.plan.profiles import PlanError, Profile, read_profile
from pdsim.workloads import BLOCK_TOKENS, Workload

_USUAL_BUSYNESS = 0.75


class Roles(NamedTuple):
    prefill: Profile | None
    """None: no split, and the decode endpoints do both."""
    decode: Profile


class Layout(NamedTuple):
    roles: Roles
    prefills: int
    decodes: int

    @property
    def prefill_gpus(self) -> int:
        return self.prefills * self.roles.prefill.gpus if self.roles.prefill else 0

    @property
    def gpus(self) -> int:
        return self.prefill_gpus + self.decodes * self.roles.decode.gpus

    def scenario(self, targets: Scenario) -> Scenario:
        """The settings of the engines are those of the profile that computes the prompts."""
        prefill, decode = self.roles
        first = prefill or decode
        return replace(
            targets,
            prefills=(prefill.for_prefill(),) * self.prefills if prefill else (),
            decodes=(decode.for_decode(split=prefill is not None),) * self.decodes,
            engine=first.engine,
            reports_settings=first.engine == "sglang",
            batch_tokens=first.batch_tokens,
            long_prefill_tokens=first.long_prefill_tokens or None,
            shortest_first=first.shortest_first,
            page_tokens=BLOCK_TOKENS,
            host_tokens_per_s=first.host_tokens_per_s,
            store_tokens=first.store_tokens,
            store_tokens_per_s=first.store_tokens_per_s,
            tokenize_tokens_per_s=first.tokenize_tokens_per_s,
            tokenizers_per_rank=first.tokenizers_per_rank,
            transfer_tokens_per_s=min(each.transfer_tokens_per_s for each in self.roles if each),
        )


class Result(NamedTuple):
    layout: Layout
    capacity: float
    """The highest load at which 90% of requests meet both targets, and few wait for a minute."""
    limit: str
    """The target that more requests miss beyond it."""
    summary: dict[str, float]
    """Of the run nearest below the capacity, or of the lightest run if none met the targets."""


def read_roles(paths: Sequence[Path]) -> Roles:
    if len(paths) > 2:
        raise PlanError("--profile takes one profile here, or prefill's and then decode's")
    return Roles(read_profile(paths[0]), read_profile(paths[-1]))


def choices_of_roles(profiles: Sequence[Profile], gpus: int) -> list[Roles]:
    if len({profile.model.lower() for profile in profiles} - {""}) > 1:
        models = ", ".join(sorted({profile.model for profile in profiles} - {""}))
        raise PlanError(f"the profiles are of several models ({models}); plan for one at a time")
    split = [Roles(p, d) for p in profiles for d in profiles if p.pairs_with(d) and p.gpus + d.gpus <= gpus]
    unsplit = [Roles(None, profile) for profile in profiles if profile.gpus <= gpus]
    if not unsplit:
        raise PlanError(f"--gpus {gpus} is less than one server needs ({min(p.gpus for p in profiles)})")
    return split + unsplit


@dataclass(frozen=True)
class Search:
    workload: Workload
    targets: Scenario
    gpus: int
    seed: int = 1
    exhaustive: bool = False

    def explore(self, roles: Roles) -> list[Result]:
        """Every layout that was tried. Capacity has a single peak, so hill climbing finds the best one."""
        prefill, decode = roles
        prefills, load = self._guess(roles)
        if prefill is None:
            return [self.measure(self._layout(roles, 0), load)]
        splits = range(1, (self.gpus - decode.gpus) // prefill.gpus + 1)
        # Of the splits that leave the same number of decodes, only the last uses all that it can.
        layouts = list({(each := self._layout(roles, count)).decodes: each for count in splits}.values())
        best = min(range(len(layouts)), key=lambda at: abs(layouts[at].prefills - prefills))
        results = {best: self.measure(layouts[best], load)}
        stride = max(1, len(layouts) // 8)
        while stride:
            for at in range(len(layouts)) if self.exhaustive else (best - stride, best + stride):
                if 0 <= at < len(layouts) and at not in results:
                    results[at] = self.measure(layouts[at], results[best].capacity or load)
            higher = max(results, key=lambda at: results[at].capacity)
            stride, best = stride // 2 if higher == best else stride, higher
        return [results[at] for at in sorted(results)]

    def measure(self, layout: Layout, start: float) -> Result:
        runs: dict[float, tuple[dict[str, float], str]] = {}

        def attainment_at(load: float) -> float:
            outcome = self._run(layout, load)
            if not outcome.flights:
                return 0.0
            runs[load] = outcome.summary(), _most_missed(outcome)
            return score(runs[load][0])

        capacity = find_goodput(attainment_at, start, whole=self.workload.closed)
        if not runs:
            raise PlanError(f"{self.workload.name} has too few requests to simulate")
        below = max((load for load in runs if load <= capacity), default=min(runs))
        beyond = [load for load in runs if load >= capacity and score(runs[load][0]) < ATTAINMENT]
        return Result(layout, capacity, runs[min(beyond)][1] if beyond else "", runs[below][0])

    def _layout(self, roles: Roles, prefills: int) -> Layout:
        left = self.gpus - Layout(roles, prefills, 0).gpus
        return Layout(roles, prefills, left // roles.decode.gpus)

    def _run(self, layout: Layout, load: float) -> Outcome:
        return simulate(self.workload, load, PDPROXY, layout.scenario(self.targets), self.seed)

    def _guess(self, roles: Roles) -> tuple[float, float]:
        """A number of prefills and a load to start from, by the work that each role had in one light run."""
        prefill, decode = roles.prefill or roles.decode, roles.decode
        load = self.workload.usual_load * (1 if self.workload.usual_load <= 1 else 0.25)
        roomy = Layout(
            roles, math.ceil(8 / prefill.ranks) if roles.prefill else 0, math.ceil(8 / decode.ranks)
        )
        outcome = self._run(roomy, load)
        computed = sum(flight.computed_tokens for flight in outcome.flights)
        prefills = computed / (prefill.ranks * prefill.prefill_tokens_per_s) / outcome.counted_s
        decodes = _decodes_needed(outcome, decode) / decode.ranks
        if not (gpus := prefills * prefill.gpus + decodes * decode.gpus):
            return 1, load
        return prefills * self.gpus / gpus, load * _USUAL_BUSYNESS * self.gpus / gpus


def _decodes_needed(outcome: Outcome, profile: Profile) -> float:
    """How many ranks it takes, going by the largest batch that meets the target, or by KV memory."""
    token_s = min(outcome.scenario.tpot_target_s, 1.5 * profile.step_s / profile.tokens_per_step)
    spare_s = outcome.scenario.tpot_target_s * profile.tokens_per_step - profile.step_s
    batch = max(1.0, spare_s / profile.step_per_request_s) if profile.step_per_request_s else math.inf
    requests = [flight.request for flight in outcome.flights]
    by_batch = sum(request.output_tokens for request in requests) * outcome.scenario.tpot_target_s / batch
    by_memory = sum(
        request.output_tokens * token_s * (request.input_tokens + request.output_tokens)
        for request in requests
    )
    return max(by_batch, by_memory / profile.kv_tokens) / outcome.counted_s


def _most_missed(outcome: Outcome) -> str:
    targets = outcome.scenario
    late = sum(flight.ttft_s > targets.ttft_target_s for flight in outcome.flights)
    slow = sum(targets.tpot_target_s < flight.tpot_s and not flight.refused for flight in outcome.flights)
    return "TTFT" if late >= slow else "TPOT"
