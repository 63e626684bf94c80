"""Nobody is lost to waiting, priority and share hold in every line, and operators see the wait."""

from collections import Counter

import pytest

from pdproxy.flow.settings import FlowSettings
from pdproxy.routing.claims import DECODE, PREFILL, Waiting
from pdproxy.routing.limits import Refuse
from pdproxy.routing.overview import beliefs, queue_figures, saturation
from tests.routing.rig import SPEED, Rig, specs


def play(rig, until_s, arrive=lambda: None):
    """One engine that computes in arrival order. Returns the jobs in the order of their answers."""
    answered, running = [], []
    while rig.now < until_s:
        arrive()
        running += rig.placed()
        if not running:
            rig.now += 0.25
            continue
        placement = rig.finish(running.pop(0))
        if placement.slice_tokens:
            rig.again(placement.job)
        else:
            answered.append(placement.job)
    return answered


def test_a_burst_of_cold_prompts_is_served_whole_and_one_after_the_other():
    rig, wait_s = Rig(specs(1)), FlowSettings().max_wait_s
    jobs = [rig.submit_tokens(at, 50_000, wait_s=wait_s, sliceable=True) for at in range(60)]
    assert play(rig, 301) == jobs
    assert rig.is_idle()


def test_without_admission_cold_prompts_take_turns():
    def answered(admission):
        rig = Rig(specs(1), admission=admission)
        for at in range(3):
            rig.submit_tokens(at, 50_000, sliceable=True)
        return len(play(rig, 7))

    assert (answered(True), answered(False)) == (1, 0)


@pytest.mark.parametrize("scheduling", ["auto", "shortest_first"])
@pytest.mark.parametrize("tokens", [2000, 10_000])
def test_a_long_prompt_is_served_although_short_ones_alone_overload_the_engine(tokens, scheduling):
    rig, count = Rig(specs(1), engine_scheduling=scheduling), 0

    def arrive():
        nonlocal count
        while count < 1.2 * rig.now * SPEED / tokens:
            rig.submit_tokens(count := count + 1, tokens)

    play(rig, 10, arrive)
    long = rig.submit_tokens("long", 100_000, sliceable=True)
    assert long in play(rig, 900, arrive)


def full_cache(**settings):
    rig = Rig(specs(1), cache_tokens=200_000, **settings)
    for at in range(5):
        rig.submit_tokens(at, 50_000, tenant="batch", priority=-10)
    play(rig, 30)
    return rig


def test_a_higher_priority_takes_cache_room_at_once():
    rig = full_cache()
    for at in range(5, 10):
        rig.submit_tokens(at, 50_000, tenant="batch", priority=-10, sliceable=True)
    urgent = rig.submit_tokens("urgent", 100_000, tenant="urgent", priority=10, sliceable=True)
    assert play(rig, rig.now + 12)[0] is urgent


def test_a_limit_on_waiting_for_cache_room_applies_only_if_it_is_set():
    for settings, refused in (
        ({}, 0),
        ({"admission_wait_s": 3}, 1),
        ({"admission_wait_s": 3, "admission": False}, 0),
    ):
        rig = full_cache(**settings)
        for at in (10, 11):
            rig.submit_tokens(at, 190_000)
        assert sum(isinstance(each, Refuse) for each in rig.run_until(rig.now + 4)) == refused
        held = not refused and settings.get("admission", True)
        assert beliefs(rig.scheduler, rig.now)["waiting_conversations"] == held


def full_batch(places=8):
    rig = Rig(specs(1, 1))
    running = [rig.place(b"x" * at) for at in range(1, 25)]
    for each in running:
        rig.prefill(each)
    assert rig.scheduler.queue_read("d1", places, 24 - places, rig.now) == 0, "one reading proves nothing"
    assert rig.scheduler.queue_read("d1", places, 24 - places, rig.now) == 24 - places - 1
    for each in running[places + 1 :]:
        rig.scheduler.finished(each, rig.now)
    return rig, running[: places + 1]


def take_places(rig, running, count):
    """End `count` streams, one at a time, and give the jobs that took their places."""
    jobs = []
    for _ in range(count):
        assert rig.placed() == []
        rig.scheduler.finished(running.pop(0), rig.now)
        (placement,) = rig.placed()
        rig.prefill(placement)
        running.append(placement)
        jobs.append(placement.job)
    return jobs


def test_places_on_decode_go_by_priority_and_then_by_age_whatever_the_work():
    rig, running = full_batch()
    jobs = []
    for at, tokens in enumerate((9000, 100, 5000)):
        rig.now += 0.1
        jobs.append(rig.submit_tokens(at, tokens))
    urgent = rig.submit_tokens("urgent", 8000, priority=10)
    assert take_places(rig, running, 4) == [urgent, *jobs]


