"""The cost model: what it costs, in seconds, to compute a prompt on an endpoint.

The cost adds up waiting, work, cache space and the risk of missing the TTFT target.
"""

import math
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing.claims import DECODE
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Scheduling
from pdproxy.routing.learning import SURE, Learning
from pdproxy.routing.queue import Queue

# The weights of the cost. Each is the cost of one second of:
WAIT_PRICE = 3.0  # waiting
WORK_PRICE = 4.0  # computing
MOVE_PRICE = 20.0  # computing a conversation again that another endpoint still holds, on top of that
EVICTION_PRICE = 9.0  # computing again what this prompt pushes out of the cache
BALANCE_PRICE = 2.0  # computing new tokens on an endpoint that has an average share of the live ones
STALL_PRICE = 0.1  # computing on a decode endpoint, for each stream that has to stop meanwhile

# These are multiples of `ttft_target`, so 0.9 is 4.5 s by default:
IN_TIME = 0.9  # the predicted TTFT from which a request is taken to miss, since the transfer needs the rest
STUCK = 0.25  # once an endpoint is more overdue than this, that time is added to its expected wait
RETEST = 2.0  # how long an overdue endpoint is avoided before one request tries it
MISS_PRICE = 1.0  # the cost of missing the target
REQUEST_PRICE = 0.01  # for each request that is booked there, since tiny prompts cost more than their tokens
HARM = 2.0  # the extra work that is charged for evicting so much of a prompt that its next turn is late

# What loading a cached token takes, as a share of the time to compute it:
HOST_LOAD = 0.01
STORE_LOAD = 0.04

# The chance that a prompt is still cached where it is believed evicted. Sending it there tests that belief.
DOUBT = 0.05
DOUBT_AT_THE_EDGE = 0.6  # if it was evicted only just, from a cache whose size is an estimate

STEPS_WAITED = 1.5  # a short prompt waits for half a step on average, and is then computed in the next
GATHERING = 0.5  # the share of a long prompt's time that is charged for slowing a lockstep server's steps
_USUAL_STEP_TOKENS = 4096

EVICTION_GAPS = 3.5  # cached tokens lose their worth over this many mean gaps between turns
_MAX_VICTIMS = 6
_LEAST_REUSE = 0.05  # so that prompts still spread over idle endpoints when none has returned yet


class Demand(Struct, gc=False):
    """A job, and what the index knows of its prompt."""

    job: Job
    match: Match
    longest_hit: int
    """The most tokens of it that one endpoint, or a shared store, holds."""
    sharers: int = 1
    """The conversations that would gain from another copy of that prefix, and so share the cost of it."""
    mean_live_tokens: float = 0.0


class Estimate(Struct, gc=False):
    endpoint: Endpoint
    cached: int
    work: int
    ttft_s: float
    cost_s: float


