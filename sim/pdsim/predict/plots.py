"""The prediction's plots, as one picture."""

import math
from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pdsim.model.simulation import PDPROXY
from pdsim.predict.calibration import pooled
from pdsim.predict.playback import Served
from pdsim.predict.report import Report

_PERIODS = 12


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), dpi=110, layout="constrained")
    plots = (_reproduction, _lengths, _hits, _policies)
    for axes, plot in zip(figure.subplots(2, 2).flat, plots, strict=True):
        plot(axes, report)
        axes.grid(alpha=0.3)
    figure.savefig(path)


def _ttfts_s(served: Iterable[Served]) -> list[float]:
    return [each.ttft_s for each in served if each.ttft_s and each.ttft_s < math.inf]


def _reproduction(axes: Axes, report: Report) -> None:
    axes.ecdf(_ttfts_s(report.playback.recorded), label="recorded", color="black")
    if modelled := _ttfts_s(each for run in report.reproduced for each in run):
        axes.ecdf(modelled, label="model", linestyle="--")
    title = (
        "The model is close to the recording"
        if report.is_sound
        else "The model is too far from the recording"
    )
    axes.set(title=title, xscale="log", xlabel="Time to first token (s)", ylabel="Share of the streams")
    axes.legend()


def _lengths(axes: Axes, report: Report) -> None:
    requests, hits = report.playback.requests, report.playback.possible_hits
    axes.ecdf([each.input_tokens for each in requests], label="prompt")
    axes.ecdf(
        [max(1, each.input_tokens - hit) for each, hit in zip(requests, hits, strict=True)],
        label="never seen before",
    )
    axes.ecdf([each.output_tokens for each in requests], label="output")
    axes.set(title="The traffic's shape", xscale="log", xlabel="Tokens", ylabel="Share of the requests")
    axes.legend()


def _hits(axes: Axes, report: Report) -> None:
    playback = report.playback
    period_s = playback.span_s / _PERIODS + 1e-6
    sums = {name: [0] * _PERIODS for name in ("all prompt tokens", "the most that could be cached", "cached")}
    for entry, possible in zip(playback.entries, playback.possible_hits, strict=True):
        period = int((entry.arrived_at - playback.entries[0].arrived_at) / period_s)
        for own, tokens in zip(
            sums.values(), (entry.input_tokens, possible, entry.cached_tokens or 0), strict=True
        ):
            own[period] += tokens
    edges = [period * period_s / 60 for period in range(_PERIODS + 1)]
    for (name, own), color in zip(sums.items(), ("lightgray", "tab:orange", "tab:blue"), strict=True):
        if any(own):
            axes.stairs([tokens / period_s for tokens in own], edges, fill=True, color=color, label=name)
    axes.set(title="Cache hits", xlabel="Minutes", ylabel="Tokens a second")
    axes.legend()


def _policies(axes: Axes, report: Report) -> None:
    if not report.predicted:
        axes.set(title="Nothing is predicted", xticks=[], yticks=[])
        return
    means_s = {
        policy: pooled(report.playback, runs)["ttft_mean_s"] or 0 for policy, runs in report.predicted.items()
    }
    policies = sorted((each for each in means_s if means_s[each] < math.inf), key=lambda each: -means_s[each])
    colors = [{report.model.policy: "black", PDPROXY: "tab:blue"}.get(each, "lightgray") for each in policies]
    axes.barh(policies, [means_s[each] for each in policies], color=colors)
    axes.set(title="Predicted; today's policy is black", xlabel="Mean time to first token (s)")
