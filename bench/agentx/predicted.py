"""What the simulator predicts for a run, from the same fleet, traces and starting points."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from bench.agentx import figures
from bench.agentx.fleets import BATCH_TOKENS, FLEETS, PAGE_TOKENS
from pdproxy.settings import Settings
from pdsim.model.flight import Flight
from pdsim.model.scenario import Hardware, Scenario
from pdsim.model.simulation import simulate
from pdsim.workloads import Conversation, Request, Turn, Workload
from pdsim.workloads.conversations import conversation
from pdsim.workloads.weka import files_of, read_file

POLICIES = {
    "pdproxy": "pdproxy",
    "smg": "smg",
    "smg-sticky": "sticky",
    "vllm-router-cache": "cache-aware",
    "vllm-router-hash": "session-hash",
    "vllm-router-sticky": "sticky",
    # `lmetric` also gives decode to the least busy server. It is a counterpart only with one prefill server.
    "smg-least": "lmetric",
    "vllm-router-least": "lmetric",
}
_TOKENIZE_TOKENS_PER_S = 2_000_000
"""Measured on fastokens, which vLLM calls from one thread."""


@cache
def conversations(traces: str) -> dict[str, Conversation]:
    """aiperf shortens no pause, and gives every conversation a first line of its own."""
    lines = {file: read_file(file) for file in files_of(Path(traces))}
    for line in lines.values():
        line.preamble_tokens = 0
    return {file.stem: conversation(str(file), line, math.inf) for file, line in lines.items()}


def predict(run: Mapping) -> dict | None:
    """`run` is a real run's result. None if the simulator has no such router, or no such events."""
    fleet = FLEETS[run["fleet"]]
    if (policy := POLICIES.get(run["router"])) is None or fleet.drains or fleet.flex_workers:
        return None
    scenario = Scenario(
        prefills=tuple(Hardware(**asdict(each)) for each in fleet.prefills),
        decodes=tuple(Hardware(**asdict(each)) for each in fleet.decodes),
        batch_tokens=BATCH_TOKENS,
        page_tokens=PAGE_TOKENS,
        overlap=False,  # vLLM does that only on GPUs.
        tokenize_tokens_per_s=_TOKENIZE_TOKENS_PER_S,
        tokenizers_per_rank=1,
        disaggregate=Settings.model_fields["disaggregate"].default if policy == "pdproxy" else "always",
        warm_up_share=0.0,
    )

    def play(users: Sequence[Iterator[Turn]], duration_s: float) -> Sequence[Flight]:
        workload = Workload("agentx", "conversations", lambda *_: iter(users), True, len(users))
        return simulate(
            workload, len(users), policy, replace(scenario, duration_s=duration_s), run["seed"]
        ).flights

    # The measured window begins when the last request of the warm-up has ended. A first run finds that time.
    lanes = _Lanes(run)
    warm_up = play([iter([turn]) for turn in lanes.warm_up.values()], 1.0)
    ended_at = {flight.request.session: flight.ended_at for flight in warm_up}
    began_at = max(ended_at.values(), default=0.0)
    flights = play(lanes.users(ended_at, began_at), began_at + run["duration_s"])
    measured, cut_at = flights[len(warm_up) :], began_at + run["duration_s"] + figures.GRACE_S
    answered = [each for each in measured if each.ended_at <= cut_at and not each.refused]
    answers = [
        figures.Answer(
            each.ended_at - began_at, each.ttft_s, each.request.input_tokens, each.request.output_tokens
        )
        for each in answered
    ]
    begun = [each for each in measured if each.arrived_at + each.ttft_s <= began_at + run["duration_s"]]
    prompt_tokens = max(1, sum(each.request.input_tokens for each in begun))
    return figures.of_answers(answers) | {
        "failed": sum(each.refused for each in flights),
        "unfinished": sum(not each.refused for each in measured) - len(answered),
        "cache_hits": 1 - sum(each.computed_tokens for each in begun) / prompt_tokens,
        "warm_up_s": began_at,
    }


class _Lanes:
    """Each lane joins a trace after the turn that warmed it, and then takes the next trace that is unused."""

    def __init__(self, run: Mapping) -> None:
        self._traces = itertools.cycle(conversations(run["traces"]).items())
        self._sessions = itertools.count(1)
        self._rests: list[Conversation] = []
        self.warm_up: dict[int, Turn] = {}
        for lane in range(run["conversations"]):
            name, turns = self._next()
            if (warmed := run["warmed_turns"].get(name)) is not None:
                request, *_ = (turn.request for turn in turns[min(warmed, len(turns) - 1) :])
                self.warm_up[lane] = Turn(0.0, request._replace(output_tokens=1, sub_agents=()))
                turns = turns[warmed + 1 :]
            self._rests.append(turns)

    def users(self, ended_at: Mapping[str | None, float], began_at: float) -> list[Iterator[Turn]]:
        def user(lane: int) -> Iterator[Turn]:
            pause_s = began_at
            if warm_up := self.warm_up.get(lane):
                yield warm_up
                pause_s -= ended_at.get(warm_up.request.session, 0.0)
            turns = itertools.chain(self._rests[lane], self._later())
            yield next(turns)._replace(think_s=pause_s)
            yield from turns

        return [
            user(lane) for lane in sorted(range(len(self._rests)), key=lambda lane: lane not in self.warm_up)
        ]

    def _later(self) -> Iterator[Turn]:
        while True:
            yield from self._next()[1]

    def _next(self) -> tuple[str, Conversation]:
        name, turns = next(self._traces)
        return name, self._as_own(turns, next(self._sessions) << 40)

    def _as_own(self, turns: Conversation, shift: int) -> Conversation:
        """With block ids that no other conversation has. Each sub-agent is a session of its own."""
        session = str(next(self._sessions))

        def own(request: Request) -> Request:
            runs = tuple((first + shift, count) for first, count in request.runs)
            sub_agents = tuple(self._as_own(each, shift) for each in request.sub_agents)
            return request._replace(runs=runs, session=session, sub_agents=sub_agents)

        return [Turn(think_s, own(request)) for think_s, request in turns]