class CostModel:
    def __init__(self, learning: Learning, queue: Queue) -> None:
        self._learning = learning
        self._queue = queue
        self._mirror = learning.fleet.mirror
        self._target_s = learning.settings.ttft_target

    def demand(self, job: Job, match: Match) -> Demand:
        """For an estimate on one endpoint alone. A store still has what the endpoints have evicted."""
        return Demand(job, match, job.prompt.tokens_in(match.known_blocks) if self._learning.has_store else 0)

    def compare(self, job: Job, match: Match, endpoints: list[Endpoint], now: float) -> list[Estimate]:
        """The estimates, cheapest first. Endpoints that cannot win are left out, except for a runner-up."""
        demand, prompt = self.demand(job, match), job.prompt
        hits = sorted([(match.blocks(each.cache), each) for each in endpoints], key=lambda hit: -hit[0][2])
        demand.longest_hit = demand.longest_hit or prompt.tokens_in(max([blocks[1] for blocks, _ in hits]))
        demand.sharers = match.sharers()
        demand.mean_live_tokens = sum([each.cache.live_tokens(now) for each in endpoints]) / len(endpoints)
        pays_in_full = demand.sharers == 1 and not self._learning.has_store
        estimates: list[Estimate] = []
        least_s = math.inf
        for blocks, each in hits:
            work_s = (prompt.tokens - prompt.tokens_in(blocks[2])) / each.tokens_per_s
            if pays_in_full and len(estimates) > 1 and WORK_PRICE * work_s > least_s:
                continue
            estimates.append(self.estimate(demand, each, now, blocks))
            least_s = min(least_s, estimates[-1].cost_s)
        return sorted(estimates, key=attrgetter("cost_s"))

    def estimate(
        self, demand: Demand, endpoint: Endpoint, now: float, blocks: tuple[int, int, int] | None = None
    ) -> Estimate:
        """`blocks` is the result of `Match.blocks` for this endpoint, if the caller has it."""
        job, prompt, cache = demand.job, demand.job.prompt, endpoint.cache
        speed, target_s = endpoint.tokens_per_s, self._target_s
        on_gpu, cached, had = blocks or demand.match.blocks(cache)
        on_gpu, cached, had = prompt.tokens_in(on_gpu), prompt.tokens_in(cached), prompt.tokens_in(had)
        if job.warmed and job.warmed[0] == endpoint.name:
            on_gpu = cached = max(cached, job.warmed[1])
        is_local = job.split and endpoint.spec.role is DECODE
        has_store = self._learning.has_store and not is_local
        offload = STORE_LOAD if has_store and not endpoint.spec.offload_tokens else HOST_LOAD
        loading = offload * (cached - on_gpu)
        elsewhere = max(0, demand.longest_hit - cached)
        if has_store:
            loading, cached, elsewhere = loading + STORE_LOAD * elsewhere, cached + elsewhere, 0
        work = max(1, prompt.tokens - cached)
        charged = work - elsewhere * (1 - 1 / demand.sharers)
        if had > cached:
            charged -= _doubt(demand.match, endpoint, now) * (had - cached)

        wait_s, coming = self._wait_s(endpoint, prompt.tokens, work, now)
        queue = self._queue.by_endpoint.get(endpoint.name)
        if queue and queue.late_requests and job.waited_s(now) + wait_s + work / speed > IN_TIME * target_s:
            # A late job goes after all those that are in time, and takes its turn among the late ones.
            wait_s += min(queue.late_work, queue.late_requests * work) / speed
        if has_store:  # The prompts that are in flight there are loaded first, and take up the GPU.
            loading += STORE_LOAD * endpoint.load.tokens
            if len(endpoint.ranks) > 1:
                wait_s += _lockstep_tokens(endpoint, work) / speed
        wait_s += loading / speed
        ttft_s = wait_s + work / speed
        cost = WORK_PRICE * charged
        if demand.sharers == 1:
            cost += MOVE_PRICE * elsewhere
        if endpoint.spec.caches and demand.mean_live_tokens and not has_store:
            new = max(1, prompt.tokens - cached - elsewhere)
            new_live = new * max(_LEAST_REUSE, self._learning.reuse.share)
            cost += BALANCE_PRICE * new_live * cache.live_tokens(now) / demand.mean_live_tokens
        if cache.tokens + coming + charged > cache.capacity_tokens and not has_store:
            # The oldest tokens go first. Where few conversations return, they are the least likely to.
            returning = self._learning.reuse.share**2
            cost += EVICTION_PRICE * returning * self._evicted(endpoint, coming, charged, now)
        if endpoint.spec.role is DECODE:
            cost += STALL_PRICE * work * sum([each.load.requests for each in endpoint.ranks])
        cost_s = WAIT_PRICE * wait_s + cost / speed
        if not is_local:
            cost_s += REQUEST_PRICE * target_s * endpoint.load.requests
        if job.waited_s(now) + ttft_s > IN_TIME * target_s:
            cost_s += MISS_PRICE * target_s
        return Estimate(endpoint, cached, work, ttft_s, cost_s / endpoint.weight)

    def _wait_s(self, endpoint: Endpoint, tokens: int, work: int, now: float) -> tuple[float, int]:
        """The delay that this work suffers or causes there, and the tokens that will be computed first."""
        speed, load = endpoint.tokens_per_s, endpoint.load
        wait_s, coming, each_tokens = endpoint.backlog_s(now), load.work, _delay_per_request(endpoint, work)
        if coming:
            # Prompts that a shortest-first engine has passed over take no room on its GPU.
            if not (endpoint.fits(tokens) or endpoint.scheduling is Scheduling.SHORTEST_FIRST):
                # It cannot start until another prompt has left the GPU.
                wait_s += endpoint.prefill_speed.latency_s
            elif endpoint.lets_short_work_pass:
                wait_s = min(wait_s, load.requests * each_tokens / speed)
            if (overdue_s := endpoint.overdue_s(now, RETEST * self._target_s)) > STUCK * self._target_s:
                wait_s += overdue_s
        name = endpoint.name
        for waiting in (self._queue.by_endpoint.get(name), self._mirror.waiting_elsewhere.get(name)):
            if waiting:  # Of two jobs, the shorter goes first and delays the other.
                wait_s += min(waiting.work, waiting.requests * each_tokens) / speed
                coming += waiting.work
        return wait_s, coming

    def _evicted(self, endpoint: Endpoint, coming: int, fresh: float, now: float) -> float:
        """The worth, in tokens to compute again, of what `fresh` tokens push out after the `coming` ones.

        Old tokens are worth less. Those whose loss takes their next turn past the target are worth more.
        """
        cache, gap_s = endpoint.cache, self._learning.reuse.gap_s
        if not gap_s:
            return 0.0
        start = cache.tokens + coming - cache.capacity_tokens
        in_time = IN_TIME * self._target_s * endpoint.tokens_per_s
        worth, low, end = 0.0, max(0.0, start), start + fresh
        # The oldest spans stand for the rest, which bounds the walk when prompts are small.
        for at, span in enumerate(cache.held):
            high = end if at == _MAX_VICTIMS else min(span.tokens, end)
            if low < high:
                harm = (
                    min(1.0, high / in_time) ** 3 - min(1.0, low / in_time) ** 3 if at < _MAX_VICTIMS else 0
                )
                youth = math.exp(min(0.0, span.used_at - now) / (EVICTION_GAPS * gap_s))
                worth += youth * (high - low + HARM * in_time * harm)
            low, end = max(0.0, low - high), end - high
            if end <= 0:
                return worth
        return worth + end - low


