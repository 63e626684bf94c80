"""The `pdproxy` command."""

import argparse
import sys
from collections.abc import Sequence

from pdproxy import __version__, flags
from pdproxy.config import ConfigError
from pdproxy.process import serve


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pdproxy", description="A proxy for split prefill and decode engines."
    )
    parser.add_argument("--version", action="version", version=f"pdproxy {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    serving = commands.add_parser(
        "serve",
        help="Run the proxy.",
        usage="pdproxy serve (--prefill URL --decode URL | --config FILE) [options]",
        description="Flags beat PDPROXY_* variables, which beat the file.",
        allow_abbrev=False,
    )
    flags.add_flags(serving)
    arguments = parser.parse_args(argv)
    try:
        return serve(flags.read_flags(arguments))
    except ConfigError as error:
        print(f"pdproxy: {error}", file=sys.stderr)
        return 2
