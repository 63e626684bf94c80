"""The model against figures worked out by hand, and routing's main effects on small fleets."""

import json
import math
from dataclasses import replace

import pytest

from pdsim.cli import main
from pdsim.model.goodput import find_goodput
from pdsim.model.scenario import DECODE_H200, PREFILL_H200, Hardware, Scenario
from pdsim.model.simulation import POLICIES, Outcome, simulate
from pdsim.workloads import BUILT_IN, Request, Turn, Workload

PAIR = Scenario(
    (Hardware(10_240, 20_480, 0.02, 0),),
    (Hardware(5_120, 100_000, 0.02, 0.001),),
    tokenize_tokens_per_s=1e12,
    transfer_tokens_per_s=102_400,
    duration_s=100,
)
SMALL = Scenario((PREFILL_H200,) * 3, (DECODE_H200,) * 2, duration_s=900)


def play(scenario, *requests):
    """Each request is (arrival, which text, prompt tokens, output tokens)."""
    turns = [
        Turn(20 + at, Request(size, out, ((which << 20, size // 64),))) for at, which, size, out in requests
    ]
    workload = Workload("fixed", "", lambda *_: (iter([turn]) for turn in turns), False, 1)
    return simulate(workload, 1, "round-robin", scenario, 1).flights


def test_one_request_takes_its_prefill_transfer_and_steps():
    (flight,) = play(PAIR, (0, 1, 10_240, 101))
    assert (flight.ttft_s, flight.tpot_s) == pytest.approx((0.02 + 1 + 0.1 + 0.021, 0.021))
    speculative = replace(PAIR, decodes=(replace(PAIR.decodes[0], tokens_per_step=3),))
    assert play(speculative, (0, 1, 10_240, 101))[0].tpot_s == pytest.approx(0.007)


def test_a_request_that_is_never_answered_counts_in_the_mean_with_its_wait_so_far():
    answered, starved = play(PAIR, (0, 1, 512, 1), (5, 2, 512, 1))
    starved.ttft_s = starved.ended_at = math.inf
    summary = Outcome([answered, starved], [answered], 100, PAIR, stopped_at=925).summary()
    assert (summary["lost"], summary["ttft_mean_s"]) == (1, pytest.approx((answered.ttft_s + 900) / 2))


def test_the_cache_loses_the_end_of_its_oldest_prompt_unless_a_store_has_it():
    requests = (0, 1, 10_240, 1), (5, 2, 15_360, 1), (10, 1, 10_240, 1)
    assert play(PAIR, *requests)[2].computed_tokens == 5120
    assert play(replace(PAIR, store_tokens=10**6), *requests)[2].computed_tokens == 512


def test_a_short_prompt_waits_for_a_long_one_unless_the_engine_interleaves():
    requests = (0, 1, 51_200, 1), (0.1, 2, 512, 1)
    roomy = replace(PAIR, prefills=(replace(PAIR.prefills[0], kv_tokens=60_000),))
    assert play(roomy, *requests)[1].ttft_s > 4.9
    assert (
        play(replace(roomy, batch_tokens=8192, long_prefill_tokens=2048, overlap=False), *requests)[1].ttft_s
        < 1.1
    )


def test_a_prefill_stalls_the_batch_of_an_unsplit_engine():
    first, _ = play(replace(PAIR, prefills=()), (0, 1, 512, 101), (1, 2, 10_240, 1))
    assert first.tpot_s == pytest.approx(0.021 + 2 / 100, rel=0.02)


def test_decode_admits_only_what_its_kv_holds():
    _, second = play(PAIR, (0, 1, 61_440, 1000), (0, 2, 61_440, 1))
    assert second.ttft_s > 6 + 1000 * 0.021


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_serves_everything_and_repeats_itself(policy):
    scenario = replace(SMALL, duration_s=60, replicas=2, disaggregate="auto")
    one, again = (simulate(BUILT_IN["chat"], 30, policy, scenario, 1).summary() for _ in range(2))
    assert one == again
    assert one["attainment"] > 0.95


@pytest.mark.parametrize(
    "change", [{}, {"replicas": 3, "sessions": False}, {"reports_capacity": False, "speed": 20}], ids=str
)
def test_pdproxy_beats_the_strongest_rival_on_agents(change):
    """The load is the rival's goodput. Far below it, nearly every request is in target under both."""
    ours = simulate(BUILT_IN["agents"], 64, "pdproxy", replace(SMALL, **change), 1).summary()
    rival = simulate(BUILT_IN["agents"], 64, "smg", SMALL, 1).summary()
    assert ours["attainment"] > rival["attainment"] + 0.05


def test_auto_computes_less_and_answers_sooner_where_the_prefill_caches_are_small():
    fleet = replace(SMALL, prefills=(PREFILL_H200,) * 2)
    auto, always = (
        simulate(BUILT_IN["agents"], 40, "pdproxy", replace(fleet, disaggregate=mode), 1).summary()
        for mode in ("auto", "always")
    )
    assert auto["cache_hits"] > always["cache_hits"]
    assert auto["ttft_mean_s"] < 0.9 * always["ttft_mean_s"]


def test_overload_keeps_the_engine_busy_even_with_equal_requests():
    scenario = replace(SMALL, prefills=(PREFILL_H200,), duration_s=300)
    capacity = 1 / (0.02 + 8192 / 10_160)
    assert (
        simulate(BUILT_IN["uniform"], 3 * capacity, "pdproxy", scenario, 1).summary()["served_per_s"]
        > 0.98 * capacity
    )


def test_long_response_times_do_not_idle_the_engines():
    scenario = replace(SMALL, tokenize_tokens_per_s=20_000, duration_s=600)
    ours, rival = (
        simulate(BUILT_IN["agents"], 24, name, scenario, 1).summary() for name in ("pdproxy", "smg")
    )
    assert ours["refused"] == 0
    assert ours["requests"] > 0.95 * rival["requests"]


def test_faster_hardware_gets_more_of_the_work():
    scenario = replace(SMALL, prefills=(PREFILL_H200, Hardware(2_500, 686_000)), duration_s=400)
    ours, even = (
        simulate(BUILT_IN["summarising"], 0.6, name, scenario, 1) for name in ("pdproxy", "round-robin")
    )
    assert ours.summary()["attainment"] > even.summary()["attainment"] + 0.25


@pytest.mark.parametrize("start", [3, 50, 400])
def test_goodput_is_found_from_either_side(start):
    assert find_goodput(lambda load: 1 - load / 500, start, whole=True) == pytest.approx(50)
    assert find_goodput(lambda load: float(load < 50), start, whole=False) == pytest.approx(50, rel=0.04)
    assert find_goodput(lambda load: 0.0, start, whole=True) == 0


def test_the_command_writes_a_table_json_and_plots(tmp_path, capsys):
    fleet = ["--prefills", "1", "--decodes", "1", "--duration", "60", "--policies", "pdproxy,SMG"]
    files = ["--json", str(tmp_path / "out/run.json"), "--plots", str(tmp_path)]
    assert main(["run", "uniform", "--goodput", *fleet, *files]) == 0
    assert "times the requests of the best rival, smg" in capsys.readouterr().out
    assert 0.5 < json.loads((tmp_path / "out/run.json").read_text())["policies"]["pdproxy"]["goodput"] < 2
    plots = {"work", "waiting", "over-a-minute", "ttft", "attainment"}
    assert {path.stem for path in tmp_path.glob("*.png")} == plots
    assert main(["run", "agnets"]) == 2
    assert "neither a file nor a built-in workload" in capsys.readouterr().err