def _doubt(match: Match, endpoint: Endpoint, now: float) -> float:
    cache, last = endpoint.cache, match.last_use(endpoint.cache)
    is_estimate = cache.capacity_tokens > (endpoint.spec.capacity_tokens or 0)
    if last and is_estimate and SURE * (now - last[0].used_at) < cache.lifetime_s(now):
        return DOUBT_AT_THE_EDGE
    return DOUBT


def _delay_per_request(endpoint: Endpoint, work: int) -> float:
    """The most tokens by which this work and each other request there delay one another."""
    if endpoint.scheduling is not Scheduling.SHORTEST_FIRST:
        return work
    # Work that is much less than a step passes nearly all others, and takes little of their step.
    return work * min(1.0, work / (endpoint.spec.step_tokens or _USUAL_STEP_TOKENS))


def _lockstep_tokens(endpoint: Endpoint, work: int) -> float:
    """The delay, in tokens, that comes of every step lasting as long as that of the server's busiest rank.

    With a shared store, long prompts then gather on some servers, and short ones use the others.
    """
    step = endpoint.spec.step_tokens or _USUAL_STEP_TOKENS
    busiest = max([each.load.work for each in endpoint.ranks])
    if work > 2 * step:
        return GATHERING * max(0, work - busiest)
    return STEPS_WAITED * min(busiest, step)
