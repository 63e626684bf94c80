"""`pdproxy explain`: where a request went, why, and where its time was spent."""

import argparse
from collections.abc import Iterator
from typing import Any

from pdproxy.commands.admin_client import AdminClient, AdminError
from pdproxy.commands.text import count, duration, note, show, show_json
from pdproxy.common.table import table
from pdproxy.common.words import plural

PURPOSE = "Show what happened to a request, whichever replica served it."
DETAILS = """It finds open requests too. Given a session's name, it lists that session's requests.
The exit status is 1 when nothing is found, and 2 when the proxy cannot be asked."""

_EXPLAINED = 5
"""Clients choose ids and may repeat them. More requests than this are listed, one on each line."""

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="REQUEST_ID", help="The answer's x-request-id, or a session's name.")


def run(arguments: argparse.Namespace, admin: AdminClient) -> int:
    if not (text := arguments.id.strip()):
        raise AdminError("the request id is empty.")
    by_id = admin.get("admin/requests", id=text)
    found = by_id if by_id["requests"] else admin.get("admin/requests", session=text)
    requests = found["requests"]
    if problem := found["coverage"]["problem"]:
        note(f"Warning: {problem}")
    if arguments.json:
        show_json(found)
    elif found is by_id and len(requests) <= _EXPLAINED:
        show([line for request in requests for line in ("", *_explanation(request))][1:])
    elif requests:
        show(_list(requests, found["matches"]))
    if not requests:
        note(_not_found(text, found))
    return 0 if requests else 1


def _not_found(text: str, found: Json) -> str:
    seconds = found["complete_for_s"]
    span = "" if seconds is None else f", which include all of the last {duration(seconds)}"
    return (
        f'No request has the whole id or session name "{text}". The fleet remembers '
        f"{plural(found['searched'], 'request')}{span}. Older ones are in the log."
    )


def _list(requests: list[Json], matches: int) -> Iterator[str]:
    yield (
        f"The newest {len(requests)} of {matches:,} requests:" if matches > len(requests) else "Newest first:"
    )
    heading = (
        "REQUEST",
        "AGO",
        "OUTCOME",
        "PREFILL",
        "DECODE",
        "PROMPT",
        "CACHED",
        "FIRST TOKEN",
        "WHY THERE",
    )
    rows = [
        (
            *(each["request_id"], duration(each["age_s"]), _outcome(each), each["prefill"] or "-"),
            *(each["decode"] or "-", count(each["prompt_tokens"]), count(each["cached_tokens"])),
            *(duration(each["ttft_s"]), each["why"]),
        )
        for each in requests
    ]
    yield from table([heading, *rows])


def _outcome(request: Json) -> str:
    return f"{request['status'] or ''} {request['outcome']}".strip()


def _explanation(request: Json) -> Iterator[str]:
    took = duration(request["duration_s"])
    when = f"for {took}" if request["open"] else f"in {took}, {duration(request['age_s'])} ago"
    yield f"Request {request['request_id']}: {_outcome(request)} {when}"
    tokens = (f"{kind} {count(request[f'{kind}_tokens'])}" for kind in ("prompt", "cached", "output"))
    facts = {
        "Replica": request["replica"],
        "Path": f"{request['method']} {request['path']}" + (", streamed" if request["stream"] else ""),
        "Model": request["model"] or request["unlisted_model"],
        "Pool": request["pool"],
        "Group": request["group"],
        "Version": request["version"],
        "Client": request["client"],
        "Tenant": request["tenant"],
        "Key id": request["key_id"],
        "Session": request["session"],
        "From region": request["from_region"],
        "Trace": request["trace_id"],
        "Tokens": ", ".join(tokens) + (" (estimated)" if request["usage_is_estimate"] else ""),
        "Not cached": request["why_missed"],
        "Billed as cached": request["billed_cached_tokens"] != request["cached_tokens"]
        and count(request["billed_cached_tokens"]),
        "First token": request["ttft_s"] and duration(request["ttft_s"]),
        "Per token": request["tpot_s"] and duration(request["tpot_s"]),
        "Resumed by": ", ".join(request["resumes"]),
        "Not resumed": request["not_resumed"],
        "Client was told": request["error_message"],
        "Anomalies": ", ".join(request["anomalies"]),
    }
    yield from table([(name, value) for name, value in facts.items() if value])
    for number, attempt in enumerate(request["attempts"], 1):
        yield ""
        yield from _attempt(number, attempt)
    if not request["attempts"]:
        yield ""
        waiting = "It is waiting in the proxy's queue." if request["pool"] else "Its body is being read."
        yield waiting if request["open"] else "It reached no engine."


def _attempt(number: int, attempt: Json) -> Iterator[str]:
    began = duration(attempt["began_s"])
    yield f"Attempt {number} ({attempt['purpose']}), from {began}: {attempt['what_happened']}"
    cached = f"{count(attempt['cached_tokens'])}; routing expected {count(attempt['expected_cached_tokens'])}"
    facts = {
        "Region": attempt["region"],
        "Prefill": attempt["prefill"],
        "Decode": attempt["decode"],
        "Running": " ".join(filter(None, (attempt["group"], attempt["version"]))),
        "Why there": attempt["why"],
        "Cached tokens": attempt["why"] and cached,
        "Phases": ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in attempt["phases_s"].items()),
    }
    yield from table([(name, value) for name, value in facts.items() if value])
