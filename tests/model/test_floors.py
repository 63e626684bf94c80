"""Seeded floors: on no named fleet may pdproxy fall behind the best rival there, or the yardstick.

`make results` has the full version. These fleets are a quarter of the size and the runs are short, so the
floors leave more room for chance.
"""

from dataclasses import replace

import pytest

from bench import whole_fleet
from pdsim.model.fleets import FLEETS
from pdsim.model.simulation import PDPROXY, YARDSTICK, simulate
from pdsim.workloads import BUILT_IN

KNEES = {
    # About the best rival's, on these small fleets with the `agents` workload.
    "small-cache": 22,
    "tiered": 72,
    "balanced": 60,
    "decode-bound": 60,
    "hybrid": 36,
    "wide-ep": 56,
    "wide-ep-shortest": 80,
    "wide-ep-gpu-only": 14,
    "store": 56,
}


def quarter(fleet):
    def shrunk(servers):
        ranks = round(sum(server.ranks for server in servers) / 4)
        return (replace(servers[0], ranks=ranks),) if servers[0].ranks > 1 else servers[:ranks]

    sizes = {"prefills": shrunk(fleet.prefills), "decodes": shrunk(fleet.decodes)}
    return replace(fleet, **sizes, duration_s=600, warm_up_share=0.45)


@pytest.mark.parametrize(
    ("name", "multiple", "replicas"),
    [(name, multiple, 1) for name in FLEETS for multiple in (1, 2)]
    + [("small-cache", 2, 3), ("decode-bound", 2, 3), ("wide-ep", 1, 3)],
)
def test_pdproxy_finishes_as_much_with_as_little_waiting(name, multiple, replicas):
    fleet = replace(quarter(FLEETS[name]), replicas=replicas)
    ours, *others = (
        simulate(BUILT_IN["agents"], multiple * KNEES[name], policy, fleet, 1).summary()
        for policy in (PDPROXY, YARDSTICK, "lmetric" if fleet.store_tokens else "sticky")
    )
    assert (ours["lost"], ours["refused"]) == (0, 0)
    for other in others:
        assert ours["served_per_s"] >= 0.95 * other["served_per_s"]
        assert ours["ttft_mean_s"] <= 1.15 * other["ttft_mean_s"]


def test_where_decode_is_the_limit_nobody_waits_much_longer_than_the_others():
    fleet = quarter(FLEETS["decode-bound"])
    fleet = replace(fleet, decodes=(replace(fleet.decodes[0], max_requests=6),))
    ours, rival = (simulate(BUILT_IN["agents"], 70, name, fleet, 1).summary() for name in (PDPROXY, "sticky"))
    assert rival["ttft_p50_s"] > 5, "decode must be overloaded"
    assert ours["ttft_p99_s"] <= 1.3 * rival["ttft_p99_s"]
    assert ours["over_a_minute"] <= rival["over_a_minute"] + 0.02


def short(scenario):
    return replace(scenario, duration_s=600, warm_up_share=0.45)


@pytest.mark.parametrize(("prefill", "gain"), [(whole_fleet.PREFILL, 1.3), (whole_fleet.SLOW_PREFILL, 1.1)])
def test_with_too_few_decodes_prefill_lends_even_if_it_is_slow(prefill, gain):
    fleet = short(whole_fleet.split(3, 1, prefill, replace(whole_fleet.DECODE, kv_tokens=600_000)))
    ours, rival = (
        simulate(BUILT_IN["agents"], 120, name, fleet, 1).summary() for name in (PDPROXY, "sticky")
    )
    assert ours["served_per_s"] >= gain * rival["served_per_s"]
    assert ours["ttft_mean_s"] < rival["ttft_mean_s"] / 2


def test_a_balanced_fleet_lends_nothing():
    ours = simulate(
        BUILT_IN["agents"], KNEES["balanced"], PDPROXY, short(whole_fleet.split(2, 2)), 1
    ).summary()
    assert ours["lent"] == 0 and ours["gap_max_s"] < 0.1


def test_identical_servers_do_as_much_split_as_unsplit_with_shorter_gaps():
    fleets = (short(whole_fleet.split(count, 4 - count, *[whole_fleet.EITHER] * 2)) for count in (1, 0))
    split, unsplit = (simulate(BUILT_IN["agents"], 80, PDPROXY, fleet, 1).summary() for fleet in fleets)
    assert split["served_per_s"] >= 0.95 * unsplit["served_per_s"]
    assert split["gap_p99_s"] < 0.6 * unsplit["gap_p99_s"]


def test_a_drained_server_hands_over_its_hits_through_the_peer_tier():
    hits = [
        whole_fleet.hits_after_a_drain(BUILT_IN["agents"], 24, 1, drains=True, pulls=on)
        for on in (True, False)
    ]
    assert hits[0] > 0.9 > 0.5 > hits[1]


def test_flex_work_fills_the_spare_capacity_and_harms_nobody():
    found = whole_fleet.flex_figures(BUILT_IN["agents"], short(whole_fleet.split(2, 2)), 36, 1)
    assert found["share"] > 0.7
    assert found["ttft_p90_s with flex"] < found["ttft_p90_s"] + 1
    assert found["cache_hits with flex"] > found["cache_hits"] - 0.01
