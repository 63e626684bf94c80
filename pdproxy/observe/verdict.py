"""The headline and the list of problems that the status page and `pdproxy status` both show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from msgspec import Struct

from pdproxy.observe.reports import Replica
from pdproxy.observe.tally import Tally

BAD, WARN, GOOD = "bad", "warn", "good"
FAILING_SHARE = 0.02
"""The headline is red from this share of failed requests. The alert PdproxyErrors uses the same share."""
_ENOUGH_TO_JUDGE_CLIENTS = 5
_LISTED = 5

State = dict[str, Any]


class Coverage(Struct):
    """How much of the fleet an answer covers. Each worker counts as a replica."""

    complete: bool
    replicas: int
    silent: Sequence[str]
    """The replicas that have stopped reporting, without having shut down."""
    problem: str | None

    @classmethod
    def of(cls, replicas: Sequence[Replica], in_ledger: int, redis_away: bool) -> Self:
        silent = [each for each in replicas if each.silent_s is not None]
        heard, expected, problem = len(replicas) - len(silent), max(len(replicas), in_ledger), None
        if redis_away:
            problem = "Redis does not answer, so new traffic and requests are shown for only this replica."
        elif heard < expected:
            who = "The others are starting or stopping, or run another version"
            if silent:
                names = _some([f"{each.name} for {each.silent_s:.0f} s" for each in silent])
                who = f"Nothing has come from {names}. A silent replica has died, hung or lost Redis"
            problem = f"New traffic and requests are shown for only {heard} of {expected} replicas. {who}."
        return cls(problem is None, heard, [each.name for each in silent], problem)


class _Problem(NamedTuple):
    level: str
    headline: str
    text: str


def verdict(state: State, replicas: Sequence[Replica], coverage: Coverage, lately: Tally) -> dict[str, Any]:
    """The worst problem gives the headline. Of equally bad ones, the first below does."""
    problems = [
        *_of_requests(lately),
        *(problem for pool in state["pools"] for problem in _of_pool(pool, state["endpoints"])),
        *_of_replicas(state, replicas),
        *_of_surroundings(state, coverage),
    ]
    problems.sort(key=lambda problem: problem.level != BAD)
    level, headline, _ = problems[0] if problems else (GOOD, "Ready", "")
    return {
        "headline": {"level": level, "text": headline},
        "problems": [{"level": problem.level, "text": problem.text} for problem in problems],
    }


def _of_requests(lately: Tally) -> Iterator[_Problem]:
    of_all = f"of the last {lately.requests:,} requests"
    if lately.failed:
        causes = _some(
            [f"{outcome} ({count:,})" for outcome, count in Counter(lately.failures).most_common()]
        )
        text = f"{lately.failed:,} {of_all} failed: {causes}."
        if lately.failed >= FAILING_SHARE * lately.requests:
            yield _Problem(BAD, "Requests are failing", text)
        else:
            yield _Problem(WARN, "A few requests failed", text)
    most = max(_ENOUGH_TO_JUDGE_CLIENTS, lately.requests / 2)
    if lately.abandoned >= most:
        text = f"The clients of {lately.abandoned:,} {of_all} hung up before the first token."
        yield _Problem(BAD, "Clients are giving up", text)
    if lately.refused >= most:
        yield _Problem(WARN, "Most requests are refused", f"{lately.refused:,} {of_all} got a 4xx status.")


def _of_pool(pool: State, endpoints: Sequence[State]) -> Iterator[_Problem]:
    name = pool["name"]
    own = [each for each in endpoints if each["pool"] == name]
    if not pool["can_serve"]:
        cause = pool["problem"] or "it lacks usable endpoints. Run pdproxy check to see why"
        text = f'The pool "{name}" cannot serve: {cause}.'
        yield _Problem(BAD, "Cannot serve", text)
    for role in dict.fromkeys(each["role"] for each in own):
        members = [each for each in own if each["role"] == role]
        serving = [each for each in members if not each["draining"]]
        sick = [each for each in serving if each["state"] not in ("up", "suspect") or not each["healthy"]]
        if len(sick) == len(serving):
            alone = " Decode computes the prompts itself." if role == "prefill" and pool["can_serve"] else ""
            yield _Problem(
                BAD, f"No {role} endpoint is up", f'No {role} endpoint of pool "{name}" is up.{alone}'
            )
        elif sick:
            states = _some([f"{each['url']} is {each['state']}" for each in sick])
            yield _Problem(
                WARN, "Some endpoints are out", f'Among the {role} endpoints of pool "{name}", {states}.'
            )
    if waiting := pool["routing"]["waiting_conversations"]:
        text = f'The caches of pool "{name}" are full. Conversations that wait for room: {waiting:,}.'
        yield _Problem(WARN, "Conversations are waiting", text)
    if problem := pool["discovery_problem"]:
        yield _Problem(WARN, "Discovery fails", f'Discovery fails in pool "{name}": {problem}')
    if pairs := [" to ".join(pair) for pair in pool["avoided_pairs"]]:
        text = f'KV transfers fail in pool "{name}", so these pairs are avoided: {_some(pairs)}.'
        yield _Problem(WARN, "KV transfers fail", text)


def _of_replicas(state: State, replicas: Sequence[Replica]) -> Iterator[_Problem]:
    def names(chosen: Sequence[Replica]) -> str:
        return _some([each.name for each in chosen])

    if waiting := [each for each in replicas if not each.ready]:
        level = WARN if len(waiting) < len(replicas) else BAD
        headline = "A replica is not ready" if level == WARN else "Not ready"
        yield _Problem(level, headline, f"Not ready for requests: {names(waiting)}.")
    for problem in sorted({each.config_problem for each in replicas if each.config_problem}):
        where = names([each for each in replicas if each.config_problem == problem])
        yield _Problem(WARN, "Config rejected", f"The config file was not reloaded on {where}: {problem}")
    if settings := sorted({name for each in replicas for name in each.needs_restart}):
        yield _Problem(WARN, "Restart needed", f"These changes need a restart: {', '.join(settings)}.")
    healthy_here = {each["url"] for each in state["endpoints"] if each["healthy"] and not each["draining"]}
    if doubters := [each for each in replicas if healthy_here.intersection(each.unhealthy_endpoints)]:
        urls = sorted(healthy_here.intersection(url for each in doubters for url in each.unhealthy_endpoints))
        text = f"Up from here, but not from {names(doubters)}: {_some(urls)}."
        yield _Problem(WARN, "Replicas disagree on health", text)


def _of_surroundings(state: State, coverage: Coverage) -> Iterator[_Problem]:
    if state["ledger"]["degraded"]:
        cause = state["ledger"]["problem"]
        text = f"Routing goes on without Redis, and does not see other replicas' load: {cause}"
        yield _Problem(WARN, "Redis is away", text)
    if coverage.problem:
        yield _Problem(WARN, "A replica is silent" if coverage.silent else "Partial view", coverage.problem)
    for region in state["regions"]:
        if not region["healthy"] and region["problem"]:
            yield _Problem(WARN, "A region is out", f"Region {region['name']} is out: {region['problem']}")


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
