"""The `pdsim` command: finds the subcommand's module and runs it."""

import argparse
import importlib
import sys

# Each module has `add_arguments(parser)` and `main(args) -> int`. Only the chosen one is imported.
COMMANDS = {
    "engine": ("pdsim.engine.command", "serve a simulated vLLM or SGLang engine"),
    "demo": ("pdsim.demo", "start simulated engines and pdproxy, and play a few sessions"),
    "run": ("pdsim.run", "compare routing policies in a discrete-event simulation"),
    "plan": ("pdsim.plan", "size the prefill and decode pools for a workload"),
    "predict": (
        "pdsim.predict",
        "say what pdproxy would do with traffic recorded in front of another router",
    ),
    "replay": ("pdsim.replay.command", "play a workload over HTTP against any router"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="pdsim", description="Simulated engines and traffic for pdproxy.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(main=module.main)
    args = parser.parse_args(argv)
    try:
        return int(args.main(args))
    except KeyboardInterrupt:
        return 130
