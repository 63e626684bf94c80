"""The parts of outlier and hang detection that do no I/O."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdproxy.engines.vitals import Vitals, of_rank, read_vitals
from pdproxy.fleet.outliers import LIFECYCLE, Event, Results, Standing, may_eject
from pdproxy.fleet.progress import Call, PrefillTimes, Progress, RoleSpeed

CAPTURES = Path(__file__).parents[1] / "captures"
CALLER = SimpleNamespace(events_relayed=0, looks_like_a_hang=lambda call: False)


@pytest.mark.parametrize("standing", [each for each in Standing if each is not Standing.GOOD])
def test_every_verdict_can_be_reversed_without_a_restart(standing):
    ways_back = {e for e, (froms, to) in LIFECYCLE.items() if standing in froms and to is Standing.GOOD}
    assert ways_back - {Event.RESTARTED}


def test_three_confirmed_failures_make_an_outlier_and_ejections_grow():
    results = Results()
    assert [results.blame(0) for _ in range(3)] == [False, False, True]
    lengths = []
    for now in range(0, 600, 100):
        assert results.on(Event.FAILED, now) and not results.on(Event.FAILED, now)
        lengths.append(results.recheck_at - now)
        results.on(Event.RECOVERED, now + 50)
    assert lengths == [2, 4, 8, 16, 30, 30]
    assert [results.weight(now) for now in (550, 555, 560)] == [0.2, 0.5, 1]
    for _ in range(10):
        results.succeeded(600)
    assert not results.blame(600)
    assert results.on(Event.FAILED, 700) and results.recheck_at == 702


def test_an_endpoint_that_fails_fast_loses_weight_before_it_is_ejected_and_regains_it_unused():
    results = Results()
    results.blame(0)
    assert results.weight(0) == 1
    results.blame(0)
    assert (results.weight(0), results.weight(10)) == (0.2, 1)


@pytest.mark.parametrize(("share", "is_outlier"), [(0.02, False), (0.5, True)])
def test_rare_failures_make_no_outlier_and_frequent_ones_do(share, is_outlier):
    draw, results = random.Random(1), Results()
    verdicts = [results.blame(0) if draw.random() < share else results.succeeded(0) for _ in range(1000)]
    assert any(verdicts) == is_outlier


def test_failed_transfers_with_one_partner_make_no_outlier():
    results = Results()
    assert not any(results.blame(0, "p1") for _ in range(10))
    assert results.blame(0, "p2")


@pytest.mark.parametrize(("endpoints", "most"), [(1, 0), (2, 1), (3, 1), (4, 2), (9, 4)])
def test_the_ejection_cap(endpoints, most):
    role = [Results() for _ in range(endpoints)]
    assert sum(may_eject(role) and each.on(Event.FAILED, 0) for each in role) == most


def test_the_time_allowed_for_a_prompt_follows_what_was_measured():
    role = RoleSpeed()
    times, peer = PrefillTimes(role), PrefillTimes(role)
    assert times.longest_s(2000, 2000) == 80
    peer.measured(30, 0.2, 0)  # A CPU's speed.
    assert times.longest_s(2000, 2000) == 40
    peer.measured(30, 0.02, 0)
    assert times.longest_s(50_000, 50_000) == 200
    times.measured(50_000, 0.01, 0)  # A cache hit that the engine did not report.
    assert times.longest_s(50_000, 50_000) == 150
    for _ in range(3):
        times.measured(50_000, 5, 0)
    assert (times.longest_s(50_000, 50_000), times.longest_s(50_000, 100)) == (15, 7.5)
    assert times.longest_s(100_000, 100_000) == 60
    times.measured(1000, 20, 601)  # It has become far slower.
    assert times.longest_s(2000, 2000) == 120


def test_a_quick_hang_up_raises_no_doubt_but_a_long_wait_or_several_do():
    def quiet_after(waits):
        progress = Progress(RoleSpeed())
        for wait_s in waits:
            progress.opened(call := Call(CALLER, 0))
            progress.given_up(call, wait_s, long_s=1)
        return progress.quiet_since is not None

    assert [quiet_after(waits) for waits in ([0.1], [2], [0.1] * 3)] == [False, True, True]


def test_only_prompts_ahead_of_the_probe_and_other_replicas_explain_a_silence():
    progress = Progress(RoleSpeed())
    progress.opened(Call(CALLER, 0, 500, 500))
    progress.probed_since = 5
    progress.opened(Call(CALLER, 6, 90_000, 90_000))
    assert (progress.may_be_quiet_s(0), progress.may_be_quiet_s(25_000)) == (20, 1000)


def test_counters_that_move_with_each_chunk_bound_the_silence_of_a_long_prompt():
    progress = Progress(RoleSpeed())
    progress.opened(Call(CALLER, 0, 200_000, 200_000))
    for _ in range(4):
        progress.prefill_times.measured(200_000, 20, 0)
    progress.counters_moved(Vitals((1,), 1, kv_used=0.1), 0)
    assert progress.may_be_quiet_s(0) == 60
    assert progress.counters_moved(Vitals((1,), 1, kv_used=0.2), 1)
    assert progress.may_be_quiet_s(0) == pytest.approx(9.8, abs=0.1)
    assert not progress.counters_moved(Vitals((1,), 1, kv_used=0.1), 2)
    progress.step_tokens = 5000
    assert progress.may_be_quiet_s(0) == pytest.approx(3)


def test_a_core_that_idles_while_calls_are_open_makes_no_progress():
    progress = Progress(RoleSpeed())
    assert not progress.counters_moved(Vitals((1,), 0), 0) and progress.idle_since is None
    assert progress.counters_moved(Vitals((2,), 1), 1)
    assert not progress.counters_moved(Vitals((3,), 0), 2) and progress.idle_since == 2


@pytest.mark.parametrize("folder", ["vllm-0.32.0", "sglang-1.0.1"])
def test_real_metrics_have_progress_counters(folder):
    (vitals,) = read_vitals("/metrics", (CAPTURES / folder / "metrics.decode.txt").read_bytes())
    assert vitals.work and not vitals.asleep


def test_ranks_are_read_apart_even_if_their_numbers_do_not_start_at_zero():
    raw = b"""vllm:generation_tokens_total{engine="9",model_name="m"} 7.0
vllm:generation_tokens_total{engine="8",model_name="m"} 5.0
vllm:num_requests_waiting_by_reason{engine="8",reason="capacity"} 3.0
vllm:num_requests_waiting{engine="8",model_name="m"} 3.0
vllm:engine_sleep_state{engine="8",model_name="m",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="9",model_name="m",sleep_state="awake"} 0.0
"""
    readings = read_vitals("/metrics", raw)
    assert [each[:3] for each in readings] == [(("5.0",), 3, False), (("7.0",), 0, True)]
    assert (of_rank(readings, None).asleep, of_rank(readings, 2)) == (False, None)
