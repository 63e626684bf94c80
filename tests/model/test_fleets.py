"""A quick, seeded guard: on no named fleet may pdproxy fall behind the rival that is best there.

`make results` has the full version. These fleets are a quarter of the size, and the runs are short.
"""

from dataclasses import replace

import pytest

from pdsim.model.fleets import FLEETS
from pdsim.model.simulation import PDPROXY, simulate
from pdsim.workloads import BUILT_IN

GOODPUTS = {
    # About the best rival's, on these small fleets with the `agents` workload.
    "small-cache": 22,
    "tiered": 72,
    "wide-ep": 64,
    "wide-ep-shortest": 80,
    "wide-ep-gpu-only": 14,
    "store": 72,
}


def quarter(fleet):
    def shrunk(servers):
        ranks = sum(server.ranks for server in servers) // 4
        return (replace(servers[0], ranks=ranks),) if servers[0].ranks > 1 else servers[:ranks]

    sizes = {"prefills": shrunk(fleet.prefills), "decodes": shrunk(fleet.decodes)}
    return replace(fleet, **sizes, duration_s=600, warm_up_share=0.45)


@pytest.mark.parametrize("name", FLEETS)
@pytest.mark.parametrize(
    ("multiple", "changes"), [(1, {}), (2, {}), (0.7, {"sessions": False, "replicas": 4})], ids=str
)
def test_pdproxy_keeps_up_with_the_best_rival(name, multiple, changes):
    fleet = replace(quarter(FLEETS[name]), **changes)

    def in_target(policy, scenario):
        return simulate(BUILT_IN["agents"], multiple * GOODPUTS[name], policy, scenario, 1).summary()[
            "attainment"
        ]

    rival = "lmetric" if fleet.store_tokens else "sticky" if fleet.sessions else "cache-aware"
    assert in_target(PDPROXY, fleet) >= in_target(rival, replace(fleet, disaggregate="always")) - 0.02
