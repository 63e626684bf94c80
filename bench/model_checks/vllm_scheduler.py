"""Plays the same requests through one modelled rank and through vLLM's own Scheduler class."""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.model_checks.common import arrivals, workload_argument
from bench.tables import print_table
from pdsim.model.clock import Clock
from pdsim.model.engine import Server
from pdsim.model.fleets import FLEETS
from pdsim.model.flight import Flight
from pdsim.model.prefill import Prompt
from pdsim.model.simulation import quantile
from tests.real_engines import install

CASES = {
    "Steps of 8,192; 686,000 tokens of KV": ("tiered", 10),
    "Steps of 4,096; 261,000 tokens of KV": ("wide-ep-gpu-only", 4),
    "The same, at most 1,024 a prompt": ("store", 4),
}
"""Whose prefill rank is played, on its GPU cache alone, and with how many conversations."""


def one_rank(fleet):
    rank = replace(FLEETS[fleet].prefills[0], ranks=1, host_tokens=0)
    # vLLM's scheduler is driven one step at a time here.
    return replace(FLEETS[fleet], prefills=(rank,), engine="vllm", store_tokens=0, overlap=False)


def play_model(scenario, requests) -> dict:
    clock, steps, done_at = Clock(), [], [0.0] * len(requests)
    (rank,) = Server("p", scenario.prefills[0], scenario, clock).ranks
    plan_step = rank.queue.plan_step

    def counted_step():
        step = plan_step()
        steps.append(step.tokens if step else 0)
        return step

    rank.queue.plan_step = counted_step
    flights = [Flight(request, at_s) for at_s, request in requests]
    for number, flight in enumerate(flights):
        tokens = flight.request.input_tokens
        prompt = Prompt(flight, tokens, lambda _, at=number: done_at.__setitem__(at, clock.now), tokens)
        clock.after(flight.arrived_at, rank.compute, prompt)
    clock.run_until(10**6)
    computed = [flight.computed_tokens for flight in flights]
    return {"steps": steps, "computed": computed, "done_at": done_at}


def play_vllm(cases) -> list[dict]:
    described = [
        {
            "batch_tokens": scenario.batch_tokens,
            "long_prefill_tokens": scenario.long_prefill_tokens,
            "kv_tokens": scenario.prefills[0].kv_tokens,
            "step_s": scenario.prefills[0].step_s,
            "tokens_per_s": scenario.prefills[0].prefill_tokens_per_s,
            "requests": [(at_s, request.input_tokens, request.runs) for at_s, request in requests],
        }
        for scenario, requests in cases
    ]
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "cases.json"), Path(folder, "results.json")
        given.write_text(json.dumps(described))
        command = [install.vllm() / "bin/python", Path(__file__).with_name("vllm_steps.py"), install.model()]
        offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
        subprocess.run([*command, given, results], check=True, env=os.environ | offline)
        return json.loads(results.read_text())


def compare(label, requests, ours, theirs) -> list:
    def figures(run):
        hits = 1 - sum(run["computed"]) / sum(request.input_tokens for _, request in requests)
        times = sorted(done - at_s for done, (at_s, _) in zip(run["done_at"], requests, strict=True))
        steps = sum(map(bool, run["steps"]))
        return f"{steps:,}", f"{hits:.1%}", f"{quantile(times, 0.5):.2f}", f"{quantile(times, 0.9):.1f}"

    same = sum(
        abs(one - other) <= 64 for one, other in zip(ours["computed"], theirs["computed"], strict=True)
    )
    pairs = (" / ".join(pair) for pair in zip(figures(ours), figures(theirs), strict=True))
    return [label, len(requests), *pairs, f"{same / len(requests):.1%}", f"0 / {theirs['preempted']}"]


def main() -> None:
    workload = workload_argument(__doc__)
    cases = [(one_rank(fleet), arrivals(workload, load, one_rank(fleet))) for fleet, load in CASES.values()]
    rows = [
        compare(label, requests, play_model(scenario, requests), theirs)
        for label, (scenario, requests), theirs in zip(CASES, cases, play_vllm(cases), strict=True)
    ]
    columns = ["Requests", "Steps", "Cache hits", "Prefill time p50 (s)", "p90", "Same hit, within a block"]
    print_table([f"pdsim / vLLM {install.VLLM_VERSION}", *columns, "Preemptions"], rows)


if __name__ == "__main__":
    main()
