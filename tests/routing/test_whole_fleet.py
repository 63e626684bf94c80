"""Lending between the roles, pulling a prefix from a peer, and flex work."""

from dataclasses import replace

import pytest

from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Reason
from pdproxy.routing.overview import queue_figures, saturation
from tests.routing.rig import SPEED, Rig, prompt_of, specs

FLEX = {"flex": True, "priority": -1}


def lending_rig(*, alike=True, **settings):
    """Its one decode endpoint is full."""
    prefill, decode = specs(1, 1, caches=False)
    fleet = [
        replace(prefill, caches=True, capacity_tokens=100_000, answers_alike=alike),
        replace(decode, capacity_tokens=20_000),
    ]
    rig = Rig(fleet, **{"disaggregate": "auto", **settings})
    running = [rig.place(prompt_of(at, 5_500)) for at in range(4)]
    for placement in running:
        assert placement.decode == "d1"
        rig.prefill(placement)
    return rig, running


def stream(rig, placement, tpot_s):
    rig.scheduler.decoded(placement, placement.output_tokens + 1, rig.now)
    rig.now += 10 * tpot_s
    rig.scheduler.decoded(placement, placement.output_tokens + 10, rig.now)


def test_a_prefill_endpoint_decodes_while_decode_is_full_and_stops_when_it_is_not():
    rig, running = lending_rig()
    lent = rig.place(prompt_of("a", 5_000))
    assert (lent.prefill, lent.decode, lent.reason, lent.lent_by) == (None, "p1", Reason.LENT, Role.PREFILL)
    rig.prefill(lent)
    for placement in running[1:]:
        rig.scheduler.finished(placement, rig.now)
    assert saturation(rig.scheduler, rig.now)[Role.DECODE] > 1
    assert rig.serve(prompt_of("b", 5_000)).decode == "d1"
    rig.scheduler.finished(lent, rig.now)
    assert saturation(rig.scheduler, rig.now)[Role.DECODE] < 0.5
    rig.scheduler.finished(running[0], rig.now)
    assert rig.is_idle()


@pytest.mark.parametrize(
    ("alike", "settings", "lends"),
    [
        (False, {}, False),
        (False, {"lend_prefill": "always"}, True),
        (True, {"lend_prefill": "never"}, False),
        (True, {"disaggregate": "always"}, False),
    ],
)
def test_lending_takes_evidence_or_the_setting(alike, settings, lends):
    rig, _ = lending_rig(alike=alike, **settings)
    rig.submit_tokens("a", 5_000)
    assert [placement.decode for placement in rig.placed()] == ["p1"] * lends


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("tpot_s", "lends"), [(0.03, True), (0.3, False)])
def test_a_lender_is_judged_by_its_measured_time_per_token(streamed, tpot_s, lends):
    rig, running = lending_rig()
    stream(rig, running[0], 0.03)
    first, second = (rig.place(prompt_of(name, 5_000)) for name in "ab")
    if streamed:
        rig.prefill(first)
        stream(rig, first, tpot_s)
    else:
        rig.now += 0.5 + 100 * tpot_s
        rig.scheduler.finished(first, rig.now, 5_000, 0, 100)
    rig.prefill(second)
    rig.submit_tokens("c", 5_000)
    assert len(rig.placed()) == lends


def test_an_untried_lender_gets_few_requests_and_a_tried_one_keeps_room_for_prompts():
    rig, _ = lending_rig()
    for at in range(30):
        rig.submit_tokens(f"a{at}", 5_000)
    lent = rig.placed()
    assert len(lent) == 2
    for placement in lent:
        rig.prefill(placement)
        stream(rig, placement, 0.02)
    rig.run_until(rig.now + 60)
    assert 50_000 < rig.mirror.loads["p1"].tokens <= 70_000


def test_decode_takes_a_long_prompt_in_small_slices_only_while_prefill_is_overloaded():
    rig = Rig(specs(1, 1), disaggregate="auto")
    assert rig.serve(prompt_of("quiet", 5_000)).prefill == "p1"
    for at in range(4):
        rig.submit_tokens(at, 200_000)
    rig.placed()
    job = rig.submit_tokens("a", 30_000, sliceable=True)
    first = next(each for each in rig.placed() if each.job is job)
    assert (first.prefill, first.decode, first.lent_by) == ("d1", None, Role.DECODE)
    assert first.slice_tokens <= 0.25 * SPEED
    rig.finish(first)
    rig.again(job)
    assert not [each for each in rig.placed() if each.job is job], "The streams must have their turn."
    assert [start.placement.prefill for start in rig.run_until(rig.now + 0.25)] == ["d1"]


