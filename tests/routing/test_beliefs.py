"""What routing learns about engines, what it does with that, and how each belief recovers."""

import gc
import tracemalloc
from collections import Counter
from dataclasses import replace

import pytest

from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.jobs import Job, Scheduling
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.overview import beliefs
from tests.routing.rig import Rig, prompt_of, specs, text


def first_slice(rig, seed, tokens=100_000):
    placement = rig.place(text(seed, tokens), sliceable=True)
    rig.scheduler.finished(placement, rig.now)
    return placement


def book_elsewhere(rig, at, tokens):
    """Another replica books this many tokens on p1, or releases them if the number is negative."""
    rig.now, load = at, rig.mirror.loads["p1"]
    load.requests += 1 if tokens > 0 else -1
    load.tokens += tokens
    load.work += tokens
    rig.mirror.changed_elsewhere("p1", rig.now)


def test_an_idle_replica_knows_how_long_the_others_work_will_take():
    rig = Rig(specs(1))
    endpoint = rig.scheduler.fleet.endpoints["p1"]
    book_elsewhere(rig, 0, 50_000)
    assert endpoint.backlog_s(0) == 5
    book_elsewhere(rig, 5, -50_000)
    book_elsewhere(rig, 5, 50_000)
    assert endpoint.backlog_s(6) == 4


def test_decode_is_balanced_by_requests_where_contexts_are_short():
    rig = Rig(specs(1))
    for name, requests, tokens in (("d1", 100, 300_000), ("d2", 110, 200_000)):
        rig.mirror.loads[name].requests, rig.mirror.loads[name].tokens = requests, tokens
    assert rig.place(text(1, 500)).decode == "d1"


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
        ({"step_tokens": 256, "tokens_per_s": 60}, 256),
        ({"step_tokens": 4096, "tokens_per_s": 3500}, 4096),
        ({"step_tokens": 4096, "tokens_per_s": 3500, "server": "one"}, 16_384),
        ({"step_tokens": 131_072}, 7168),
    ],
)
def test_a_slice_is_a_whole_number_of_steps(facts, expected):
    rig = Rig(specs(2, **facts))
    rig.serve(text(0, 10))
    rig.now = 0.1
    assert first_slice(rig, 1).slice_tokens == expected


def test_a_slice_that_needs_both_legs_books_a_decode_endpoint_and_caches_nothing_there():
    rig = Rig(specs(1, 1, serves_whole=False, slices_alone=False))
    rig.serve(b"")
    placement = rig.finish(rig.place(text(1, 100_000), sliceable=True))
    assert (placement.slice_tokens, placement.decode) == (7168, "d1")
    assert rig.mirror.index.match(placement.job.prompt.chain).keys() == {"p1"}


def test_a_shared_store_is_recognised_by_its_hits_and_forgotten_without_them():
    rig = Rig()
    for has_store in (True, False):
        for at in range(4):
            prompt = text(f"{at} {has_store}", 20_000)
            rig.serve(prompt, avoid=rig.on("p1"))
            rig.finish(rig.place(prompt, avoid=rig.on("p2")), cached=19_900 * has_store)
        assert beliefs(rig.scheduler, rig.now)["shared_store"] == has_store


def test_impossible_counts_teach_nothing():
    rig = Rig(specs(1, tokens_per_s=None, capacity_tokens=10_000))
    for cached in (0, 2**31, -5, 2**31, -5, 2**31):
        placement = rig.place(text(1, 20_000))
        rig.now += 2
        rig.scheduler.prefilled(placement, 20_000, cached, rig.now)
        rig.scheduler.finished(placement, rig.now)
    seen = beliefs(rig.scheduler, rig.now)["endpoints"]["p1"]
    assert seen["cache_capacity_tokens"] is None
    assert 5000 < seen["tokens_per_s"] < 20_000


def test_an_endpoint_that_was_slow_for_a_while_gets_its_share_back():
    def play(seconds, slowdown):
        counts, end = Counter(), rig.now + seconds
        while rig.now < end:
            placement = rig.place(text(rig.now, 10_000))
            rig.now += slowdown if placement.prefill == "p1" else 1
            rig.scheduler.prefilled(placement, 10_000, 0, rig.now)
            rig.scheduler.finished(placement, rig.now)
            counts[placement.prefill] += 1
        return counts["p1"] / counts.total()

    rig = Rig(specs(2, tokens_per_s=None))
    play(20, 1)
    assert play(25, 10) < 0.2
    play(90, 1)
    assert play(30, 1) > 0.3


def test_a_decode_endpoint_that_was_slow_is_tried_again():
    rig = Rig()
    slow = rig.place(text(1, 100), avoid=rig.on("d1"))
    for tokens in (10, 20):
        rig.now += 10
        rig.scheduler.decoded(slow, tokens, rig.now)
    rig.finish(slow)
    assert rig.scheduler.fleet.endpoints["d1"].tpot_s == 1
    rig.now += 6
    assert "d1" in {rig.place(text(at, 100)).decode for at in range(2, 5)}


@pytest.mark.parametrize("stalled_tokens", [12_000, 100_000])
def test_one_stalled_request_does_not_block_an_idle_endpoint(stalled_tokens):
    rig = Rig(specs(1))
    rig.place(text("stalled", stalled_tokens))
    rig.now += stalled_tokens / 10_000 + 2
    for at in range(10):
        rig.serve(text(at, [500, 30_000][at % 2]))


