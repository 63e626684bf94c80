"""A study's results as a table, as JSON and as plots, and a progress bar meanwhile."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pdproxy.common.table import table as aligned
from pdsim.model.rivals import RIVALS
from pdsim.model.simulation import LIMIT, PDPROXY, POLICIES
from pdsim.model.study import Result, Study

_COLUMNS = (
    ("requests/s", "served_per_s", "{:.2f}"),
    ("tokens/s", "tokens_per_s", "{:,.0f}"),
    ("mean TTFT", "ttft_mean_s", "{:.2f} s"),
    ("p99", "ttft_p99_s", "{:.1f} s"),
    ("max", "ttft_max_s", "{:.0f} s"),
    ("over 1 min", "over_a_minute", "{:.0%}"),
    ("lost", "lost", "{:.3g}"),
    ("in target", "attainment", "{:.1%}"),
    ("hits", "cache_hits", "{:.1%}"),
    ("TPOT p90", "tpot_p90_s", "{:.3f} s"),
    ("gap p99", "gap_p99_s", "{:.2f} s"),
    ("on decode", "local", "{:.0%}"),
)
_BY_LOAD = (
    ("work.png", "served_per_s", 1, "requests a second"),
    ("waiting.png", "ttft_mean_s", 1, "mean time to first token (s)"),
    ("over-a-minute.png", "over_a_minute", 100, "conversations that wait over a minute (%)"),
    ("attainment.png", "attainment", 100, "requests within both targets (%)"),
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
    columns = [column for column in _COLUMNS if column[1] in results[0].by_load[load]]
    rows = [["policy", *(title for title, _, _ in columns), *["goodput"] * searched]]
    for result in results:
        figures = result.by_load[load]
        cells = [
            form.format(figures[name]) if figures[name] < math.inf else "never" for _, name, form in columns
        ]
        rows.append([result.policy, *cells, *([f"{result.goodput:.4g}"] if searched else [])])
    lines = [f"{_title(study)} (simulated), {study.workload.unit}: {load:g}, seeds: {len(study.seeds)}", ""]
    lines += aligned(rows, "", numbers_from=1)
    found = {result.policy: result.by_load[load] for result in results}
    if PDPROXY in found and (rivals := [name for name in RIVALS if found.get(name, {}).get("served_per_s")]):
        best = max(rivals, key=lambda name: found[name]["served_per_s"])
        work, wait = (found[PDPROXY][name] / found[best][name] for name in ("served_per_s", "ttft_mean_s"))
        verdict = f"pdproxy finishes {work:.2f} times the requests of the best rival, {best}"
        lines += ["", f"{verdict}, with {wait:.2f} times its mean TTFT."]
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
    for file, name, scale, label in _BY_LOAD:
        if any(len(result.by_load) > 1 for result in results):
            axes = _axes(f"{_title(study)}, simulated", unit, label)
            for result in results:
                loads = sorted(result.by_load)
                values = [scale * result.by_load[at][name] for at in loads]
                axes.plot(loads, values, marker=".", **_style(result.policy))
            axes.set_ylim(bottom=0)
        else:
            axes = _axes(f"{_title(study)}, simulated\n{unit}: {load:g}", label, "")
            for result in reversed(results):
                value, style = scale * result.by_load[load][name], _style(result.policy)
                axes.barh(result.policy, value if value < math.inf else 0, color=style["color"])
        _save(axes, folder / file)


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
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside right center", frameon=False)
    axes.figure.savefig(path, dpi=110)
