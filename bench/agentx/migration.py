"""Moves AgentX's traffic from the real vllm-router to pdproxy, and says how close the prediction came."""

import argparse
import asyncio
import json
import shutil
import sys
from functools import partial
from pathlib import Path

from bench import rivals
from bench.agentx import load, migration_step, servers
from bench.agentx.fleets import FLEETS
from bench.agentx.run import Run
from pdproxy.commands.text import duration, percent
from pdproxy.common.table import table
from pdsim import cli
from pdsim.launch import LaunchError
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY
from pdsim.plan.profiles import PlanError, read_profile
from pdsim.plan.search import Layout, Roles
from pdsim.plan.traffic import recorded_entries
from pdsim.predict.calibration import Model
from pdsim.predict.playback import Playback, as_recorded, figures
from tests.real_engines import install

STEPS = ("watch", "predict", "compare", "cut-over", "report")
TIMES = {
    "ttft_mean_s": "mean TTFT",
    "ttft_p50_s": "p50",
    "ttft_p90_s": "p90",
    "duration_mean_s": "mean request",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-migration", description=__doc__)
    add = parser.add_argument
    add("traces", type=Path, help="a folder of WEKA's traces")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="each keeps its results for the later ones")
    add("--fleet", choices=FLEETS, default="prefill-bound")
    add("--conversations", type=int, default=12, help="for each side")
    add("--duration", type=float, default=180, help="the seconds of each step, after its warm-up")
    add("--seed", type=int, default=1)
    add("--out", type=Path, default=Path("out/migration"))
    return parser.parse_args()


def serve(step: str, args: argparse.Namespace) -> None:
    folder = args.out.resolve() / step
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    conversations = args.conversations * (2 if step == "compare" else 1)
    run = Run(
        args.fleet, step, args.seed, conversations, args.duration, str(args.traces.resolve()), str(folder)
    )
    result = asyncio.run(run.in_namespaces(migration_step.__name__))
    (folder / "result.json").write_text(json.dumps(result))
    loads = " and ".join(f"{each['load_average']:.1f}" for each in result["at_edges"])
    print(f"{result['answered']} answered and {result['failed']} failed, at load averages of {loads}")
    if step == "compare":
        print(result["at_edges"][-1]["comparison"])


def predict(args: argparse.Namespace) -> None:
    """It is told nothing but the recording."""
    cli.main(["predict", str(args.out / "watch/trace.jsonl"), "--out", str(args.out / "predict")])


def report(args: argparse.Namespace) -> None:
    """The watch and the cut-over play the same conversations, so a prompt's length finds it in both."""
    folder, fleet = args.out / "predict", FLEETS[args.fleet]
    if not (args.out / "cut-over/result.json").exists():
        sys.exit("The cut-over has not been run to its end.")
    if not json.loads((folder / "report.json").read_text())["sound"]:
        sys.exit("Nothing was predicted.")
    watched, moved = (
        recorded_entries(str(args.out / step / "trace.jsonl"), None) for step in ("watch", "cut-over")
    )
    roles = Roles(*(read_profile(folder / f"fitted-{role}.yaml") for role in Roles._fields))
    model = Model(Layout(roles, len(fleet.prefills), len(fleet.decodes)), PDPROXY)
    runs = model.play(Playback(watched), Scenario(disaggregate="auto", answer_alike=False))
    later = {each.size_bytes: each for each in moved if each.outcome == "ok"}
    in_both = [at for at, each in enumerate(watched) if each.outcome == "ok" and each.size_bytes in later]
    # The warm-up's requests ask for one token.
    for title, chosen in (
        ("All", in_both),
        ("After the warm-up", [at for at in in_both if watched[at].output_tokens > 1]),
    ):
        found = {
            "vllm-router, measured": figures([as_recorded(watched[at]) for at in chosen]),
            "pdproxy, predicted": figures([run[at] for run in runs for at in chosen]),
            "pdproxy, measured": figures([as_recorded(later[watched[at].size_bytes]) for at in chosen]),
        }
        rows = [
            (name, *(duration(each[time]) for time in TIMES), percent(each["cache_hits"]))
            for name, each in found.items()
        ]
        print(f"{title}: {len(chosen)} requests that both runs answered, of {len(watched)} and {len(moved)}")
        print("\n".join(table([("", *TIMES.values(), "hits"), *rows], numbers_from=1)))


def main() -> None:
    args = parse_arguments()
    # The steps have no network, so everything is installed first.
    install.vllm(), servers.model(), servers.fastokens(), load.aiperf(), rivals.installed("vllm-router")
    try:
        for step in args.steps:
            print(f"== {step}", flush=True)
            {"predict": predict, "report": report}.get(step, partial(serve, step))(args)
    except (LaunchError, PlanError, FileNotFoundError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
