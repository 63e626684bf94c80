"""Waiting, slicing, pairing and learning."""

from collections import Counter
from dataclasses import replace

import pytest

from pdproxy.routing.claims import Waiting
from tests.routing.rig import Rig, specs, text


def drain(rig):
    order = []
    while placements := rig.placed():
        order += [rig.finish(placement).job for placement in placements]
    return order


def test_short_work_passes_long_work_and_priority_passes_both():
    rig = Rig(specs(1))
    running = rig.place(text(0, 30_000))
    long, short = rig.submit(text(1, 30_000)), rig.submit(text(2, 20_000))
    urgent = rig.submit(text(3, 40_000), priority=1)
    assert (rig.placed(), len(rig.scheduler.limits.waits)) == ([], 3)
    rig.finish(running)
    assert drain(rig) == [urgent, short, long]


@pytest.mark.parametrize(
    ("tokens", "passed_by"),
    [(40_000, 6), (900_000, 70)],
    ids=["1.5 s more work weighs as much as 15 s of waiting", "90 s of work counts as 20 s"],
)
def test_long_work_ages_past_a_stream_of_shorter_work(tokens, passed_by):
    rig = Rig(specs(1))
    running = rig.place(text("first", 25_000))
    long = rig.submit(text("long", tokens))
    for at in range(100):
        rig.submit(text(at, 25_000))
        assert rig.placed() == []
        rig.finish(running)
        if (running := rig.placed()[0]).job is long:
            break
    assert at == pytest.approx(passed_by, abs=1)


def test_the_next_job_leaves_shortly_before_the_endpoint_would_idle():
    rig = Rig(specs(1))
    rig.place(text(0, 30_000))
    waiting = rig.submit(text(1, 30_000))
    while not (placements := rig.placed()):
        rig.now = rig.scheduler.wake_at
    assert placements[0].job is waiting
    assert 1 <= rig.now < 2.5


def test_a_better_job_in_another_replica_goes_first_but_cannot_block():
    rig = Rig(specs(1))
    rig.mirror.waiting_elsewhere["p1"] = Waiting(1, 100, -1.0)
    rig.submit(text(1, 2000))
    assert rig.run_until(2) == []
    assert len(rig.run_until(3)) == 1


def test_jobs_wait_for_endpoints_and_move_to_new_ones():
    rig = Rig([])
    for at in range(2):
        rig.submit(text(at, 40_000))
    assert rig.placed() == []
    rig.scheduler.set_endpoints(specs(1), rig.now)
    assert [each.prefill for each in rig.placed()] == ["p1"]
    rig.scheduler.set_endpoints(specs(2), rig.now)
    rig.now = rig.scheduler.wake_at
    assert [each.prefill for each in rig.placed()] == ["p2"]


def slices(rig, job, cached=None):
    ends = []
    while (placement := rig.placed()[0]).decode is None:
        ends.append(placement.slice_tokens)
        rig.prefill(placement, cached)
        rig.again(job)
    rig.finish(placement, cached)
    return ends


def test_a_long_cold_prompt_is_sliced_only_on_a_busy_pool():
    rig = Rig()
    assert slices(rig, rig.submit(text(1, 60_000), sliceable=True)) == []
    assert slices(rig, rig.submit(text(2, 60_000), sliceable=True)) == [7168 * n for n in range(1, 8)]
    assert slices(rig, rig.submit(text(3, 60_000))) == []
    assert rig.is_idle()


def test_slicing_stops_when_a_step_is_not_kept():
    rig = Rig(specs(1))
    rig.serve(text(1, 100))
    assert len(slices(rig, rig.submit(text(2, 100_000), sliceable=True), cached=0)) == 2
    assert slices(rig, rig.submit(text(3, 100_000), sliceable=True), cached=0) == []


def test_short_work_passes_between_slices_and_longer_work_does_not():
    rig = Rig(specs(1))
    rig.serve(text(0, 100))
    rig.place(text(1, 60_000), sliceable=True)
    rig.submit(text(2, 90_000), sliceable=True)
    short = rig.submit(text(3, 500))
    rig.now += 1.45
    assert [each.job for each in rig.placed()] == [short]


