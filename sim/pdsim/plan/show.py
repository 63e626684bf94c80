"""A plan as a table, as JSON and as a plot."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdproxy.commands.text import count
from pdproxy.common.table import table
from pdproxy.common.words import plural
from pdsim.model.simulation import quantile
from pdsim.plan.fit import Comparison
from pdsim.plan.search import Layout, Result, Roles

_CLOSE = 0.97
"""Another seed moves a capacity by about this much."""
_SOME_LENT = 0.005


@dataclass(frozen=True)
class Plan:
    results: Sequence[Result]
    """The best first."""
    unit: str
    load: float | None
    """Today's, if it is known."""
    prefills: int | None = None
    """Today's number of prefill servers."""

    def headroom(self, result: Result) -> float | None:
        return result.capacity / self.load - 1 if self.load else None

    def to_text(self) -> str:
        heads = ["prefill", "decode", "GPUs", "capacity", "headroom", "requests/s", "tokens/s", "mean TTFT"]
        heads += ["p99", "over 1 min", "lost", "in target", "p90 TPOT", "p99 gap", "hits", "limit"]
        rows = [heads, *map(self._cells, self.results)]
        if self.load is None:
            rows = [row[:4] + row[5:] for row in rows]
        return "\n".join([*table(rows, "", numbers_from=2), "", *self._verdict()])

    def to_json(self) -> dict[str, Any]:
        return {"unit": self.unit, "load": self.load, "layouts": list(map(self._fields, self.results))}

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.8), dpi=130, layout="constrained")
        axes = figure.subplots()
        for label in dict.fromkeys(_label(result.layout.roles) for result in self.results):
            own = (result for result in self.results if _label(result.layout.roles) == label)
            gpus, capacities = zip(*sorted((r.layout.prefill_gpus, r.capacity) for r in own), strict=True)
            axes.plot(gpus, capacities, "o-" if gpus[0] else "D", label=label, clip_on=False)
        if self.load:
            axes.axhline(self.load, color="gray", linestyle="--", label="today's load")
        best = self.results[0]
        axes.plot(best.layout.prefill_gpus, best.capacity, "ko", markersize=14, fillstyle="none")
        axes.set_title(f"Best: {describe(best.layout)}", fontsize="medium")
        axes.set(xlabel="GPUs for prefill (0 is no split)", ylabel=f"Capacity ({self.unit})")
        axes.set(xlim=(0, best.layout.gpus), ylim=(0, 1.1 * max(best.capacity, self.load or 0) or 1))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
        figure.savefig(path)

    def _cells(self, result: Result) -> list[str]:
        layout, summary, headroom = result.layout, result.summary, self.headroom(result)
        prefill, decode = layout.roles
        return [
            f"{layout.prefills} x {prefill.name}" if prefill else "no split",
            f"{layout.decodes} x {decode.name}",
            str(layout.gpus),
            count(result.capacity),
            "" if headroom is None else f"{headroom:+.0%}",
            count(summary["served_per_s"]),
            count(summary["tokens_per_s"]),
            f"{summary['ttft_mean_s']:.2f} s",
            f"{summary['ttft_p99_s']:.1f} s",
            f"{summary['over_a_minute']:.0%}",
            f"{summary['lost']:.0f}",
            f"{summary['attainment']:.0%}",
            f"{summary['tpot_p90_s'] * 1000:.0f} ms",
            f"{summary['gap_p99_s']:.2f} s",
            f"{summary['cache_hits']:.0%}",
            result.limit,
        ]

    def _fields(self, result: Result) -> dict[str, Any]:
        prefill, decode = result.layout.roles
        return {
            "prefills": result.layout.prefills,
            "prefill_profile": prefill and prefill.name,
            "decodes": result.layout.decodes,
            "decode_profile": decode.name,
            "gpus": result.layout.gpus,
            "capacity": result.capacity,
            "headroom": self.headroom(result),
            "limit": result.limit,
            "at_capacity": {
                key: value if math.isfinite(value) else None for key, value in result.summary.items()
            },
        }

    def _verdict(self) -> list[str]:
        best, *others = self.results
        if not best.capacity:
            return [
                f"No layout meets the targets at any load. Loosen {best.limit}'s, or try faster hardware."
            ]
        lines = [f"Best: {describe(best.layout)}. It carries {count(best.capacity)} {self.unit}."]
        if (headroom := self.headroom(best)) is None:
            lines.append(f"Give today's {self.unit} with --load to see the headroom.")
        elif headroom >= 0:
            lines.append(f"Headroom: traffic can grow by {headroom:.0%}.")
        else:
            needed = math.ceil(best.layout.gpus / (1 + headroom))
            lines.append(f"That is {-headroom:.0%} too little. Plan again with about {needed} GPUs.")
        if close := [result for result in others if result.capacity >= _CLOSE * best.capacity]:
            lines.append(f"Too close to tell apart from it: the next {len(close)} in the table.")
        if split := next((result for result in self.results if result.layout.prefills), None):
            lines += self._on_splitting(best, split)
        return lines

    def _on_splitting(self, best: Result, split: Result) -> Iterator[str]:
        """`split` is the best of the layouts that have prefill servers."""
        if split is not best:
            gaps = (f"{each.summary['gap_p99_s']:.2f} s" for each in (split, best))
            share = split.capacity / best.capacity
            yield (
                f"The best split, {describe(split.layout)}, carries {share:.0%} of that. "
                f"Split only for smoother streams: its p99 gap between tokens is {' against '.join(gaps)}."
            )
        if split.summary["lent"] >= _SOME_LENT:
            yield f"That split counts on lending, for {split.summary['lent']:.0%} of its requests."
        if self.prefills is not None and (more := split.layout.prefills - self.prefills):
            old, new = ("decode", "prefill") if more > 0 else ("prefill", "decode")
            yield f"To reach that split, make {plural(abs(more), f'{old} server')} {new}."


def describe(layout: Layout) -> str:
    prefill, decode = layout.roles
    if prefill is None:
        return f"{layout.decodes} unsplit ({decode.name})"
    return f"{layout.prefills} prefill ({prefill.name}) and {layout.decodes} decode ({decode.name})"


def comparison_text(comparison: Comparison) -> str:
    layout, measured, predicted = comparison
    rows = [["TTFT", "measured", "predicted", "error"]]
    for name, share in (("p50", 0.5), ("p90", 0.9), ("max", 1.0)):
        real, guess = quantile(sorted(measured), share), quantile(sorted(predicted), share)
        rows.append([name, f"{real:.3f} s", f"{guess:.3f} s", f"{guess / real - 1:+.0%}"])
    error = statistics.median(abs(guess / real - 1) for real, guess in zip(measured, predicted, strict=True))
    heading = f"{len(measured):,} streams on {describe(layout)}:"
    return "\n".join(
        [
            heading,
            *table(rows, "", numbers_from=1),
            f"One request's TTFT is off by {error:.0%} at the median.",
        ]
    )


def _label(roles: Roles) -> str:
    if roles.prefill is None:
        return f"{roles.decode.name}, no split"
    return f"{roles.prefill.name} prefill, {roles.decode.name} decode"
