"""The scheduler's own rules: deadlines, shedding, forcing, and the bound on the work of one call."""

import math
import random
from collections import Counter

import pytest

from pdproxy.routing.choice import Chooser
from pdproxy.routing.limits import Refuse
from pdproxy.routing.scheduler import Start
from tests.routing.rig import Rig, specs, text


def blocked(**limits):
    """One prefill endpoint, which is busy for 100 s."""
    rig = Rig(specs(1))
    vars(rig.scheduler.limits).update(limits)
    rig.submit(text("blocker", 1_000_000))
    rig.run()
    return rig


def test_a_job_is_refused_at_its_deadline_and_not_before():
    rig = blocked()
    job = rig.submit(text(1, 30_000), wait_s=7)
    assert rig.run_until(6.9) == []
    assert rig.run_until(7.1) == [Refuse(job, "wait_too_long", 5)]
    assert rig.scheduler.idle


def test_the_limit_on_waiting_covers_all_of_a_jobs_attempts():
    rig = Rig([])
    job = rig.submit(text(1, 100), wait_s=10)
    rig.run_until(6)
    rig.scheduler.set_endpoints(specs(1), rig.now)
    (start,) = rig.run()
    rig.scheduler.finished(start.placement, rig.now)
    rig.scheduler.set_endpoints([], rig.now)
    rig.scheduler.submit(job, rig.now, 10)
    assert rig.run_until(9.9) == []
    assert [each.code for each in rig.run_until(10.1)] == ["wait_too_long"]


def test_a_full_queue_sheds_the_lowest_priority():
    rig = blocked(max_requests=20)
    for at in range(20):
        rig.submit(text(at, 20_000), tenant="batch", priority=-10)
    refused = rig.run()
    for at in range(20, 40):
        rig.submit(text(at, 20_000), tenant="interactive", priority=10)
        refused += rig.run()
    assert Counter((each.job.tenant, each.code) for each in refused) == {("batch", "line_full"): 20}
    late = rig.submit(text(99, 20_000), tenant="batch", priority=-10)
    assert [each.job for each in rig.run()] == [late]


@pytest.mark.parametrize("limits", [{"max_requests": 30}, {"max_bytes": 30 * 80_000}])
def test_a_full_queue_ends_up_divided_by_the_tenants_shares(limits):
    rig, waiting = blocked(**limits), set()
    for at in range(120):
        tenant, share = ("early", 1) if at < 60 or at % 2 else ("late", 2)
        waiting.add(rig.submit(text(at, 20_000), tenant=tenant, share=share))
        waiting -= {each.job for each in rig.run()}
    assert Counter(job.tenant for job in waiting) == {"early": 10, "late": 20}


def test_a_queue_of_no_length_still_serves_what_need_not_wait_and_never_sheds_a_retry():
    rig = Rig(specs(1))
    rig.scheduler.limits.max_requests = 0
    job = rig.submit(text(1, 100))
    (start,) = rig.run()
    rig.scheduler.finished(start.placement, rig.now)
    rig.scheduler.set_endpoints([], rig.now)
    rig.scheduler.submit(job, rig.now, 60)
    new = rig.submit(text(2, 100))
    assert rig.run() == [Refuse(new, "line_full", 1)]


def test_a_job_that_the_ledger_keeps_rejecting_is_forced_in_the_end():
    rig, forced = Rig(), []
    job = rig.submit(text(1, 100))
    for _ in range(8):
        (start,) = rig.run(confirm=False)
        forced.append(start.force)
        rig.scheduler.rejected(start.placement, rig.now)
        rig.again(job)
    assert forced == [False] * 7 + [True]


def test_a_sliced_job_keeps_its_place_between_slices_until_it_is_withdrawn():
    rig = Rig(specs(1))
    rig.submit(text(0, 100))
    rig.scheduler.finished(rig.run()[0].placement, rig.now)
    rig.submit(text(1, 40_000), sliceable=True)
    (first,) = rig.run()
    longer = rig.submit(text(2, 90_000))
    rig.scheduler.prefilled(first.placement, first.placement.slice_tokens, 0, rig.now)
    assert rig.run_until(5) == []
    rig.scheduler.withdraw(first.placement.job, rig.now)
    assert [each.placement.job for each in rig.run()] == [longer]


