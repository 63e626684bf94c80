"""Compares the usage file with what each client asked for and got."""

import json
from collections import defaultdict
from decimal import Decimal

from pdproxy.flow import counting
from tests.combinations.answers import Counts

PRICES = {"input": "1.00", "cached_input": "0.10", "output": "4.00"}
_ESTIMATE_SLACK = 0.15
"""How far a count may be off, as a share of the prompt, where no engine could report it."""
_RECORDED_WITHIN_S = counting.TIMEOUT_S + 1
_TOOL_CALL_TOKENS = 12
"""A simulated engine does not count the JSON round tool arguments, but an estimate from the text does."""


def misbilled(results, usage_file):
    """Each result whose bill is wrong, with a sentence that says how."""
    records = defaultdict(list)
    for record in map(json.loads, usage_file.read_text().splitlines()):
        records[record["request_id"]].append(record)
    problems = ((result, problem_with(result, records[result.id])) for result in results)
    return [
        (each, f"{problem}: {records[each.id]} for {each.right}") for each, problem in problems if problem
    ]


def problem_with(result, records):
    if len(records) > 1:
        return "was billed twice"
    if not records:
        is_due = result.verdict == "ok" or (result.seen_tokens and not _was_open_at_a_kill(result))
        return "was not billed" if is_due else None
    record = records[0]
    billed = Counts(record["input_tokens"], record["cached_tokens"], record["output_tokens"])
    if record["tenant"] != result.tenant or Decimal(record["cost"]) != _cost(billed):
        return "has the wrong tenant or cost"
    if result.verdict in ("failed", "poisoned", "over_its_limit"):
        return "got nothing, and was billed" if any(billed) else None
    return _problem_with_counts(result, billed, record["estimated"])


def _was_open_at_a_kill(result):
    """A killed replica has no record of those. After a hang-up, it may still have been counting tokens."""
    if result.verdict == "hung_up":
        return result.replica.killed_at < result.ended_at + _RECORDED_WITHIN_S
    return result.verdict == "on_killed_replica"


def _problem_with_counts(result, billed, estimated):
    right = result.right
    prompt_slack, output_slack = (_ESTIMATE_SLACK * right.prompt, _TOOL_CALL_TOKENS) if estimated else (0, 0)
    if billed.cached > right.cached + _ESTIMATE_SLACK * right.prompt * (right.cached > right.prompt / 2):
        return "has a cache hit that only its own attempts can have given it"
    if result.verdict == "ok" and not estimated and billed.cached < result.least_cached:
        return f"was not given its cache hit of {result.least_cached}"
    if billed.prompt > right.prompt + prompt_slack or billed.output > right.output + output_slack:
        return "was billed too much"
    least_output = right.output - output_slack if result.verdict == "ok" else result.seen_tokens
    got_something = result.verdict == "ok" or result.seen_tokens
    if got_something and (billed.prompt < right.prompt - prompt_slack or billed.output < least_output):
        return "was billed too little"
    if result.verdict == "ok" and result.told and not estimated and result.told != billed:
        return f"was told {result.told}"
    return None


def _cost(counts):
    fresh, cached, output = (Decimal(PRICES[name]) for name in ("input", "cached_input", "output"))
    return ((counts.prompt - counts.cached) * fresh + counts.cached * cached + counts.output * output) / 10**6
