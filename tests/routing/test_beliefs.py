"""What routing learns about engines, what it does with that, and how each belief recovers."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import pytest

from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.jobs import Job, Scheduling, Slicing
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.overview import beliefs
from pdproxy.routing.prompts import Estimator
from tests.routing.rig import Rig, prompt_of, specs, text


def race(rig, seed, short_first):
    """Send a short prompt while a long one is being computed, and answer them in either order."""
    long = rig.place(text(f"long {seed}", 20_000))
    rig.now += 0.5
    short = rig.place(text(f"short {seed}", 200))
    began = long.placed_at
    for at, placement in ((0.7, short), (2, long)) if short_first else ((2, long), (2.02, short)):
        rig.now = began + at
        rig.router.prefilled(placement, placement.job.prompt.tokens, 0, rig.now)
        rig.router.finished(placement, rig.now)


def first_slice(rig, seed, tokens=100_000):
    placement = rig.place(text(seed, tokens), sliceable=True)
    rig.router.finished(placement, rig.now)
    return placement


def test_scheduling_is_learned_from_the_order_of_answers_and_can_change():
    rig = Rig(specs(1))
    for short_first, expected in ((False, "arrival_order"), (True, "interleaved"), (False, "arrival_order")):
        for at in range(9):
            race(rig, (at, rig.now), short_first)
        seen = beliefs(rig.router, rig.now)
        assert (seen["scheduling"], seen["scheduling_source"]) == (expected, "observed")
        assert (first_slice(rig, rig.now).slice_tokens is None) == short_first


def book_elsewhere(rig, at, tokens):
    """Another replica books this many tokens on p1, or releases them if the number is negative."""
    rig.now, load = at, rig.mirror.loads["p1"]
    load.requests += 1 if tokens > 0 else -1
    load.tokens += tokens
    load.work += tokens
    rig.mirror.changed_elsewhere("p1", rig.now)


def test_scheduling_is_learned_from_other_replicas_requests_alone():
    rig = Rig(specs(1))
    for began in (10, 20, 30):
        for after_s, tokens in ((0, 20_000), (0.5, 200), (0.7, -200), (2, -20_000)):
            book_elsewhere(rig, began + after_s, tokens)
    assert beliefs(rig.router, rig.now)["scheduling"] == "interleaved"


def test_short_work_that_waits_in_a_crowd_is_no_sign_of_arrival_order():
    rig = Rig(specs(1))
    for at in range(3):
        race(rig, at, short_first=True)
    longs = [20_000 + at for at in range(5)]
    for began in range(100, 400, 20):
        for tokens in longs:
            book_elsewhere(rig, began, tokens)
        book_elsewhere(rig, began + 0.5, 200)
        for tokens in [*longs, 200]:
            book_elsewhere(rig, began + 10, -tokens)
    assert beliefs(rig.router, rig.now)["scheduling"] == "interleaved"


def test_an_idle_replica_knows_how_long_the_others_work_will_take():
    rig = Rig(specs(1))
    endpoint = rig.router.fleet.endpoints["p1"]
    book_elsewhere(rig, 0, 50_000)
    assert endpoint.backlog_s(0) == 5
    book_elsewhere(rig, 5, -50_000)
    book_elsewhere(rig, 5, 50_000)
    assert endpoint.backlog_s(6) == 4
    endpoint.load.work -= 10_000  # One message from Redis can carry both an end and a new booking.
    rig.mirror.changed_elsewhere("p1", 10)
    assert endpoint.backlog_s(10) == 4


def test_decode_is_balanced_by_requests_where_contexts_are_short():
    rig = Rig(specs(1))
    for name, requests, tokens in (("d1", 100, 300_000), ("d2", 110, 200_000)):
        rig.mirror.loads[name].requests, rig.mirror.loads[name].tokens = requests, tokens
    assert rig.place(text(1, 500)).decode == "d1"


@pytest.mark.parametrize(
    ("reported", "setting", "passes"),
    [
        (Scheduling.ARRIVAL_ORDER, "auto", False),
        (Scheduling.INTERLEAVED, "auto", True),
        (Scheduling.SHORTEST_FIRST, "auto", True),
        (Scheduling.ARRIVAL_ORDER, "interleaved", True),
    ],
)
def test_short_work_is_held_only_where_it_could_not_pass(reported, setting, passes):
    rig = Rig(specs(1, scheduling=reported), engine_scheduling=setting)
    rig.place(text(1, 200_000))
    rig.submit(text(2, 300_000))
    short = rig.submit(text(3, 9000))
    assert (short in [each.job for each in rig.placed()]) == passes


@pytest.mark.parametrize("overloaded", [False, True])
def test_under_overload_long_work_leaves_an_interleaving_engine_room_for_short_work(overloaded):
    fleet = specs(1, 0, scheduling=Scheduling.INTERLEAVED, capacity_tokens=1_000_000) + specs(0, 1)
    rig = Rig(fleet, admission=False)
    running = [rig.place(text(seed, 150_000)) for seed in range(5)]
    long = rig.submit(text(5, 150_000))
    assert not rig.placed()
    rig.now += 21 if overloaded else 1
    rig.router.finished(running[0], rig.now)
    assert [each.job for each in rig.placed()] == ([] if overloaded else [long])
    rig.place(text(6, 9000))


@pytest.mark.parametrize("scheduling", Scheduling)
def test_long_prompts_are_sliced_unless_the_engine_interleaves(scheduling):
    rig = Rig(specs(1, scheduling=scheduling))
    rig.serve(text(0, 10))
    assert (first_slice(rig, 1).slice_tokens is None) == (scheduling is Scheduling.INTERLEAVED)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"step_tokens": 8192}, 8192),
        ({"step_tokens": 2048}, 8192),
        ({"step_tokens": 256, "tokens_per_s": 100}, 256),
        ({"step_tokens": 4096, "tokens_per_s": 3500}, 4096),
        ({"step_tokens": 4096, "tokens_per_s": 3500, "server": "one"}, 12_288),
        ({"step_tokens": 131_072}, 7424),
    ],
)
def test_a_slice_is_a_whole_number_of_steps(facts, expected):
    rig = Rig(specs(2, **facts))
    rig.serve(text(0, 10))
    rig.now = 0.1
    assert first_slice(rig, 1).slice_tokens == expected


def test_a_slice_that_needs_both_legs_books_a_decode_endpoint_and_caches_nothing_there():
    rig = Rig(specs(1, 1, serves_whole=False, slices=Slicing.BOTH_LEGS))
    rig.serve(b"")
    placement = rig.finish(rig.place(text(1, 100_000), sliceable=True))
    assert (placement.slice_tokens, placement.decode) == (7424, "d1")
    assert rig.mirror.index.match(placement.job.prompt.chain).keys() == {"p1"}


def test_a_shared_store_is_recognised_by_its_hits_and_forgotten_without_them():
    rig = Rig()
    for has_store in (True, False):
        for at in range(4):
            prompt = text(f"{at} {has_store}", 20_000)
            rig.serve(prompt, avoid=rig.on("p1"))
            rig.finish(rig.place(prompt, avoid=rig.on("p2")), cached=19_900 * has_store)
        assert beliefs(rig.router, rig.now)["shared_store"] == has_store


def test_hits_on_the_gpu_in_host_memory_and_in_a_store_cost_more_in_turn():
    def ttft_s(pushed_out, on):
        rig = Rig(specs(2, capacity_tokens=100_000, offload_tokens=900_000, has_store=True))
        for seed in range(1 + pushed_out):
            rig.serve(text(seed, 80_000), avoid=rig.on("p1"))
        model, job = rig.router._releaser._chooser.costs, Job(Estimator().read("m", b"", text(0, 80_000)))
        demand = model.demand(job, rig.mirror.index.find(job.prompt.chain))
        return model.estimate(demand, rig.router.fleet.endpoints[on], rig.now).ttft_s

    gpu, host, store = ttft_s(0, "p1"), ttft_s(2, "p1"), ttft_s(0, "p2")
    assert gpu + 0.05 < host < store - 0.1 < 1


def test_impossible_counts_teach_nothing():
    rig = Rig(specs(1, tokens_per_s=None, capacity_tokens=10_000))
    for cached in (0, 2**31, -5, 2**31, -5, 2**31):
        placement = rig.place(text(1, 20_000))
        rig.now += 2
        rig.router.prefilled(placement, 20_000, cached, rig.now)
        rig.router.finished(placement, rig.now)
    seen = beliefs(rig.router, rig.now)["endpoints"]["p1"]
    assert seen["cache_capacity_tokens"] is None
    assert 5000 < seen["tokens_per_s"] < 20_000


def test_an_endpoint_that_was_slow_for_a_while_gets_its_share_back():
    def play(seconds, slowdown):
        counts, end = Counter(), rig.now + seconds
        while rig.now < end:
            placement = rig.place(text(rig.now, 10_000))
            rig.now += slowdown if placement.prefill == "p1" else 1
            rig.router.prefilled(placement, 10_000, 0, rig.now)
            rig.router.finished(placement, rig.now)
            counts[placement.prefill] += 1
        return counts["p1"] / counts.total()

    rig = Rig(specs(2, tokens_per_s=None))
    play(20, 1)
    assert play(25, 10) < 0.2
    play(20, 1)
    assert play(30, 1) > 0.3


def test_a_decode_endpoint_that_was_slow_is_tried_again():
    rig = Rig()
    slow = rig.place(text(1, 100), avoid=rig.on("d1"))
    for tokens in (10, 20):
        rig.now += 10
        rig.router.decoded(slow, tokens, rig.now)
    rig.finish(slow)
    assert rig.router.fleet.endpoints["d1"].tpot_s == 1
    rig.now += 6
    assert "d1" in {rig.place(text(at, 100)).decode for at in range(2, 5)}


@pytest.mark.parametrize("stalled_tokens", [12_000, 100_000])
def test_one_stalled_request_does_not_block_an_idle_endpoint(stalled_tokens):
    rig = Rig(specs(1))
    rig.place(text("stalled", stalled_tokens))
    rig.now += stalled_tokens / 10_000 + 2
    for at in range(10):
        rig.serve(text(at, [500, 30_000][at % 2]))


def test_an_endpoint_with_a_stalled_request_is_avoided_and_then_tried_again():
    rig = Rig()
    rig.place(text("stalled", 12_000), avoid=rig.on("p1"))
    rig.now += 4
    assert {rig.serve(text(at, 3000)).prefill for at in range(5)} == {"p2"}
    rig.now += 10
    assert "p1" in {rig.serve(text(at, 30_000)).prefill for at in range(5, 12)}


def test_what_was_learned_outlasts_a_short_absence():
    rig = Rig(specs(2, tokens_per_s=None))
    first = rig.serve(text(1, 50_000), avoid=rig.on("p2"))
    learned = rig.router.fleet.endpoints["p2"]
    rig.router.set_endpoints(specs(1, tokens_per_s=None), rig.now)
    rig.now += 30
    rig.serve(text(2, 100))
    rig.router.set_endpoints(specs(2, tokens_per_s=None), rig.now)
    assert rig.router.fleet.endpoints["p2"] is learned
    assert rig.serve(text(1, 50_000)).prefill == first.prefill


def test_auto_lets_a_prefill_endpoint_with_spare_cache_catch_up_with_a_conversation():
    rig, prompt, local = Rig(specs(1, 1), disaggregate="auto"), text(1, 60_000), []
    rig.serve(prompt)
    for turn in range(6):
        prompt += text(10 + turn, 1000)
        local.append(rig.serve(prompt).prefill is None)
    assert local == [True, True, False] * 2


def test_auto_allows_a_shorter_stall_where_ranks_step_together():
    def is_local(server, appended):
        rig = Rig(specs(1, 8, server=server), disaggregate="auto")
        rig.serve(text(1, 60_000))
        rig.place(text(3, 100_000))  # The prefill endpoint is busy, so a split request would wait.
        rig.submit(text(1, 60_000) + text(2, appended))
        return any(each.prefill is None for each in rig.placed())

    assert (is_local("", 8000), is_local("one", 8000)) == (True, False)


def test_reasons_are_true():
    rig = Rig(specs(3))
    first = rig.serve(text(1, 5000), session="s", avoid=rig.on("p1"))
    assert first.reason == "load"
    assert rig.serve(text(1, 5000)).reason == "cache"
    failed = rig.place(text(1, 5000), session="s")
    assert failed.reason == "session"
    rig.router.finished(failed, rig.now)
    failed.job.avoid = frozenset({"p1"})
    rig.router.submit(failed.job, rig.now)
    retried = rig.finish(*rig.placed())
    assert retried.reason == "retry"
    rig.router.set_endpoints([each for each in specs(3) if each.name != retried.prefill], rig.now)
    assert rig.serve(text(1, 5000), session="s").reason == "moved"
    rig.place(text(2, 200_000), avoid=rig.on("p1"))
    assert rig.place(text(1, 5000), session="s").reason == "spill"


def test_every_slice_has_the_reason_of_the_first():
    rig, reasons = Rig(), set()
    rig.serve(b"")
    job = rig.submit(text(1, 50_000), sliceable=True)
    while (placement := rig.finish(*rig.placed())).slice_tokens:
        reasons.add(placement.reason)
        rig.router.submit(job, rig.now)
    assert reasons == {placement.reason} == {"load"}


def test_an_excluded_endpoint_is_never_used_even_as_a_last_resort():
    rig = Rig()
    placement = rig.place(text(1, 100), excluded=frozenset({"p1", "d2"}), avoid=frozenset({"p2", "d1"}))
    assert (placement.prefill, placement.decode) == ("p2", "d1")
    rig.submit(text(2, 100), excluded=frozenset({"d1", "d2"}))
    assert rig.placed() == []


def test_memory_levels_off_under_endless_sessions_and_endpoints():
    def play(rounds):
        for _ in range(rounds):
            rig.now += 100
            rig.router.set_endpoints([replace(e, name=f"{e.name}-{rig.now}") for e in specs()], rig.now)
            for at in range(12):
                name = f"{rig.now}-{at}"
                rig.router.submit(Job(prompt_of(name, 500), name), rig.now)
                rig.finish(*rig.placed())
        return tracemalloc.get_traced_memory()[0]

    rig = Rig(mirror=Mirror(max_pins=100))
    tracemalloc.start()
    try:
        settled = play(30)
        assert play(40) < 1.1 * settled
    finally:
        tracemalloc.stop()
    assert len(rig.mirror.loads) < 40


def test_old_prompts_that_were_loaded_before_their_endpoint_came_up_are_kept():
    rig, prompt = Rig([]), prompt_of(1, 5000)
    rig.mirror.index.add(CachedPrompt("p2", prompt.chain, 5000), -3000)
    for fleet in ([], specs()):
        rig.now += 10
        rig.router.set_endpoints(fleet, rig.now)
    rig.router.submit(Job(prompt), rig.now)
    assert rig.placed()[0].prefill == "p2"


def test_prompts_are_not_sliced_when_other_work_is_free_to_go_elsewhere():
    rig = Rig()
    for at in range(25):
        rig.serve(text(at, 1000))
    assert first_slice(rig, "alone").slice_tokens is None
    rig.place(text("other", 50_000))
    assert first_slice(rig, "no endpoint is left").slice_tokens