def test_a_request_waits_for_decode_kv_before_its_prefill():
    rig = Rig(specs(2, 1, capacity_tokens=10_000))
    first = rig.place(text(1, 4000))
    rig.prefill(first)
    rig.scheduler.decoded(first, 3000, rig.now)
    rig.submit(text(2, 5000))
    assert (rig.placed(), rig.mirror.loads["d1"].tokens) == ([], 7000)
    rig.scheduler.finished(first, rig.now)
    rig.finish(*rig.placed())
    rig.place(text(3, 20_000))  # it can never fit, so the engine gets to refuse it


@pytest.mark.parametrize("policy", ["kv_aware", "round_robin", "least_tokens", "session_hash"])
def test_groups_and_bad_pairs_are_respected(policy):
    fleet = [replace(each, group="a" if each.name in ("p1", "d1") else "b") for each in specs(2, 3)]
    rig = Rig(fleet, prefill_policy=policy, decode_policy=policy)
    rig.scheduler.fleet.avoid_pairs = {("p2", "d2")}
    placed = [rig.place(text(at, 100), session=str(at)) for at in range(30)]
    assert {(each.prefill, each.decode) for each in placed} == {("p1", "d1"), ("p2", "d3")}
    assert rig.place(text(0, 100), group="a", avoid=frozenset({"p1", "d1"})).prefill == "p1"


def test_session_hash_moves_only_the_sessions_of_an_endpoint_that_left():
    rig = Rig(specs(4), prefill_policy="session_hash")
    before = [rig.serve(b"x", session=str(at)).prefill for at in range(100)]
    rig.scheduler.set_endpoints(specs(3), rig.now)
    after = [rig.serve(b"x", session=str(at)).prefill for at in range(100)]
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"p4"}


@pytest.mark.parametrize("policy", ["kv_aware", "round_robin", "least_tokens"])
def test_a_slow_starting_endpoint_takes_less(policy):
    rig = Rig([replace(t, weight=0.3) if t.name == "p2" else t for t in specs()], prefill_policy=policy)
    counts = Counter(rig.place(text(at, 100)).prefill for at in range(60))
    assert 0 < counts["p2"] < counts["p1"] / 2


def test_auto_keeps_a_short_append_on_decode_while_its_streams_are_in_target():
    rig, history = Rig(disaggregate="auto"), text(1, 30_000)
    cold = rig.serve(history)
    warm = rig.place(history + text(2, 500))
    assert (cold.prefill is not None, warm.prefill, warm.decode, warm.reason) == (
        True,
        None,
        cold.decode,
        "local",
    )
    rig.prefill(warm)
    for tokens in (10, 20):
        rig.now += 10 * 0.06
        rig.scheduler.decoded(warm, tokens, rig.now)
    assert rig.place(history + text(3, 500)).prefill is not None


def test_a_burst_of_tiny_prompts_spreads_evenly():
    rig, counts = Rig(specs(4)), Counter()
    for at in range(40):
        rig.now += 0.02
        counts[rig.place(text(at, 50)).prefill] += 1
    assert set(counts.values()) == {10}


def test_unsplit_engines_get_affinity_and_late_binding():
    rig, history = Rig(specs(0, 2)), text(1, 5000)
    home = rig.serve(history, split=False).decode
    assert rig.serve(history + text(2, 100), split=False).decode == home
    for at in range(3):
        rig.submit(text(at + 10, 30_000), split=False)
    assert sorted((each.prefill, each.decode) for each in rig.placed()) == [(None, "d1"), (None, "d2")]


def test_speed_and_capacity_are_learned():
    rig = Rig(specs(1, tokens_per_s=None), ttft_target=50)
    for seed in [*range(12), 0, 1, 2]:
        rig.finish(rig.place(text(seed, 10_000)), cached=0)
    endpoint = rig.scheduler.fleet.endpoints["p1"]
    assert endpoint.tokens_per_s == pytest.approx(10_000, rel=0.15)
    assert 80_000 < endpoint.cache.capacity_tokens <= 120_000
    assert rig.place(text(3, 10_000)).expected_cached == 0


def test_a_store_still_has_what_every_endpoint_has_evicted():
    rig = Rig(specs(1, capacity_tokens=30_000), shared_store=True)
    for seed in range(3):
        rig.serve(text(seed, 20_000))
    assert rig.place(text(0, 21_000)).expected_cached > 18_000


def test_floods_share_the_line_by_weight():
    rig = Rig(specs(1, tokens_per_s=100), ttft_target=100)
    for at in range(60):
        rig.submit(text(at, 5000), tenant="ab"[at % 2], share=1 + at % 2)
    assert Counter(job.tenant for job in drain(rig)[3:33]) == {"a": 10, "b": 20}
