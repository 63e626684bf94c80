"""`pdproxy drain`: stops new requests to an endpoint, and can wait until it is safe to stop."""

import argparse
import math
import sys
import time
from contextlib import suppress
from typing import Any

from pdproxy.commands.admin_client import AdminClient, AdminError
from pdproxy.commands.text import note, show, show_json
from pdproxy.common.values import canonical_url
from pdproxy.common.words import plural

PURPOSE = "Send an endpoint no new requests, on every replica."
DETAILS = """The exit status is 0 when it is done, 1 when the endpoint is its role's last or the wait
timed out, and 2 when the proxy cannot be asked.

examples:
  pdproxy drain http://d1:8000 --wait && ssh d1 systemctl restart vllm
  pdproxy drain http://d1:8000 --undo"""

POLL_S = 0.5

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", type=_endpoint_name, metavar="URL", help="The endpoint, or URL@RANK for one rank."
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--wait", action="store_true", help="Return only when no request needs the endpoint.")
    either.add_argument("--undo", action="store_true", help="Put the endpoint back in service.")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="The longest wait. The default is 600.",
    )
    parser.add_argument("--force", action="store_true", help="Drain it even if it is the last of its role.")


def run(arguments: argparse.Namespace, admin: AdminClient) -> int:
    url = arguments.url
    warnings = [] if arguments.undo else _last_of_role(admin.get("admin/state"), url)
    result: Json = {"url": url, "draining": False, "shared": None, "idle": None, "warnings": warnings}
    for warning in warnings:
        note(f"Warning: {warning}")
    if warnings and not (arguments.force or _confirmed()):
        done, text = False, "Nothing was drained. Add --force to drain it anyway."
    else:
        result |= admin.post("admin/drain", {"url": url, "drain": not arguments.undo})
        if not result["shared"]:
            note("Warning: Redis does not answer. Other replicas learn of this change when it is back.")
        done, text = _outcome(arguments, admin, result)
    if arguments.json:
        show_json(result | {"message": text})
    else:
        show([text])
    return 0 if done else 1


def _outcome(arguments: argparse.Namespace, admin: AdminClient, result: Json) -> tuple[bool, str]:
    url = result["url"]
    if arguments.undo and result["draining"]:
        return False, f"{url} is still drained, by the config file, by its pod's state or as a whole server."
    if arguments.undo:
        return True, f"{url} is no longer drained."
    if not arguments.wait:
        return True, f"{url} gets no new requests. Its open requests go on; --wait waits for them."
    obstacle = _wait(admin, url, arguments.timeout)
    result["idle"] = obstacle is None
    if obstacle:
        return False, f"{url} is not idle after {arguments.timeout:g} s: {obstacle}. It stays drained."
    if silent := admin.activity()["coverage"]["silent"]:
        note(f"Warning: {', '.join(silent)} is silent. If it still runs, it may not know of the drain.")
    return True, f"{url} is idle, and can be stopped."


def _last_of_role(state: Json, url: str) -> list[str]:
    usable = [each for each in state["endpoints"] if each["healthy"] and not each["draining"]]
    losing = {(each["pool"], each["role"]) for each in usable if _is_named(each["url"], url)}
    keeping = {(each["pool"], each["role"]) for each in usable if not _is_named(each["url"], url)}
    return [
        f'{url} is the last usable {role} endpoint of pool "{pool}". Without it, '
        + ("decode computes the prompts, or requests fail." if role == "prefill" else "requests fail.")
        for pool, role in sorted(losing - keeping)
    ]


def _confirmed() -> bool:
    if not sys.stdin.isatty():
        return False
    note("Drain it anyway? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _wait(admin: AdminClient, url: str, timeout_s: float) -> str | None:
    """What still stood in the way when the time ran out, or None once the endpoint is idle.

    It must be idle twice in a row, since a request can be on its way from one booking to the next.
    """
    deadline, previous = time.monotonic() + timeout_s, "no look yet"
    while (obstacle := _obstacle(admin, url)) or previous:
        if obstacle and time.monotonic() >= deadline:
            return obstacle
        if obstacle and obstacle != previous:
            note(f"Waiting: {obstacle}.")
        previous = obstacle
        time.sleep(POLL_S)
    return None


def _obstacle(admin: AdminClient, url: str) -> str:
    activity, state = admin.activity(), admin.get("admin/state")
    endpoints = [each for each in state["endpoints"] if _is_named(each["url"], url)]
    if not all(each["draining"] for each in endpoints):
        raise AdminError(f"somebody has put {url} back in service.")
    if state["ledger"]["degraded"]:
        return "Redis does not answer, so the other replicas' requests are unknown"
    names = {each["url"] for each in endpoints}
    heard = [each for each in activity["replicas"] if each["silent_s"] is None]
    if late := [each["name"] for each in heard if not names <= set(each["draining_endpoints"])]:
        return f"{', '.join(late)} has not confirmed the drain"
    if len(heard) < state["ledger"]["replicas"]:
        return f"{', '.join(activity['coverage']['silent']) or 'a replica'} has not confirmed the drain"
    if booked := sum(each["inflight_requests"] for each in endpoints):
        return f"it has {plural(booked, 'open request')}"
    # A prefill's booking ends with its answer, but decode has the KV for certain only at its first token.
    found = admin.get("admin/requests", q=url, open="1")
    done = sum(each["prefill"] not in names or each["ttft_s"] is not None for each in found["requests"])
    if pulling := found["matches"] - done:  # Only the newest are listed.
        return f"{plural(pulling, 'request')} may still need its KV cache"
    return ""


def _is_named(endpoint: str, url: str) -> bool:
    return url in (endpoint, endpoint.rpartition("@")[0])


def _endpoint_name(text: str) -> str:
    url, at, rank = text.strip().rpartition("@")
    try:
        return f"{canonical_url(url)}@{rank}" if at and rank.isdecimal() else canonical_url(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"`{text}` is not a number of seconds")
