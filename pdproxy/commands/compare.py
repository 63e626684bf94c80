"""`pdproxy compare`: the old router and the pools side by side, and the share that each gets."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pdproxy.commands.admin_client import AdminClient, AdminError
from pdproxy.commands.text import count, duration, note, percent, show, show_json
from pdproxy.common.table import table

PURPOSE = "Compare the old router with pdproxy's pools, or a pool's groups with each other."
DETAILS = """Given a percentage, it sends that share of the sessions to the pools, on all replicas.
`pdproxy compare 0` gives them all back to the old router. The exit status is 1 when
Redis could not tell the other replicas, and 2 when the proxy cannot be asked or refuses."""

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("percent", nargs="?", type=_percent, metavar="PERCENT", help="From 0 to 100.")


def run(arguments: argparse.Namespace, admin: AdminClient) -> int:
    if arguments.percent is not None:
        return _set(arguments, admin)
    activity = admin.activity()
    if (comparison := activity["comparison"]) is None:
        raise AdminError("there is nothing to compare. Set old_router, or give a pool several groups.")
    if problem := activity["coverage"]["problem"]:
        note(f"Warning: {problem}")
    old_router = admin.get("admin/state")["old_router"]
    if arguments.json:
        show_json(comparison | {"old_router": old_router})
    else:
        show([*([_shares(old_router["pool_percent"])] if old_router else []), *lines(comparison)])
    return 0


def lines(comparison: Json) -> Iterator[str]:
    yield f"Side by side, over the last {duration(comparison['seconds'])}"
    figures = {
        "": lambda side: side["name"],
        "Version": lambda side: ", ".join(side["versions"]) or "-",
        "Servers": lambda side: count(side["servers"]),
        "Requests": lambda side: count(side["requests"]),
        "Answers a second, per server": lambda side: count(side["requests_per_server_s"]),
        "Output tokens a second, per server": lambda side: count(side["output_tokens_per_server_s"]),
        "Wait for the first output, mean": lambda side: duration(side["wait_mean_s"]),
        "First token, p90": lambda side: duration(side["ttft_s"]["p90"]),
        "Per token, p90": lambda side: duration(side["tpot_s"]["p90"]),
        "Cache hits": lambda side: percent(side["hit_ratio"]),
        "Failed": lambda side: count(sum(side["failures"].values())),
        "Failed attempts": lambda side: count(side["failed_attempts"]),
        "Client errors": lambda side: count(side["client_errors"]),
    }
    yield from table(
        [(name, *map(cell, comparison["sides"])) for name, cell in figures.items()], numbers_from=1
    )
    yield from comparison["notes"]


def _set(arguments: argparse.Namespace, admin: AdminClient) -> int:
    answer = admin.post("admin/pool_percent", {"percent": arguments.percent})
    if arguments.json:
        show_json(answer)
    else:
        show([_shares(answer["percent"])])
    if not answer["shared"]:
        note("Redis does not answer, so only this replica knows. Run this on each of the others too.")
    return int(not answer["shared"])


def _shares(pool_percent: float) -> str:
    return (
        f"pdproxy's pools get {pool_percent:g}% of the sessions, and the old router {100 - pool_percent:g}%."
    )


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    raise argparse.ArgumentTypeError(f"`{text}` is not a number from 0 to 100")
