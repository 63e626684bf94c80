"""What the checks share: their argument, and a way to give two programs the same requests."""

import argparse
from dataclasses import replace

from pdsim.model.scenario import Scenario
from pdsim.model.simulation import simulate
from pdsim.workloads import Request, Workload, WorkloadError, open_workload


def workload_argument(description: str) -> Workload:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", help="a trace of conversations, or a built-in workload")
    try:
        return open_workload(parser.parse_args().workload)
    except WorkloadError as error:
        parser.error(str(error))


def arrivals(workload: Workload, load: float, scenario: Scenario) -> list[tuple[float, Request]]:
    """Conversations wait for their answers. This fixes their arrival times as they were in one run."""
    flights = simulate(workload, load, "sticky", replace(scenario, warm_up_share=0), seed=1).flights
    return [(flight.arrived_at, flight.request) for flight in flights]
