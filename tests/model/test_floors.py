"""Seeded floors: on no named fleet may pdproxy fall behind the best rival there, or the yardstick.

`make results` has the full version. These fleets are a quarter of the size and the runs are short, so the
floors leave more room for chance.
"""

from dataclasses import replace

import pytest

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
