"""This replica's latest requests and its last minutes, for the status page."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pdproxy.flow.report import Report

STEP_S = 5.0
_STEPS = 120
_KEPT_REQUESTS = 500
_SHOWN_REQUESTS = 100
_SUMMARY_S = 300.0


class _Step(NamedTuple):
    """A stretch of time. The counts are exact; the rest comes from the last requests in it."""

    requests_per_s: float
    output_tokens_per_s: float
    ttft_p90_s: float | None
    tpot_p90_s: float | None
    hit_ratio: float | None


class Activity:
    def __init__(self) -> None:
        self._latest: deque[Report] = deque(maxlen=_KEPT_REQUESTS)
        self._troubled: deque[Report] = deque(maxlen=_SHOWN_REQUESTS)
        """Kept apart, since on a busy replica they would be gone before anybody looked."""
        self._steps: deque[_Step] = deque(maxlen=_STEPS)
        self._step_began_at = time.monotonic()
        self._requests = self._output_tokens = 0

    def observe(self, report: Report) -> None:
        if report.outcome != "ok" or report.retries or report.anomalies:
            self._troubled.append(report)
        if report.route not in ("/v1/models", "other"):
            self._latest.append(report)
            self._requests += 1
            self._output_tokens += report.usage.output or 0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(STEP_S)
            self.end_step(time.monotonic())

    def end_step(self, now: float) -> None:
        self._steps.append(self._step(now))
        self._step_began_at, self._requests, self._output_tokens = now, 0, 0

    def describe(self, now: float) -> dict[str, Any]:
        """The answer to /admin/activity. The newest request comes first, and the newest step last."""
        steps = list(self._steps) or [self._step(now)]
        recent = [report for report in self._latest if report.ended_at > now - _SUMMARY_S]
        return {
            "summary": _summary(recent),
            "history": {"step_s": STEP_S, **dict(zip(_Step._fields, zip(*steps, strict=True), strict=True))},
            "requests": [_row(report, now) for report in islice(reversed(self._latest), _SHOWN_REQUESTS)],
            "troubled": [_row(report, now) for report in reversed(self._troubled)],
        }

    def _step(self, now: float) -> _Step:
        reports = list(islice(reversed(self._latest), self._requests))
        seconds = max(1.0, now - self._step_began_at)
        return _Step(
            self._requests / seconds,
            self._output_tokens / seconds,
            _quantiles(report.ttft_s for report in reports)["p90"],
            _quantiles(report.tpot_s for report in reports)["p90"],
            _hit_ratio(reports),
        )


def _summary(reports: Sequence[Report]) -> dict[str, Any]:
    phases = [phases_s for report in reports if (phases_s := report.phases_s)]
    means = [sum(column) / len(phases) for column in zip(*phases, strict=True)]
    return {
        "requests": len(reports),
        "failed": sum(report.outcome not in ("ok", "client_closed") for report in reports),
        "with_session": sum(report.session is not None for report in reports),
        "ttft_s": _quantiles(report.ttft_s for report in reports),
        "tpot_s": _quantiles(report.tpot_s for report in reports),
        "mean_phases_s": dict(zip(("waiting", "prefill", "handover"), means, strict=False)),
        "hit_ratio": _hit_ratio(reports),
    }


def _quantiles(values: Iterable[float | None]) -> dict[str, float | None]:
    known = sorted(value for value in values if value is not None)
    return {f"p{share}": known[len(known) * share // 100] if known else None for share in (50, 90, 99)}


def _hit_ratio(reports: Sequence[Report]) -> float | None:
    prompt = sum(report.usage.prompt or 0 for report in reports)
    return sum(report.usage.cached or 0 for report in reports) / prompt if prompt else None


_COPIED = (
    *("route", "status", "outcome", "tenant", "pool", "model", "session", "prefill", "decode", "mode"),
    *("placement", "slices", "retries", "resumes", "anomalies", "from_region", "to_region"),
    *("expected_cached_tokens", "usage_is_estimate", "ttft_s", "phases_s", "tpot_s"),
)


def _row(report: Report, now: float) -> dict[str, Any]:
    return {
        "request_id": report.id,
        "age_s": now - report.ended_at,
        "duration_s": report.ended_at - report.arrived_at,
        "prompt_tokens": report.usage.prompt,
        "cached_tokens": report.usage.cached,
        "output_tokens": report.usage.output,
        **{name: getattr(report, name) for name in _COPIED},
    }
