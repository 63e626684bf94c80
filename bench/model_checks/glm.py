"""Compares the `wide-ep` model with what the llm-d and SGLang teams measured for GLM-5.2 on H200s.

Their figures are from "Bringing First-Class SGLang Serving to llm-d" (llm-d.github.io, commit 1562cb1).
Their corpus pauses for 2 s at the median, so the pauses here are scaled to that. Nothing else is fitted.
"""

import random
from dataclasses import replace
from statistics import fmean, median

from bench.model_checks.common import workload_argument
from bench.tables import print_table
from pdsim.model.fleets import FLEETS
from pdsim.model.simulation import simulate
from pdsim.workloads import Request, Turn, Workload
from pdsim.workloads.requests import closed_loop

PAUSE_S = 2.0
PUBLISHED = (
    # Servers of each role, host tier, sessions; TTFT p50 and p90, output tokens a second, cache hits.
    (1, False, 16, ("3.1", "10.5", "182", "92%")),
    (1, False, 32, ("?", "?", "747", "?")),
    (1, False, 128, ("174", "267", "319", "6%")),
    (1, True, 16, ("3.1", "5.9", "189", "95%")),
    (1, True, 128, ("20.1", "48.6", "1,257", "89%")),
    (2, True, 64, ("3.1", "8.4", "1,105", "91%")),
    (2, True, 128, ("3.4", "16.1", "1,903", "91%")),
)
COLD_TTFT_S = 38.8
"""The median for 16 cold prompts of 92,000 tokens on 8 ranks."""


def with_their_pauses(workload: Workload) -> Workload:
    rng = random.Random(1)
    scale = PAUSE_S / median(turn.think_s for _ in range(200) for turn in workload.draw(rng))

    def draw(rng):
        return [Turn(think_s * scale, request) for think_s, request in workload.draw(rng)]

    return closed_loop(workload.name, draw, workload.usual_load, duration_s=900)


def fleet(servers: int, host_tier: bool):
    """They measure for 900 s. Here a warm-up comes first, as conversations start from their first turn."""
    base = FLEETS["wide-ep" if host_tier else "wide-ep-gpu-only"]
    return replace(
        base,
        prefills=base.prefills[:servers],
        decodes=base.decodes[:servers],
        duration_s=1800,
        warm_up_share=0.5,
    )


def compare(workload, servers, host_tier, sessions, published) -> list:
    runs = [
        simulate(workload, sessions, "llm-d-agentic", fleet(servers, host_tier), seed) for seed in (1, 2, 3)
    ]
    p50, p90, hits = (
        fmean(run.summary()[name] for run in runs) for name in ("ttft_p50_s", "ttft_p90_s", "cache_hits")
    )
    output = fmean(
        sum(flight.request.output_tokens for flight in run.flights) / run.counted_s for run in runs
    )
    ours = f"{p50:.1f}", f"{p90:.1f}", f"{output:,.0f}", f"{hits:.0%}"
    label = f"{8 * servers} + {8 * servers} ranks, {'host tier' if host_tier else 'GPU only'}"
    return [label, sessions, *(" / ".join(pair) for pair in zip(ours, published, strict=True))]


def cold_burst() -> list:
    turns = [Turn(0, Request(92_000, 1, ((at << 20, 92_000 // 64),))) for at in range(16)]
    burst = Workload("burst", "", lambda *_: (iter([turn]) for turn in turns), False, 1)
    flights = simulate(burst, 1, "llm-d-agentic", replace(fleet(1, True), warm_up_share=0), 1).flights
    ttft_s = median(flight.ttft_s for flight in flights)
    return ["8 + 8 ranks, cold prompts of 92,000 tokens", 16, f"{ttft_s:.1f} / {COLD_TTFT_S}", "", "", ""]


def main() -> None:
    workload = with_their_pauses(workload_argument(__doc__))
    columns = ["pdsim / published", "Sessions", "TTFT p50 (s)", "p90", "Output tokens/s", "Cache hits"]
    print_table(columns, [*(compare(workload, *row) for row in PUBLISHED), cold_burst()])


if __name__ == "__main__":
    main()
