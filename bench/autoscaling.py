"""Checks in pdsim that the Helm chart's autoscaling settles. Both roles scale at once, at a steady load."""

import argparse
import gc
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import yaml

from bench.tables import print_table
from pdproxy.routing.claims import Role
from pdsim.model.autoscaler import Autoscaler, Behavior
from pdsim.model.fleets import FLEETS
from pdsim.model.simulation import PDPROXY, Simulation
from pdsim.workloads import open_workload

VALUES = Path(__file__).parents[1] / "config/helm/pdproxy/values.yaml"
CASES = (
    # A fleet, a built-in workload or the trace, its load, and the prefill and decode servers at the start.
    ("small-cache", None, 32, 2, 1),
    ("small-cache", None, 32, 8, 4),
    ("small-cache", "summarising", 2, 1, 1),
    ("tiered", None, 100, 2, 2),
    ("tiered", None, 100, 7, 5),
    ("small-cache", None, 100, 8, 2),
    ("wide-ep", None, 200, 1, 1),
)


def chart_behavior(role: Role) -> Behavior:
    chart = yaml.safe_load(VALUES.read_text())["autoscaling"]
    up, down = chart["behavior"]["scaleUp"], chart["behavior"]["scaleDown"]
    (up_policy,), (down_policy,) = up["policies"], down["policies"]
    if (up_policy["type"], down_policy["type"], down_policy["value"]) != ("Percent", "Pods", 1):
        raise SystemExit("the model scales up by a percentage, and down by one pod")
    return Behavior(
        low=chart["roles"][role.value]["low"],
        high=chart["roles"][role.value]["saturation"],
        average_s=60 * float(chart["window"].removesuffix("m")),
        up_window_s=up["stabilizationWindowSeconds"],
        up_percent=up_policy["value"],
        up_period_s=up_policy["periodSeconds"],
        down_window_s=down["stabilizationWindowSeconds"],
        down_period_s=down_policy["periodSeconds"],
    )


def row(case: tuple, behaviors: dict[Role, Behavior], args: argparse.Namespace) -> list:
    name, built_in, load, prefills, decodes = case
    workload, fleet = open_workload(built_in or args.trace), FLEETS[name]
    servers = {"prefills": fleet.prefills[:1] * prefills, "decodes": fleet.decodes[:1] * decodes}
    scenario = replace(fleet, **servers, duration_s=3600 * args.hours, warm_up_share=0.5)
    simulation = Simulation(PDPROXY, scenario, args.seed)
    scalers = [Autoscaler(simulation, role, behavior) for role, behavior in behaviors.items()]
    in_target = simulation.play(workload, load).summary()["attainment"]
    histories = [[size for _, size in scaler.sizes] for scaler in scalers]
    # A swing is a server that was removed and then turned out to be needed.
    swings = sum(
        before < 0 < after
        for sizes in histories
        for before, after in pairwise(later - earlier for earlier, later in pairwise(sizes))
    )
    sizes = (" ".join(map(str, sizes)) for sizes in histories)
    return [f"`{name}`", f"`{workload.name}` at {load}", *sizes, swings, f"{in_target:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", help="a trace of conversations, or a built-in workload")
    add("--hours", type=float, default=4)
    add("--seed", type=int, default=1)
    add("--cases", type=int, nargs="+", choices=range(len(CASES)), default=range(len(CASES)))
    add("--set", nargs="+", default=[], metavar="ROLE.FIELD=N", help="such as prefill.high=0.3")
    args = parser.parse_args()
    behaviors = {role: chart_behavior(role) for role in Role}
    for setting in args.set:
        role, name, value = setting.replace("=", ".", 1).split(".", 2)
        behaviors[Role(role)] = replace(behaviors[Role(role)], **{name: float(value)})
    gc.set_threshold(100_000)
    columns = [
        "Fleet",
        "Traffic",
        "Prefill servers over time",
        "Decode servers",
        "Swings",
        "In target, second half",
    ]
    print_table(columns, (row(CASES[at], behaviors, args) for at in args.cases))


if __name__ == "__main__":
    main()
