"""Long prompts are served in the end under endless shorter work, without taking the whole pool."""

import itertools

import pytest

from pdproxy.routing.jobs import Scheduling
from pdproxy.routing.scheduler import Start
from tests.routing.rig import SPEED, SchedulerRig, specs

SHORT, LONG = 10_000, 130_000


def play(scheduling, long_prompts, seconds):
    """Short prompts arrive faster than the one endpoint computes them. Only long ones are sent again.

    Returns the length of each prompt that was computed, with the time at which it began.
    """
    rig, numbers = SchedulerRig(specs(1, scheduling=scheduling), slicing=False), itertools.count(1000)
    running, served, seeds, arrival_at = [], [], {}, 0.0

    def act(commands):
        for command in commands:
            if isinstance(command, Start):
                running.append(command.placement)
            elif command.job in seeds:
                seeds[rig.submit_tokens(seeds[command.job], LONG)] = seeds[command.job]

    while rig.now < seconds:
        while arrival_at <= rig.now:
            rig.submit_tokens(next(numbers), SHORT)
            arrival_at += 0.8 * SHORT / SPEED
        if rig.now > 10 and not seeds:
            seeds |= {rig.submit_tokens(seed, LONG): seed for seed in range(long_prompts)}
        act(rig.run())
        placement = running.pop(0)
        served.append((tokens := placement.job.prompt.tokens, rig.now))
        act(rig.run_until(rig.now + tokens / SPEED))
        rig.scheduler.prefilled(placement, tokens, 0, rig.now)
        rig.scheduler.finished(placement, rig.now)
    return served


@pytest.mark.parametrize("scheduling", [Scheduling.ARRIVAL_ORDER, Scheduling.SHORTEST_FIRST])
def test_a_long_prompt_is_served_although_each_try_is_refused_sooner(scheduling):
    assert LONG in [tokens for tokens, _ in play(scheduling, long_prompts=1, seconds=350)]


@pytest.mark.parametrize("scheduling", [Scheduling.ARRIVAL_ORDER, Scheduling.SHORTEST_FIRST])
def test_many_starved_prompts_leave_most_of_the_time_to_the_others(scheduling):
    late = [tokens for tokens, at in play(scheduling, long_prompts=60, seconds=900) if at > 450]
    assert 0.1 < late.count(LONG) * LONG / sum(late) < 0.4
