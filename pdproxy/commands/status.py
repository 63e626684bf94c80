"""`pdproxy status`: the status page, for a terminal."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pdproxy.commands import compare
from pdproxy.commands.admin_client import AdminClient
from pdproxy.commands.text import count, duration, percent, show, show_json
from pdproxy.common.table import table
from pdproxy.common.words import plural

PURPOSE = "Show the fleet's health, traffic and endpoints."
DETAILS = "The exit status is 1 when the headline is red, and 2 when the proxy cannot be asked."

_FROM_ACTIVITY = (
    "headline",
    "since_s",
    "problems",
    "coverage",
    "summary",
    "replicas",
    "open_requests",
    "comparison",
)
_FROM_STATE = ("queued_requests", "endpoints", "ledger", "regions")
_LEVELS = {"bad": "error", "warn": "warning"}

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace, admin: AdminClient) -> int:
    activity, state = admin.activity(), admin.get("admin/state")
    status = {name: activity[name] for name in _FROM_ACTIVITY} | {name: state[name] for name in _FROM_STATE}
    status["pools"] = [pool | {"summary": activity["pools"].get(pool["name"])} for pool in state["pools"]]
    if arguments.json:
        show_json(status)
    else:
        show(_lines(status))
    return int(status["headline"]["level"] == "bad")


def _lines(status: Json) -> Iterator[str]:
    summary, ledger = status["summary"], status["ledger"]
    store = f"Redis {ledger['state']}" if ledger["backend"] == "redis" else "ledger in memory"
    replicas = plural(status["coverage"]["replicas"], "replica")
    yield f"{status['headline']['text']} ({replicas}, {store}){_since(status['since_s'])}"
    yield from (f"  {_LEVELS[problem['level']]}: {problem['text']}" for problem in status["problems"])
    yield ""
    yield (
        f"Now: {count(summary['requests_per_s'])} requests and {count(summary['output_tokens_per_s'])} "
        f"output tokens a second, {status['open_requests']:,} open, {status['queued_requests']:,} queued"
    )
    for tenant, misses in summary["misses"].items():
        causes = ", ".join(
            f"{cause.replace('_', ' ')} {tokens:,}" for cause, tokens in Counter(misses).most_common()
        )
        yield f"Tokens not cached{tenant and f' for {tenant}'}, last 5 minutes: {causes}"
    if status["comparison"]:
        yield ""
        yield from compare.lines(status["comparison"])
    for pool in status["pools"]:
        yield ""
        yield from _pool(pool, [each for each in status["endpoints"] if each["pool"] == pool["name"]])
    if len(status["replicas"]) > 1:
        yield ""
        yield "Replicas"
        yield from table([("NAME", "READY", "OPEN", "VERSION", "UPTIME"), *map(_replica, status["replicas"])])


def _since(since_s: float | None) -> str:
    if since_s is None:
        return ""
    return f", since {time.strftime('%H:%M:%S', time.localtime(time.time() - since_s))}"


def _pool(pool: Json, endpoints: list[Json]) -> Iterator[str]:
    yield f"Pool {pool['name']} ({pool['engine']}): {', '.join(pool['models']) or 'no models yet'}"
    facts = [("Last 5 minutes", "no requests")]
    if summary := pool["summary"]:
        errors = f"{sum(summary['failures'].values()):,} failed, {summary['client_errors']:,} client errors"
        facts = [
            ("Last 5 minutes", f"{plural(summary['requests'], 'request')}, {errors}"),
            ("First token", _latency(summary["ttft_s"], pool["ttft_target_s"])),
            ("Per token", _latency(summary["tpot_s"], pool["tpot_target_s"])),
            ("Cache hits", percent(summary["hit_ratio"])),
        ]
    saturation = ", ".join(f"{role} {percent(ratio)}" for role, ratio in pool["saturation"].items())
    yield from table(
        [
            *facts,
            ("Saturation", saturation or "no endpoints"),
            *_ratio(pool, endpoints),
            *_beliefs(pool["routing"], endpoints),
        ]
    )
    yield ""
    heading = ("ENDPOINT", "ROLE", "STATE", "REQUESTS", "QUEUED", "TOKENS", "CAPACITY", "RUNS", "")
    yield from table([heading, *map(_endpoint, endpoints)])


def _ratio(pool: Json, endpoints: list[Json]) -> Iterator[tuple[str, str]]:
    for role in ("prefill", "decode"):
        if lent := sum(each["lent_requests"] for each in endpoints if each["role"] == role):
            yield "Lent", f"{role} does the other role's work for {plural(lent, 'request')}"
    if advice := pool["change_role"]:
        yield (
            "Ratio",
            f"{advice['to']} is full; make {', '.join(advice['endpoints'])} a {advice['to']} server",
        )


def _beliefs(routing: Json, endpoints: list[Json]) -> Iterator[tuple[str, str]]:
    source = f" ({routing['scheduling_source']})" if routing["scheduling_source"] else ""
    yield "Scheduling", routing["scheduling"].replace("_", " ") + source
    tiers = list(dict.fromkeys(tier["name"] for each in endpoints for tier in each["tiers"] or ()))
    yield "Cache tiers", ", ".join(tiers + ["shared store"] * routing["shared_store"]) or "unknown"
    live, capacity = count(routing["working_set_tokens"]), count(routing["cache_capacity_tokens"])
    waiting = f"{routing['waiting_conversations']:,} waiting for cache room"
    yield "Conversations", f"{waiting}; live tokens {live}, cache capacity {capacity}"


def _latency(seconds: Json, target_s: float) -> str:
    if seconds["p50"] is None:
        return "unknown, since only streams show it"
    return ", ".join(f"{name} {duration(each)}" for name, each in (*seconds.items(), ("target", target_s)))


def _endpoint(endpoint: Json) -> tuple[str, ...]:
    state = endpoint["state"] + (", draining" if endpoint["draining"] else "")
    figures = ("inflight_requests", "queued_requests", "inflight_tokens", "capacity_tokens")
    return (
        endpoint["url"],
        endpoint["role"],
        state,
        *(count(endpoint[name]) for name in figures),
        " ".join(filter(None, (endpoint["group"], endpoint["version"]))) or "-",
        endpoint["problem"] or "",
    )


def _replica(replica: Json) -> tuple[str, ...]:
    ready = "silent" if replica["silent_s"] else "yes" if replica["ready"] else "no"
    return (
        replica["name"],
        ready,
        count(replica["open_requests"]),
        replica["version"],
        duration(replica["uptime_s"]),
    )
