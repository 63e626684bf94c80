"""What is reported of a run, whether it was real or simulated."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pdsim.model.simulation import quantile

GRACE_S = 30
"""How long after the measured window an answer still counts. This is aiperf's default."""


class Answer(NamedTuple):
    ended_s: float
    """From the start of the measured window."""
    ttft_s: float
    input_tokens: int
    output_tokens: int


def of_answers(answers: Sequence[Answer]) -> dict[str, float | None]:
    """As in aiperf's own summary, rates are over the time until the last answer."""
    if not answers:
        return {"answered": 0}
    span_s, ttfts_s = max(each.ended_s for each in answers), sorted(each.ttft_s for each in answers)
    return {
        "answered": len(answers),
        "requests_per_s": len(answers) / span_s,
        "input_tokens_per_s": sum(each.input_tokens for each in answers) / span_s,
        "output_tokens_per_s": sum(each.output_tokens for each in answers) / span_s,
        "ttft_mean_s": fmean(ttfts_s),
        "ttft_p50_s": quantile(ttfts_s, 0.5),
        "ttft_p99_s": quantile(ttfts_s, 0.99),
    }
