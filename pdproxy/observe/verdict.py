"""The headline and the list of problems that the status page and `pdproxy status` both show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple, Self

from msgspec import Struct

from pdproxy.common.words import some
from pdproxy.flow.record import OLD_ROUTER
from pdproxy.observe.reports import Replica
from pdproxy.observe.tally import Tally, percentile, total
from pdproxy.observe.timeline import Timeline
from pdproxy.observe.waits import Waits

BAD, WARN, GOOD = "bad", "warn", "good"
FAILING_SHARE = 0.02
"""The headline is red from this share of failed requests. The alert PdproxyErrors uses the same share."""
_ENOUGH_TO_JUDGE = 5
_RECENT_S = 30.0
_LATE_SHARE = 0.1
_FAR_TOO_LONG = 4
"""In TTFT targets."""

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
                names = some([f"{each.name} for {each.silent_s:.0f} s" for each in silent])
                who = f"Nothing has come from {names}. A silent replica has died, hung or lost Redis"
            problem = f"New traffic and requests are shown for only {heard} of {expected} replicas. {who}."
        return cls(problem is None, heard, [each.name for each in silent], problem)


class Problem(NamedTuple):
    level: str
    headline: str
    text: str
    for_s: float = 0.0
    """It has lasted at least this long."""
    where: str = ""

    @property
    def key(self) -> str:
        """It stays the same while the problem lasts, although the figures in its text change."""
        return f"{self.headline} {self.where}"


def find_problems(
    state: State, replicas: Sequence[Replica], coverage: Coverage, timeline: Timeline
) -> list[Problem]:
    """The worst first. Of equally bad ones, the first below is."""
    now, heard = monotonic(), [each for each in replicas if each.silent_s is None]
    recent, old_router = timeline.last(_RECENT_S, now), state["old_router"]
    served = [*state["pools"], *([old_router | {"name": OLD_ROUTER}] if old_router else [])]
    # Pools that wait for their engines, behind an old router, are no problem until they get requests.
    in_use = state["pools"] if not old_router or old_router["pool_percent"] else []
    problems = [
        *_of_requests(total(timeline.lately(now).values())),
        *_of_old_router(old_router),
        *(problem for pool in in_use for problem in _of_pool(pool, state["endpoints"])),
        *(
            problem
            for pool in served
            for problem in _of_waits(pool, heard, recent.get(pool["name"], Tally()))
        ),
        *_of_replicas(state, heard),
        *_of_surroundings(state, coverage, max((each.silent_s or 0 for each in replicas), default=0)),
        *_of_drains(state["endpoints"]),
    ]
    return sorted(problems, key=lambda problem: problem.level != BAD)


def verdict(problems: Sequence[Problem], replicas: Sequence[Replica]) -> dict[str, Any]:
    """The first problem gives the headline. Each is as old as any replica knows it to be."""

    def age_s(problem: Problem) -> float:
        return max(problem.for_s, *(each.problems_for_s.get(problem.key, 0) for each in replicas))

    listed = [{"level": each.level, "text": each.text, "since_s": age_s(each)} for each in problems]
    level, text, *_ = problems[0] if problems else (GOOD, "Ready")
    since_s = listed[0]["since_s"] if listed else None
    return {"headline": {"level": level, "text": text}, "since_s": since_s, "problems": listed}


def _of_waits(pool: State, replicas: Sequence[Replica], recent: Tally) -> Iterator[Problem]:
    """Users wait too long if a tenth of them do, or any for several times the target."""
    where = "the old router" if pool["name"] == OLD_ROUTER else f'pool "{pool["name"]}"'
    ttft_target_s, tpot_target_s = pool["ttft_target_s"], pool["tpot_target_s"]
    waits = [each.waits.get(pool["name"], Waits()) for each in replicas]
    late, longest_s = sum(each.late for each in waits), max(each.longest_s for each in waits)
    requests = recent.requests + sum(each.open for each in waits)
    if late and (late >= _LATE_SHARE * requests or longest_s > _FAR_TOO_LONG * ttft_target_s):
        text = (
            f"Requests to {where} that have waited for over the target of {ttft_target_s:g} s: {late:,}, "
            f"the oldest for {longest_s:.0f} s."
        )
        yield Problem(WARN, "Users wait too long", text, longest_s - ttft_target_s, where)
    for headline, what, histogram, target_s in (
        ("Users wait too long", "first token", recent.ttft, ttft_target_s),
        ("Answers are slow", "time per token", recent.tpot, tpot_target_s),
    ):
        if (
            sum(histogram.values()) >= _ENOUGH_TO_JUDGE
            and (p90_s := percentile(histogram, 90) or 0) > target_s
        ):
            text = (
                f"On {where}, the {what} has a p90 of {p90_s:.3g} s over the last {_RECENT_S:g} s. "
                f"The target is {target_s:g} s."
            )
            yield Problem(WARN, headline, text, where=where)


def _of_old_router(old_router: State | None) -> Iterator[Problem]:
    if old_router and old_router["problem"]:
        level = BAD if old_router["pool_percent"] < 100 else WARN
        yield Problem(level, "The old router is out", f"{old_router['url']} is out: {old_router['problem']}.")
    if old_router and old_router["obstacle"]:
        yield Problem(WARN, "The old router gets everything", old_router["obstacle"])


def _of_requests(lately: Tally) -> Iterator[Problem]:
    of_all = f"of the last {lately.requests:,} requests"
    if lately.failed:
        causes = some([f"{outcome} ({count:,})" for outcome, count in Counter(lately.failures).most_common()])
        text = f"{lately.failed:,} {of_all} failed: {causes}."
        if lately.failed >= FAILING_SHARE * lately.requests:
            yield Problem(BAD, "Requests are failing", text)
        else:
            yield Problem(WARN, "A few requests failed", text)
    most = max(_ENOUGH_TO_JUDGE, lately.requests / 2)
    if lately.abandoned >= most:
        text = f"The clients of {lately.abandoned:,} {of_all} hung up before the first token."
        yield Problem(BAD, "Clients are giving up", text)
    if lately.refused >= most:
        yield Problem(WARN, "Most requests are refused", f"{lately.refused:,} {of_all} got a 4xx status.")


def _of_pool(pool: State, endpoints: Sequence[State]) -> Iterator[Problem]:
    name = pool["name"]
    own = [each for each in endpoints if each["pool"] == name]
    if not pool["can_serve"]:
        cause = pool["problem"] or "it lacks usable endpoints. Run pdproxy check to see why"
        text = f'The pool "{name}" cannot serve: {cause}.'
        yield Problem(BAD, "Cannot serve", text)
    elif paused := [each for each in own if each["state"] == "paused"]:
        text = f'Requests wait for these engines of pool "{name}": {some([each["url"] for each in paused])}.'
        yield Problem(WARN, "Engines are paused", text, max(each["since_s"] for each in paused))
    elif pool["problem"]:
        yield Problem(WARN, "No pair matches", f'In pool "{name}", {pool["problem"]}.')
    for role in dict.fromkeys(each["role"] for each in own):
        members = [each for each in own if each["role"] == role]
        serving = [each for each in members if not each["draining"]]
        sick = [each for each in serving if not (each["healthy"] or each["state"] == "paused")]
        if len(sick) == len(serving):
            alone = " Decode computes the prompts itself." if role == "prefill" and pool["can_serve"] else ""
            yield Problem(
                BAD, f"No {role} endpoint is up", f'No {role} endpoint of pool "{name}" is up.{alone}'
            )
        elif sick:
            states = some([f"{each['url']} is {each['state']}" for each in sick])
            yield Problem(
                WARN,
                "Some endpoints are out",
                f'Among the {role} endpoints of pool "{name}", {states}.',
                max(each["since_s"] or 0 for each in sick),
            )
    if missing := pool["missing"]:
        urls = some([each["url"] for each in missing])
        text = f'Discovery no longer lists these servers of pool "{name}", nor others in their place: {urls}.'
        yield Problem(WARN, "An endpoint is missing", text, max(each["since_s"] for each in missing))
    if waiting := pool["routing"]["waiting_conversations"]:
        text = f'The caches of pool "{name}" are full. Conversations that wait for room: {waiting:,}.'
        yield Problem(WARN, "Conversations are waiting", text)
    if problem := pool["discovery_problem"]:
        yield Problem(WARN, "Discovery fails", f'Discovery fails in pool "{name}": {problem}')
    if pairs := [" to ".join(pair) for pair in pool["avoided_pairs"]]:
        text = f'KV transfers fail in pool "{name}", so these pairs are avoided: {some(pairs)}.'
        yield Problem(WARN, "KV transfers fail", text)


def _of_replicas(state: State, replicas: Sequence[Replica]) -> Iterator[Problem]:
    def names(chosen: Sequence[Replica]) -> str:
        return some([each.name for each in chosen])

    if waiting := [each for each in replicas if not each.ready]:
        level = WARN if len(waiting) < len(replicas) else BAD
        headline = "A replica is not ready" if level == WARN else "Not ready"
        yield Problem(level, headline, f"Not ready for requests: {names(waiting)}.")
    for problem in sorted({each.config_problem for each in replicas if each.config_problem}):
        where = names([each for each in replicas if each.config_problem == problem])
        yield Problem(WARN, "Config rejected", f"The config file was not reloaded on {where}: {problem}")
    if settings := sorted({name for each in replicas for name in each.needs_restart}):
        yield Problem(WARN, "Restart needed", f"These changes need a restart: {', '.join(settings)}.")
    healthy_here = {each["url"] for each in state["endpoints"] if each["healthy"] and not each["draining"]}
    if doubters := [each for each in replicas if healthy_here.intersection(each.unhealthy_endpoints)]:
        urls = sorted(healthy_here.intersection(url for each in doubters for url in each.unhealthy_endpoints))
        text = f"Up from here, but not from {names(doubters)}: {some(urls)}."
        yield Problem(WARN, "Replicas disagree on health", text)


def _of_surroundings(state: State, coverage: Coverage, silent_s: float) -> Iterator[Problem]:
    if state["ledger"]["degraded"]:
        cause = state["ledger"]["problem"]
        text = f"Routing goes on without Redis, and does not see other replicas' load: {cause}"
        yield Problem(WARN, "Redis is away", text)
    if coverage.problem:
        yield Problem(
            WARN, "A replica is silent" if coverage.silent else "Partial view", coverage.problem, silent_s
        )
    for region in state["regions"]:
        if not region["healthy"] and region["problem"]:
            yield Problem(WARN, "A region is out", f"Region {region['name']} is out: {region['problem']}")


def _of_drains(endpoints: Sequence[State]) -> Iterator[Problem]:
    """A drain outlasts its engine, so the one that replaces it would stand idle unnoticed."""
    if drained := [each["url"] for each in endpoints if each["draining"] and not each["inflight_requests"]]:
        text = f"Drained and idle: {some(drained)}. To use one again, run pdproxy drain URL --undo."
        yield Problem(WARN, "An endpoint is drained", text)
