"""Keep real engine servers running between test runs: `python -m tests.real_engines up|down|list`."""

import argparse

from tests.real_engines import servers
from tests.real_engines.launches import LAUNCHES

parser = argparse.ArgumentParser(prog="python -m tests.real_engines")
parser.add_argument("action", choices=["up", "down", "list"])
parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(LAUNCHES)}")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(LAUNCHES):
    parser.error(f"no server is called {', '.join(sorted(unknown))}; choose from {', '.join(LAUNCHES)}")
if arguments.action == "up" and not arguments.names:
    parser.error(f"name the servers to start: {', '.join(LAUNCHES)}")
names = arguments.names or list(LAUNCHES)

if arguments.action == "up":
    servers.start(*names)
if arguments.action == "down":
    servers.stop(*names)
for server in filter(None, map(servers.find, names)):
    print(f"{server.name:24} {server.url}  transfer port {server.ports['transfer']}  log {server.log}")
