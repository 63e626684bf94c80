"""A study's results as a table, as JSON and as plots, and a progress bar meanwhile."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pdsim.model.goodput import ATTAINMENT
from pdsim.model.simulation import LIMIT, PDPROXY, POLICIES
from pdsim.model.study import Result, Study

_COLUMNS = (
    ("in target", "attainment", "{:.1%}"),
    ("requests/s", "served_per_s", "{:.2f}"),
    ("cache hits", "cache_hits", "{:.1%}"),
    ("TTFT p50", "ttft_p50_s", "{:.2f} s"),
    ("p90", "ttft_p90_s", "{:.2f} s"),
    ("p99", "ttft_p99_s", "{:.1f} s"),
    ("max", "ttft_max_s", "{:.0f} s"),
    ("TPOT p90", "tpot_p90_s", "{:.3f} s"),
    ("on decode", "local", "{:.0%}"),
    ("refused", "refused", "{:.1%}"),
)


class Progress:
    """One line on a terminal; nothing elsewhere."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0

    def show(self, label: str) -> None:
        filled = 24 * self.done // self.total
        self._write(f"[{'#' * filled:.<24}] {self.done}/{self.total} {label}")

    def _write(self, line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write("")


def _title(study: Study) -> str:
    scenario = study.scenario
    fleet = f"{scenario.prefill_endpoints} prefill and {scenario.decode_endpoints} decode"
    if not scenario.prefills:
        fleet = f"{scenario.decode_endpoints} unsplit"
    return f"{study.workload.name} on {fleet} engines"


def table(study: Study, load: float, results: Sequence[Result]) -> str:
    searched = any(result.goodput is not None for result in results)
    rows = [["policy", *(title for title, _, _ in _COLUMNS), *["goodput"] * searched]]
    for result in results:
        figures = result.by_load[load]
        cells = [
            form.format(figures[name]) if figures[name] < math.inf else "never" for _, name, form in _COLUMNS
        ]
        rows.append([result.policy, *cells, *([f"{result.goodput:.4g}"] if searched else [])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{_title(study)} (simulated), {study.workload.unit}: {load:g}, seeds: {len(study.seeds)}", ""]
    lines += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    goodputs = {
        result.policy: result.goodput for result in results if result.goodput and result.policy != LIMIT
    }
    if (ours := goodputs.pop(PDPROXY, None)) and goodputs:
        best = max(goodputs, key=goodputs.__getitem__)
        lines += [
            "",
            f"pdproxy's goodput is {ours / goodputs[best]:.2f} times that of the best rival, {best}.",
        ]
    return "\n".join(lines)


def to_json(study: Study, load: float, results: Sequence[Result]) -> dict[str, Any]:
    """An infinite time, that of a request which never got a token, becomes null."""

    def runs(result: Result) -> list[dict[str, float | None]]:
        return [
            {"load": at, **{name: value if value < math.inf else None for name, value in figures.items()}}
            for at, figures in sorted(result.by_load.items())
        ]

    return {
        "version": 1,
        "workload": study.workload.name,
        "unit": study.workload.unit,
        "load": load,
        "seeds": list(study.seeds),
        "scenario": asdict(study.scenario),
        "policies": {result.policy: {"goodput": result.goodput, "runs": runs(result)} for result in results},
    }


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def plot(study: Study, load: float, results: Sequence[Result], folder: Path) -> None:
    unit = study.workload.unit
    axes = _axes(f"{_title(study)}, simulated\n{unit}: {load:g}", "time to first token (s)", "requests (%)")
    for result in results:
        shares = [100 * at / len(result.ttfts_s) for at in range(1, len(result.ttfts_s) + 1)]
        axes.semilogx(result.ttfts_s, shares, **_style(result.policy))
    axes.axvline(study.scenario.ttft_target_s, color="grey", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}")
    _save(axes, folder / "ttft.png")
    if any(result.goodput is not None for result in results):
        axes = _axes(f"{_title(study)}, simulated", unit, "requests within both targets (%)")
        for result in results:
            loads = sorted(result.by_load)
            attained = [100 * result.by_load[at]["attainment"] for at in loads]
            axes.plot(loads, attained, marker=".", **_style(result.policy))
        axes.axhline(100 * ATTAINMENT, color="grey", linewidth=0.8)
        axes.set_ylim(70, 100)
        _save(axes, folder / "attainment.png")


def _axes(title: str, x: str, y: str) -> Any:
    from matplotlib.figure import Figure  # an extra

    axes = Figure(figsize=(8, 4.5), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.2)
    return axes


def _style(policy: str) -> dict[str, Any]:
    if policy == LIMIT:
        return {"label": policy, "color": "black", "linestyle": ":"}
    return {
        "label": policy,
        "color": f"C{POLICIES.index(policy)}",
        "linewidth": 2.5 if policy == PDPROXY else 1.1,
    }


def _save(axes: Any, path: Path) -> None:
    axes.figure.legend(loc="outside right center", frameon=False)
    axes.figure.savefig(path, dpi=110)
