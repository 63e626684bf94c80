"""Finished runs, kept in a file so that each is simulated only once."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

import pdproxy
import pdsim
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY, quantile, simulate
from pdsim.workloads import Workload

_QUANTILES = 200
_ENGINES_AND_CLIENTS = [
    *(
        f"model/{name}.py"
        for name in ("cache", "clients", "engine", "legs", "prefill", "rivals", "simulation", "yardstick")
    ),
    "workloads/requests.py",
]
_REPLICAS = ["model/replica.py", "model/ledger.py", "model/prompts.py"]


class Run(NamedTuple):
    summary: dict[str, float]
    ttfts_s: list[float]
    """Evenly spaced quantiles. There are none if no request was counted."""


class Runs:
    """A run is used again as long as its inputs and the code that it ran stay the same.

    So a change to pdproxy's routing repeats pdproxy's runs only. Several processes can share one file.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._known: dict[str, Run] = {}
        self._read_bytes = 0
        _code(ours=True), _code(ours=False)  # Read the source now, in case it is edited while this runs.

    def get(self, workload: Workload, load: float, policy: str, scenario: Scenario, seed: int) -> Run:
        inputs = (workload.name, _sample(workload), float(load), policy, scenario, seed)
        key = f"{_code(ours=policy == PDPROXY)}-{xxh3_64(repr(inputs).encode()).hexdigest()}"
        if key not in self._known:
            self._read_new_lines()
        if key not in self._known:
            outcome = simulate(workload, load, policy, scenario, seed)
            ttfts = sorted(flight.ttft_s for flight in outcome.flights)
            quantiles = [
                round(quantile(ttfts, (at + 1) / _QUANTILES), 3) for at in range(_QUANTILES) if ttfts
            ]
            self._known[key] = Run(outcome.summary(), quantiles)
            if self._path:
                with self._path.open("a") as file:
                    file.write(json.dumps([key, *self._known[key]]) + "\n")
        return self._known[key]

    def _read_new_lines(self) -> None:
        if not (self._path and self._path.exists()):
            return
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                try:
                    key, summary, ttfts_s = json.loads(line)
                except (ValueError, TypeError):
                    raise OSError(f"{self._path} is not a file of finished runs, or it is damaged") from None
                self._known[key] = Run(summary, ttfts_s)
                self._read_bytes += len(line)


@cache
def _code(*, ours: bool) -> str:
    files = [Path(pdsim.__file__).parent / name for name in _ENGINES_AND_CLIENTS + _REPLICAS * ours]
    if ours:
        package = Path(pdproxy.__file__).parent
        files += [*sorted(package.glob("routing/**/*.py")), package / "ledger/memory.py"]
    return xxh3_64(b"".join(file.read_bytes() for file in files)).hexdigest()


def _sample(workload: Workload) -> str:
    """Tells workloads of one name apart: by a trace's content, or by a built-in workload's code."""
    return (
        workload.digest
        or xxh3_64((Path(pdsim.__file__).parent / "workloads/synthetic.py").read_bytes()).hexdigest()
    )
