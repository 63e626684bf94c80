"""Built-in workloads, which need no files. Lengths and pauses are log-normal, given by their medians."""

import itertools
import math
import random
from collections.abc import Callable, Iterator

from pdsim.workloads.requests import (
    BLOCK_TOKENS,
    COMMON_IDS,
    Conversation,
    Request,
    Runs,
    Turn,
    Workload,
    clip,
    closed_loop,
)


def _draw(rng: random.Random, median: float, sigma: float, most: float) -> int:
    return max(1, round(min(most, rng.lognormvariate(math.log(median), sigma))))


def _runs(system: int, system_tokens: int, own: int, tokens: int) -> Runs:
    """One of several system prompts, then the blocks from id `own` up."""
    runs = ((system * 2**16, system_tokens // BLOCK_TOKENS), (own, tokens // BLOCK_TOKENS))
    return clip(runs, 0, tokens // BLOCK_TOKENS)


def _agent(rng: random.Random) -> Conversation:
    """Tool results pile up behind one of three long system prompts, until the history is compacted."""
    system, own, turns = rng.randrange(3), COMMON_IDS, []
    tokens = 12_000 + _draw(rng, 8_000, 1.2, 120_000)
    for _ in range(_draw(rng, 40, 0.9, 400)):
        output = _draw(rng, 220, 1.0, 8_000)
        request = Request(tokens, output, _runs(system, 12_000, own, tokens))
        turns.append(Turn(_draw(rng, 12_000, 1.4, 300_000) / 1000, request))
        tokens += output + _draw(rng, 700, 1.3, 40_000)
        if tokens > 180_000:
            tokens, own = 12_000 + _draw(rng, 8_000, 0.4, 30_000), own + 2**16
    return turns


def _delegating_agent(rng: random.Random) -> Conversation:
    """An agent that hands one turn in twelve to up to four sub-agents, which work fast and side by side."""
    own, turns = itertools.count(COMMON_IDS + 2**24, 2**16), []
    for think_s, request in _agent(rng):
        count = rng.randint(1, 4) if rng.random() < 1 / 12 else 0
        sub_agents = tuple(_sub_agent(rng, next(own)) for _ in range(count))
        turns.append(Turn(think_s, request._replace(sub_agents=sub_agents)))
    return turns


def _sub_agent(rng: random.Random, own: int) -> Conversation:
    """It has a system prompt of its own, and none of its parent's history."""
    tokens, turns = 8_000 + _draw(rng, 1_500, 0.6, 10_000), []
    for _ in range(_draw(rng, 8, 0.7, 40)):
        output = _draw(rng, 150, 0.9, 4_000)
        turns.append(
            Turn(_draw(rng, 1_000, 1.0, 30_000) / 1000, Request(tokens, output, _runs(3, 8_000, own, tokens)))
        )
        tokens = min(140_000, tokens + output + _draw(rng, 1_200, 1.2, 20_000))
    return turns


def _chat(rng: random.Random) -> Conversation:
    """A few short turns with a person's pauses; one in five starts with a pasted document."""
    system, turns = min(rng.randrange(20), rng.randrange(20)), []
    tokens = 1_000 + (_draw(rng, 8_000, 0.8, 40_000) if rng.random() < 0.2 else 0)
    for _ in range(_draw(rng, 4, 0.8, 30)):
        tokens += _draw(rng, 120, 1.1, 4_000)
        output = _draw(rng, 250, 0.7, 2_000)
        request = Request(tokens, output, _runs(system, 1_000, COMMON_IDS, tokens))
        turns.append(Turn(_draw(rng, 15_000, 0.8, 120_000) / 1000, request))
        tokens += output
    return turns


def _open_loop(name: str, lengths: Callable[[random.Random], tuple[int, int]], usual_load: float) -> Workload:
    """Poisson arrivals of requests that share only a short instruction."""

    def users(load: float, seed: int) -> Iterator[Iterator[Turn]]:
        rng, at_s = random.Random(seed), 0.0
        for number in itertools.count(1):
            at_s += rng.expovariate(1) / load
            tokens, output = lengths(rng)
            yield iter([Turn(at_s, Request(tokens, output, _runs(0, 256, number * COMMON_IDS, tokens)))])

    return Workload(name, "requests/s", users, False, usual_load, usual_duration_s=600)


BUILT_IN = {
    workload.name: workload
    for workload in (
        closed_loop("agents", _agent, usual_load=84),
        closed_loop("sub-agents", _delegating_agent, usual_load=48),
        closed_loop("chat", _chat, usual_load=800, duration_s=360),
        _open_loop(
            "summarising",
            lambda rng: (256 + _draw(rng, 9_000, 0.7, 100_000), _draw(rng, 250, 0.5, 2_000)),
            5.5,
        ),
        _open_loop(
            "writing", lambda rng: (256 + _draw(rng, 400, 0.9, 8_000), _draw(rng, 2_000, 0.6, 12_000)), 6.0
        ),
        _open_loop("uniform", lambda rng: (8_192, 256), 9.0),
    )
}