def test_places_on_decode_go_by_share():
    rig, running = full_batch()
    for at in range(80):
        rig.submit_tokens(at, 100, tenant="ab"[at >= 40], share=1 + 2 * (at >= 40))
    assert Counter(job.tenant for job in take_places(rig, running, 20)) == {"a": 5, "b": 15}


def test_a_request_that_cannot_be_split_gets_its_turn_at_a_full_batch():
    rig, running = full_batch()
    jobs = []
    for at in range(12):
        rig.now += 0.1
        jobs.append(rig.submit_tokens(at, 3000 if at % 2 else 100, split=at % 2 == 0))
    assert jobs[1] in take_places(rig, running, 9)


def test_a_batch_limit_that_was_too_low_is_raised():
    rig, _ = full_batch()
    rig.submit_tokens(1, 100)
    assert rig.placed() == []
    rig.scheduler.queue_read("d1", 9, 0, rig.now)
    assert len(rig.placed()) == 1


def test_a_full_batch_shows_in_the_queue_and_in_saturation():
    rig, _ = full_batch()
    rig.scheduler.queue_read("d1", 8, 1, rig.now)
    for at in range(15):
        rig.submit_tokens(at, 100)
    rig.run()
    figures = queue_figures(rig.scheduler)
    assert (figures["queued_requests"], figures["engine_queued_requests"]) == (16, 1)
    assert saturation(rig.scheduler, rig.now)[DECODE] == 3


def test_saturation_rises_for_as_long_as_the_queue_grows():
    rig, count, seen = Rig(specs(1)), 0, []

    def arrive():
        nonlocal count
        while count < rig.now:
            rig.submit_tokens(count := count + 1, 19_000)

    for minute in range(1, 5):
        play(rig, 60 * minute, arrive)
        seen.append(saturation(rig.scheduler, rig.now)[PREFILL])
    assert seen == pytest.approx([10.8, 21.6, 32.4, 43.2], rel=0.15)


def test_every_replica_shows_the_same_queue():
    one, other = Rig(specs(1)), Rig(specs(1))
    announced = {}
    one.ledger.announce = announced.update
    for at in range(10):
        one.submit_tokens(at, 30_000)
    one.run_until(0.9)
    other.mirror.waiting_elsewhere.update(announced)
    booked = one.mirror.loads["p1"]
    load = other.mirror.loads["p1"]
    load.requests, load.tokens, load.work = booked.requests, booked.tokens, booked.work
    other.mirror.changed_elsewhere("p1", 0)
    assert queue_figures(one.scheduler) == queue_figures(other.scheduler)
    assert saturation(one.scheduler, 1)[PREFILL] == saturation(other.scheduler, 1)[PREFILL] > 5


def test_a_prefill_that_is_far_slower_than_predicted_is_saturated():
    rig = Rig(specs(1))
    for at in range(3):
        rig.place(b"%d" % at * 4000)
    assert saturation(rig.scheduler, 0.1)[PREFILL] < 0.1
    assert saturation(rig.scheduler, 2)[PREFILL] >= 1


def test_replicas_do_not_keep_waking_each_other():
    rig, _ = full_batch()
    announcements = []
    rig.ledger.announce = lambda waiting: announcements.append(dict(waiting))
    rig.submit_tokens(1, 100)
    rig.run()
    ((name, _),) = announcements[0].items()
    for _ in range(100):
        rig.now += 0.002
        rig.mirror.waiting_elsewhere[name] = Waiting(1, 100, 1.0)
        rig.mirror.changed.add(name)
        rig.run()
    assert len(announcements) == 1


def test_a_quick_turn_leaves_an_endpoint_whose_queue_has_aged():
    rig = Rig()
    rig.serve(b"a" * 1000, session="s", avoid=rig.on("p1"))
    for at in range(60):
        rig.submit_tokens(at, 5000, avoid=rig.on("p1"))
    play(rig, 15)
    rig.scheduler.fleet.endpoints["p1"].load.work = 0
    job = rig.submit(b"a" * 1100, session="s")
    assert [each.prefill for each in rig.placed() if each.job is job] == ["p2"]


@pytest.mark.parametrize(("priority", "kept"), [(0, 2), (1, 3), (-1, 0)])
def test_a_flood_leaves_other_tenants_the_caches_that_they_need_up_to_their_share(priority, kept):
    rig = Rig(specs(4), cache_tokens=200_000)
    rig.serve(b"c" * 400_000, tenant="calm", priority=priority)
    for at in range(60):
        rig.submit_tokens(at, 20_000, tenant="flood")
    for each in rig.placed():
        rig.finish(each)
    assert len({each.prefill for each in rig.placed()}) == 4 - kept