def pulling_rig():
    """A conversation is cached on p1, which is then drained."""
    fleet = specs(2, 1, pulls=True)
    rig = Rig(fleet)
    rig.scheduler.fleet.sources = {"p1": "", "p2": ""}
    rig.serve(prompt_of("a", 60_000), session="a", avoid=rig.on("p1"))
    rig.serve(prompt_of("b", 4_000), session="b", avoid=rig.on("p1"))
    rig.scheduler.set_endpoints(fleet[1:], rig.now)
    return rig


def test_a_conversation_that_must_move_pulls_its_prefix_if_that_is_long():
    rig = pulling_rig()
    moved = rig.place(prompt_of("a", 61_000), session="a")
    assert (moved.prefill, moved.source) == ("p2", "p1")
    assert moved.expected_cached > 55_000
    rig.finish(moved)
    assert rig.serve(prompt_of("a", 62_000), session="a").source is None
    assert rig.serve(prompt_of("b", 5_000), session="b").source is None


@pytest.mark.parametrize(
    ("sources", "fields"), [({}, {}), ({"p1": "canary"}, {}), ({"p1": ""}, {"may_pull": False})]
)
def test_nothing_is_pulled_from_a_lost_source_or_another_group_or_after_a_failed_pull(sources, fields):
    rig = pulling_rig()
    rig.scheduler.fleet.sources = sources
    moved = rig.place(prompt_of("a", 61_000), session="a", **fields)
    assert (moved.source, moved.expected_cached) == (None, 0)


def test_pulled_hits_are_not_taken_for_a_shared_store():
    rig = Rig(specs(2, 1, pulls=True))
    rig.scheduler.fleet.sources = {"p1": "", "p2": ""}
    for at in range(10):
        rig.serve(prompt_of(at, 30_000), avoid=rig.on("p1"))
        assert rig.serve(prompt_of(at, 31_000), excluded=rig.on("p2")).source == "p1"
    assert not rig.scheduler.learning.has_store


def test_flex_work_waits_for_all_other_work_and_is_in_no_figure_of_load():
    rig = Rig(specs(1, 1, capacity_tokens=10**6))
    first, *waiting = (rig.submit_tokens(at, 50_000, sliceable=True, **FLEX) for at in range(9))
    (running,) = rig.placed()
    assert running.job is first
    assert running.slice_tokens <= SPEED / 2
    assert saturation(rig.scheduler, rig.now) == {Role.PREFILL: 0, Role.DECODE: 0}
    figures = queue_figures(rig.scheduler)
    assert (figures["queued_requests"], figures["queued_flex_requests"]) == (0, len(waiting))
    other = rig.place(prompt_of("other", 40_000))
    rig.finish(running)
    rig.again(first)
    assert not rig.placed()
    rig.finish(other)
    assert [each.job for each in rig.placed()] == [first]


def test_flex_work_leaves_room_on_decode():
    rig = Rig(specs(1, 1, capacity_tokens=20_000, caches=False))
    for at in range(20):
        rig.submit_tokens(at, 2_000, **FLEX)
    while placed := rig.placed():
        rig.prefill(*placed)
    assert 10_000 <= rig.mirror.loads["d1"].tokens <= 14_000
    assert saturation(rig.scheduler, rig.now)[Role.DECODE] == 0
    assert rig.place(prompt_of("other", 5_000)).decode == "d1"


@pytest.mark.parametrize("can_skip_host", [False, True])
def test_flex_work_evicts_no_live_conversation(can_skip_host):
    rig = Rig(specs(1, 1, can_skip_host=can_skip_host), cache_tokens=100_000)
    for tokens in (50_000, 51_000, 52_000):
        rig.serve(prompt_of("live", tokens), session="live")
    for at in range(30):
        rig.submit_tokens(at, 4_000, **FLEX)
    served = 0
    while placed := rig.placed():
        served += bool(rig.finish(*placed))
    assert (served == 30) == can_skip_host
    assert rig.serve(prompt_of("live", 53_000), session="live").expected_cached > 45_000
    assert can_skip_host or rig.run_until(rig.now + 400)
