"""The command line of `pdsim predict`."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pdproxy.billing.trace import Entry
from pdsim.arguments import at_least, positive
from pdsim.model.report import can_plot
from pdsim.model.rivals import RIVALS
from pdsim.model.scenario import Scenario
from pdsim.model.simulation import PDPROXY
from pdsim.plan.profiles import PlanError
from pdsim.plan.search import Layout, Roles, read_roles
from pdsim.plan.traffic import busiest, recording
from pdsim.predict.calibration import USUAL_POLICIES, Calibration, Model, distance
from pdsim.predict.playback import Playback
from pdsim.predict.report import Report
from pdsim.workloads import WorkloadError

_FEWEST_STREAMS = 30
_MOST_FITTED = 3000
"""A fit takes some hundred runs, so it gets only the last requests. It is then checked against them all."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Scenario()
    add("trace", metavar="RECORDING", help="a file written by `pdproxy serve --record`")
    add("--out", type=Path, default=Path("prediction"), metavar="FOLDER", help="default prediction")
    add("--model", help="which model's requests to take, if there are several")
    add("--minutes", type=positive, default=30, help="play the busiest stretch of this length; default 30")
    add = parser.add_argument_group("the fleet that served it").add_argument
    add("--prefills", type=int, metavar="N", help="0 if it is unsplit; by default, as the router listed them")
    add("--decodes", type=int, metavar="N", help="decode or unsplit servers; count each data-parallel rank")
    add("--engine", type=str.lower, choices=("vllm", "sglang"), default="vllm")
    add("--policy", choices=(PDPROXY, *RIVALS), help="the router's; by default, the one that fits best")
    add(
        "--kv-tokens",
        type=at_least(1024),
        metavar="N",
        help="what one server can cache; by default it is fitted",
    )
    add(
        "--decode-kv-tokens",
        type=at_least(1024),
        metavar="N",
        help="the same for a decode server, if that differs",
    )
    add("--profile", type=Path, nargs="+", metavar="FILE", help="PREFILL [DECODE], in place of a fit")
    add = parser.add_argument_group("as for `pdproxy serve`").add_argument
    add("--ttft-target", type=positive, default=usual.ttft_target_s, metavar="SECONDS")
    add("--tpot-target", type=positive, default=usual.tpot_target_s, metavar="SECONDS")
    add("--disaggregate", choices=("always", "auto"), default="auto")


def main(args: argparse.Namespace) -> int:
    """1 means that the model does not reproduce the recording, and 2 that the input is wrong."""
    try:
        report = _predict(args)
        print("\n".join(report.lines()))
        if not args.profile:
            _write_profiles(report, args.out)
        _write_report(report, args.out)
    except (PlanError, WorkloadError, OSError) as error:
        print(f"pdsim predict: {error}", file=sys.stderr)
        return 2
    return 0 if report.is_sound else 1


def _predict(args: argparse.Namespace) -> Report:
    playback = Playback(_entries(args))
    args.out.mkdir(parents=True, exist_ok=True)
    ours = Scenario(
        ttft_target_s=args.ttft_target, tpot_target_s=args.tpot_target, disaggregate=args.disaggregate
    )
    ours = replace(ours, answer_alike=False)  # No recording shows that prefill servers could answer too.
    theirs = replace(ours, disaggregate="always")
    was_ours = playback.entries[0].old_router is None
    policies = [args.policy] if args.policy else [PDPROXY] if was_ours else USUAL_POLICIES
    todays = ours if policies[0] == PDPROXY else theirs
    prefills, decodes = _servers(args, playback.entries)
    if args.profile:
        prefill, decode = read_roles(args.profile)
        layout = Layout(Roles(prefill if prefills else None, decode), prefills, decodes)
        models = [Model(layout, policy) for policy in policies]
    else:
        reported = min((each.kv_tokens for each in playback.entries if each.kv_tokens), default=None)
        given = {"engine": args.engine, "kv_tokens": args.kv_tokens or reported}
        known = {name: value for name, value in given.items() if value}
        streams = [at for at, each in enumerate(playback.entries) if each.ttft_s]
        fitted_to = Playback(
            playback.entries[min(streams[-_FEWEST_STREAMS], max(0, len(playback.entries) - _MOST_FITTED)) :]
        )
        calibration = Calibration(fitted_to, todays, (prefills, decodes), known, args.decode_kv_tokens)
        models = list(map(calibration.fit, policies))
    reports = [Report(playback, model, model.play(playback, todays)) for model in models]
    report, *others = sorted(
        reports, key=lambda each: (not each.is_sound, distance(playback, each.reproduced))
    )
    if report.is_sound:
        for policy in (PDPROXY, *RIVALS):
            report.predicted[policy] = report.model.play(
                playback, ours if policy == PDPROXY else theirs, policy
            )
        report.alternatives = {
            each.model.policy: each.model.play(playback, ours, PDPROXY) for each in others if each.is_sound
        }
    return report


def _entries(args: argparse.Namespace) -> list[Entry]:
    """Of a recording that has both sides of a comparison, the old router's."""
    entries = recording(args.trace, args.model)
    entries = busiest([each for each in entries if each.old_router is not None] or entries, 60 * args.minutes)
    if (streams := sum(bool(each.ttft_s) for each in entries)) < _FEWEST_STREAMS:
        raise PlanError(
            f"it takes {_FEWEST_STREAMS} streams, since only they show a first token, and there are {streams}"
        )
    return entries


def _servers(args: argparse.Namespace, entries: Sequence[Entry]) -> tuple[int, int]:
    listed = Counter(entries[len(entries) // 2].old_router)
    on_prefill = {each.prefill for each in entries} - {None}
    prefills = listed["prefill"] or len(on_prefill)
    decodes = (
        listed["decode"] or listed["unsplit"] or len({each.decode for each in entries} - on_prefill - {None})
    )
    if not decodes and None in (args.prefills, args.decodes):
        raise PlanError("the router did not list its servers: give --prefills (0 if unsplit) and --decodes")
    prefills = prefills if args.prefills is None else args.prefills
    decodes = decodes if args.decodes is None else args.decodes
    if not (0 <= prefills <= 4096 and 1 <= decodes <= 4096):
        raise PlanError("--prefills is from 0 to 4096, and --decodes from 1 to 4096")
    return prefills, decodes


def _write_profiles(report: Report, folder: Path) -> None:
    """A profile that does not reproduce the recording is not left lying about, to be planned with."""
    for role, profile in report.model.layout.roles._asdict().items():
        if profile and report.is_sound:
            (folder / f"fitted-{role}.yaml").write_text(profile.to_yaml(), encoding="utf-8")
        else:
            (folder / f"fitted-{role}.yaml").unlink(missing_ok=True)


def _write_report(report: Report, folder: Path) -> None:
    (folder / "report.txt").write_text("\n".join(report.lines()) + "\n", encoding="utf-8")
    (folder / "report.json").write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
    if can_plot():
        from pdsim.predict.plots import draw

        draw(report, folder / "report.png")
        print(f"\nThe report and its plots are in {folder}.", file=sys.stderr)
    else:
        print(f"\nThe report is in {folder}. For its plots: pip install matplotlib", file=sys.stderr)