@pytest.mark.parametrize("endpoints", [32, 512])
def test_the_work_of_one_call_does_not_grow_with_the_fleet_or_the_queue(endpoints, monkeypatch):
    estimate, estimates, most = Chooser._estimate, 0, 0

    def counted(*args):
        nonlocal estimates
        estimates += 1
        return estimate(*args)

    def run():
        nonlocal estimates, most
        while True:
            estimates = 0
            commands.extend(rig.scheduler.commands(rig.now))
            most = max(most, estimates)
            if rig.scheduler.wake_at > rig.now:
                return

    monkeypatch.setattr(Chooser, "_estimate", counted)
    fleet, commands = specs(endpoints, endpoints), []
    rig = Rig(fleet[:2] + fleet[endpoints:])
    for at in range(600):
        rig.submit_tokens(at, 20_000)
        run()
    assert most < 100
    rig.now += 0.01
    rig.scheduler.set_endpoints(fleet, rig.now)
    run()
    assert most < 64 * 30
    assert len({each.placement.prefill for each in commands}) >= min(endpoints, 450)


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_events_answers_every_job_once_and_leaks_nothing(seed):
    rng = random.Random(seed)
    fleet = specs(3, 2, capacity_tokens=200_000, tokens_per_s=None, slices_alone=bool(seed % 2))
    policy = "least_tokens" if seed % 5 == 4 else "kv_aware"
    rig = Rig(fleet, cache_tokens=200_000, disaggregate="auto", prefill_policy=policy, admission=seed % 7 > 0)
    rig.scheduler.limits.max_requests = 12
    scheduler, waiting, unconfirmed, running = rig.scheduler, {}, [], []

    def run():
        for command in rig.run(confirm=False):
            del waiting[command.placement.job if isinstance(command, Start) else command.job]
            if isinstance(command, Start):
                unconfirmed.append(command.placement)

    for _ in range(400):
        rig.now += rng.expovariate(2)
        draw = rng.random()
        if draw < 0.3:
            fields = {"session": rng.choice([None, "a", "b"]), "tenant": rng.choice("xy"), "sliceable": True}
            fields |= {"priority": rng.choice([0, 0, 1]), "split": rng.random() < 0.85}
            fields["excluded"] = frozenset(rng.choice([[], [], [], ["d1"], ["p1", "d2"]]))
            waiting[rig.submit_tokens(rng.randrange(12), rng.choice([10, 5000, 70_000]), **fields)] = None
        elif draw < 0.33 and waiting:
            job = rng.choice(list(waiting))
            del waiting[job]
            scheduler.withdraw(job, rig.now)
        elif draw < 0.36:
            scheduler.set_endpoints(rng.sample(fleet, rng.randint(0, 5)), rig.now)
        elif draw < 0.37:
            scheduler.restarted(rng.choice(fleet).name)
        elif draw < 0.39:
            for _ in range(2):
                scheduler.queue_read("d1", seed % 3, 5, rig.now)
        elif draw < 0.42 and unconfirmed:
            placement = unconfirmed.pop(0)
            scheduler.rejected(placement, rig.now)
            rig.again(placement.job)
            waiting[placement.job] = None
        elif draw < 0.7 and unconfirmed:
            running.append(unconfirmed.pop(0))
            scheduler.confirmed(running[-1])
        elif running:
            placement = running.pop(rng.randrange(len(running)))
            tokens = placement.slice_tokens or placement.job.prompt.tokens
            if rng.random() < 0.9:
                scheduler.prefilled(placement, tokens, placement.expected_cached, rig.now)
            scheduler.finished(placement, rig.now)
            if placement.slice_tokens and rng.random() < 0.9:
                scheduler.submit(placement.job, rig.now, 60)
                waiting[placement.job] = None
            else:
                scheduler.withdraw(placement.job, rig.now)
        run()
    scheduler.set_endpoints(fleet, rig.now)
    run()
    ended_at = rig.now
    while unconfirmed or running or scheduler.wake_at < math.inf:
        if unconfirmed or running:
            scheduler.finished((unconfirmed or running).pop(), rig.now)
        else:
            rig.now = scheduler.wake_at
        run()
    assert not waiting
    assert rig.is_idle()
    assert rig.now < ended_at + 10, "a job was left waiting for an idle pool"
