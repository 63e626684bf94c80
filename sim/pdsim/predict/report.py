"""The prediction, as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdproxy.commands.text import count, duration, percent
from pdproxy.common.table import table
from pdsim.model.simulation import PDPROXY, quantile
from pdsim.predict.calibration import Model, factor, pooled, usual_factor
from pdsim.predict.playback import Playback, Served, figures

_CHECKS = {
    # What is compared, and the factor by which the model may be off.
    "ttft_mean_s": ("First token, mean", 1.3),
    "ttft_p50_s": ("First token, p50", 1.5),
    "ttft_p90_s": ("First token, p90", 1.5),
    "tpot_p50_s": ("Time per token, p50", 1.3),
    "duration_mean_s": ("Whole request, mean", 1.3),
}
_MOST_HITS_GAP = 0.05
_MOST_USUAL_FACTOR = 1.75
_COLUMNS = {
    "ttft_mean_s": "mean TTFT",
    "ttft_p50_s": "p50",
    "ttft_p90_s": "p90",
    "ttft_p99_s": "p99",
    "tpot_p90_s": "p90 TPOT",
    "duration_mean_s": "mean request",
}
_NO_PREDICTION = """The model does not reproduce this recording, so nothing is predicted.
Check --prefills, --decodes and --engine, give --kv-tokens or --profile, or record a longer
time in which the fleet does not change. Or go on to `pdproxy compare`, which needs no model."""

Runs = Sequence[Sequence[Served]]


@dataclass
class Report:
    playback: Playback
    model: Model
    reproduced: Runs
    """The recording's own policy, on the model."""
    predicted: dict[str, Runs] = field(default_factory=dict)
    """By policy. It stays empty if the model has faults."""
    alternatives: dict[str, Runs] = field(default_factory=dict)
    """pdproxy on the hardware of each other model that is sound, by the policy which that model assumes."""

    def checks(self) -> list[tuple[str, str, str, bool]]:
        """What was compared, as recorded and as modelled, and whether that is close enough."""
        recorded, modelled = figures(self.playback.recorded), pooled(self.playback, self.reproduced)
        rows = [
            (title, _time(real), _time(modelled[name]), factor(modelled[name] or math.inf, real) <= most)
            for name, (title, most) in _CHECKS.items()
            if (real := recorded[name])
        ]
        if (hits := recorded["cache_hits"]) is not None:
            is_close = abs((modelled["cache_hits"] or 0) - hits) <= _MOST_HITS_GAP
            rows.append(("Cache hits", percent(hits), percent(modelled["cache_hits"]), is_close))
        usual = usual_factor(self.playback, self.reproduced)
        return [
            *rows,
            ("One request's first token is off by", "", f"{usual - 1:.0%}", usual <= _MOST_USUAL_FACTOR),
        ]

    @property
    def is_sound(self) -> bool:
        return all(is_close for *_, is_close in self.checks())

    def traffic(self) -> dict[str, Any]:
        playback = self.playback
        entries = playback.entries
        at_best = [
            each._replace(cached_tokens=hit)
            for each, hit in zip(playback.recorded, playback.possible_hits, strict=True)
        ]
        lengths = {
            "prompt_tokens": [each.input_tokens for each in entries],
            "new_tokens": [
                each.input_tokens - hit for each, hit in zip(entries, playback.possible_hits, strict=True)
            ],
            "output_tokens": [each.output_tokens for each in playback.requests],
        }
        return {
            "requests": len(entries),
            "span_s": playback.span_s,
            "conversations": len(set(playback.conversations)),
            "with_session": sum(bool(each.session) for each in entries) / len(entries),
            "not_ok": sum(each.outcome != "ok" for each in entries),
            **{
                name: [quantile(sorted(each), share) for share in (0.5, 0.9, 1)]
                for name, each in lengths.items()
            },
            "cache_hits": figures(playback.recorded)["cache_hits"],
            "possible_cache_hits": pooled(playback, [at_best])["cache_hits"],
        }

    def to_json(self) -> dict[str, Any]:
        def finite(values: dict[str, float | None]) -> dict[str, float | None]:
            return {name: None if value == math.inf else value for name, value in values.items()}

        return {
            "sound": self.is_sound,
            "policy": self.model.policy,
            "recorded": figures(self.playback.recorded),
            "reproduced": finite(pooled(self.playback, self.reproduced)),
            "traffic": self.traffic(),
            "predicted": {name: finite(pooled(self.playback, runs)) for name, runs in self.predicted.items()},
        }

    def lines(self) -> Iterator[str]:
        yield from self._model_lines()
        yield ""
        yield from self._traffic_lines()
        yield ""
        if self.is_sound:
            yield from self._prediction_lines()
        else:
            yield from _NO_PREDICTION.splitlines()

    def _model_lines(self) -> Iterator[str]:
        layout, policy = self.model
        first, decode = layout.roles.prefill or layout.roles.decode, layout.roles.decode
        servers = (
            f"{layout.prefills} prefill and {layout.decodes} decode"
            if layout.prefills
            else f"{layout.decodes} unsplit"
        )
        yield "1. How well the model reproduces the recording"
        yield f"The model has {servers} servers, behind the policy `{policy}`."
        yield (
            f"A server computes {count(first.prefill_tokens_per_s)} prompt tokens a second, "
            f"and caches {count(max(first.kv_tokens, first.host_tokens))}. "
            f"A decode step takes {duration(decode.step_s)}."
        )
        if "kv_tokens" in decode.assumed:
            yield f"Decode's cache is assumed to hold {count(decode.kv_tokens)}; see --decode-kv-tokens."
        rows = [(*row, "close" if is_close else "TOO FAR") for *row, is_close in self.checks()]
        yield from table([("", "recorded", "model", ""), *rows], numbers_from=1)

    def _traffic_lines(self) -> Iterator[str]:
        traffic = self.traffic()
        yield "2. The traffic"
        yield (
            f"{traffic['requests']:,} requests in {duration(traffic['span_s'])}, "
            f"from {traffic['conversations']:,} conversations. "
            f"{percent(traffic['with_session'])} name a session, and {traffic['not_ok']:,} did not end well."
        )
        titles = {"prompt_tokens": "Prompt", "new_tokens": "Never seen before", "output_tokens": "Output"}
        rows = [(title, *map(count, traffic[name])) for name, title in titles.items()]
        yield from table([("tokens", "p50", "p90", "most"), *rows], numbers_from=1)
        yield (
            f"Cache hits were {percent(traffic['cache_hits'])} of the prompt tokens. "
            f"The most that was possible is {percent(traffic['possible_cache_hits'])}."
        )

    def _prediction_lines(self) -> Iterator[str]:
        found = {policy: pooled(self.playback, runs) for policy, runs in self.predicted.items()}
        rows = [
            (
                policy + " (today's)" * (policy == self.model.policy),
                *(_time(each[name]) for name in _COLUMNS),
                percent(each["cache_hits"]),
            )
            for policy, each in sorted(found.items(), key=lambda pair: pair[1]["duration_mean_s"] or 0)
        ]
        yield "3. What each policy would do with the same conversations"
        yield from table([("", *_COLUMNS.values(), "hits"), *rows], numbers_from=1)
        if self.model.policy != PDPROXY:
            yield from self._gain_lines(found[self.model.policy], found[PDPROXY])

    def _gain_lines(self, todays: dict[str, float | None], ours: dict[str, float | None]) -> Iterator[str]:
        for name, what in (("ttft_mean_s", "time to first token"), ("duration_mean_s", "request")):
            before, after = _time(todays[name]), _time(ours[name])
            change = f"stay at {before}" if before == after else f"go from {before} to {after}"
            yield f"With pdproxy, the mean {what} would {change}."
        if self.alternatives:
            yield f"The recording also fits other hardware behind {', '.join(self.alternatives)}."
            others = (pooled(self.playback, runs) for runs in self.alternatives.values())
            means_s = [each["ttft_mean_s"] or 0 for each in (ours, *others)]
            least, most = _time(min(means_s)), _time(max(means_s))
            span = least if least == most else f"from {least} to {most}. --policy and --kv-tokens narrow that"
            yield f"Over all of these, pdproxy's mean is {span}."
        yield "Agents that wait less send more, which uses up some of a gain in waiting."


def _time(seconds: float | None) -> str:
    return "never" if seconds == math.inf else duration(seconds)