def test_an_endpoint_with_a_stalled_request_is_avoided_until_it_answers_another():
    rig = Rig()
    rig.place(text("stalled", 12_000), avoid=rig.on("p1"))
    rig.now += 5
    assert {rig.serve(text(at, 3000)).prefill for at in range(5)} == {"p2"}
    rig.serve(text(5, 3000), avoid=rig.on("p1"))
    assert "p1" in {rig.place(text(at, 10_000)).prefill for at in range(6, 9)}


def test_what_was_learned_outlasts_a_short_absence():
    rig = Rig(specs(2, tokens_per_s=None))
    first = rig.serve(text(1, 50_000), avoid=rig.on("p2"))
    learned = rig.scheduler.fleet.endpoints["p2"]
    rig.scheduler.set_endpoints(specs(1, tokens_per_s=None), rig.now)
    rig.now += 30
    rig.serve(text(2, 100))
    rig.scheduler.set_endpoints(specs(2, tokens_per_s=None), rig.now)
    assert rig.scheduler.fleet.endpoints["p2"] is learned
    assert rig.serve(text(1, 50_000)).prefill == first.prefill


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
    rig.scheduler.finished(failed, rig.now)
    failed.job.avoid = frozenset({"p1"})
    rig.again(failed.job)
    retried = rig.finish(*rig.placed())
    assert retried.reason == "retry"
    rig.scheduler.set_endpoints([each for each in specs(3) if each.name != retried.prefill], rig.now)
    assert rig.serve(text(1, 5000), session="s").reason == "moved"
    rig.place(text(2, 200_000), avoid=rig.on("p1"))
    assert rig.place(text(1, 5000), session="s").reason == "spill"


def test_every_slice_has_the_reason_of_the_first():
    rig, reasons = Rig(), set()
    rig.serve(b"")
    job = rig.submit(text(1, 50_000), sliceable=True)
    while (placement := rig.finish(*rig.placed())).slice_tokens:
        reasons.add(placement.reason)
        rig.again(job)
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
            rig.scheduler.set_endpoints([replace(e, name=f"{e.name}-{rig.now}") for e in specs()], rig.now)
            for at in range(12):
                name = f"{rig.now}-{at}"
                rig.again(Job(prompt_of(name, 500), name))
                rig.finish(*rig.placed())
        gc.collect()  # It also empties the interpreter's free lists.
        return tracemalloc.get_traced_memory()[0]

    rig = Rig(mirror=Mirror(max_pins=100))
    tracemalloc.start()
    try:
        settled = play(30)
        assert play(40) < 1.1 * settled
    finally:
        tracemalloc.stop()
    assert len(rig.mirror.loads) < 3 * 40, "Each endpoint has a load and two tallies."


def test_old_prompts_that_were_loaded_before_their_endpoint_came_up_are_kept():
    rig, prompt = Rig([]), prompt_of(1, 5000)
    rig.mirror.index.add(CachedPrompt("p2", prompt.chain, 5000), -3000)
    for fleet in ([], specs()):
        rig.now += 10
        rig.scheduler.set_endpoints(fleet, rig.now)
    rig.again(Job(prompt))
    assert rig.placed()[0].prefill == "p2"


@pytest.mark.parametrize(("page", "short_by"), [(16, 16), (2112, 2112), (2112, 4224), (7808, 7808)])
def test_a_hit_that_falls_short_by_its_pages_is_no_eviction(page, short_by):
    rig = Rig(specs(1, capacity_tokens=100_000, page_tokens=page))
    for turn in range(4):
        for chat in range(60):
            rig.submit_tokens(chat, 9000 + 100 * turn)
            (placement,) = rig.placed()
            rig.finish(placement, cached=max(0, placement.expected_cached - short_by))
    assert beliefs(rig.scheduler, rig.now)["endpoints"]["p1"]["cache_capacity_tokens"] is None


def test_a_prompt_at_the_edge_of_a_learned_capacity_is_tried_where_it_was_and_in_a_slice():
    rig = Rig(cache_tokens=1_000_000)
    for seed in range(22):
        rig.submit_tokens(seed, 50_000, avoid=rig.on("p1"))
        rig.finish(*rig.placed())
    job = rig.submit_tokens(1, 51_000, sliceable=True)
    (first,) = rig.placed()
    assert (first.prefill, first.slice_tokens) == ("p1", 7168)
    rig.finish(first, cached=7100)
    rig.again(job)
    (rest,) = rig.placed()
    assert rest.slice_tokens is None and rest.expected_cached > 48_000


def test_one_wrong_estimate_books_no_more_than_the_context_length():
    rig = Rig(specs(1, 1, context_tokens=100_000, capacity_tokens=500_000))
    rig.submit_tokens(1, 5_000_000)
    rig.placed()
    assert (rig.mirror.loads["p1"].work, rig.mirror.loads["d1"].tokens) == (100_000, 100_000)


def test_one_tenants_misses_do_not_empty_the_cache_of_another_but_those_of_two_do():
    rig = Rig(specs(1, 1, capacity_tokens=10**6))
    names = ("calm", "other", *(f"sly{at}" for at in range(6)))
    for name in names * 2:
        rig.serve(prompt_of(name, 20_000), tenant=name.rstrip("012345"))
    cache = rig.scheduler.fleet.endpoints["p1"].cache
    for name in names[2:]:
        rig.finish(rig.place(prompt_of(name, 20_000), tenant="sly"), cached=0)
    assert rig.scheduler.fleet.endpoints["p1"].cache is cache
    rig.finish(rig.place(prompt_of("other", 20_000), tenant="other"), cached=0)
    assert rig.serve(prompt_of("calm", 20_000), tenant="calm").expected_cached == 0
