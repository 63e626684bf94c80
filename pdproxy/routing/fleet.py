"""A pool's usable endpoints, which of them a job may use, and what their answers teach."""

import math
from collections.abc import Sequence
from statistics import median

from pdproxy.routing.capacity import Capacity
from pdproxy.routing.claims import Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Placement, Spec
from pdproxy.routing.mirror import Mirror
from pdproxy.routing.settings import RoutingSettings

_TOKENS_PER_TARGET = 50_000  # until a speed is known, assume that this many tokens take the TTFT target
_SHORT_TOKENS = 4096  # the response time of so little work tells an endpoint's latency
_TELLING_TOKENS = 1024  # a smaller gap between predicted and reported hits may be rounding
_DECODES_PER_PASSAGE = 4


class Fleet:
    def __init__(self, settings: RoutingSettings, mirror: Mirror) -> None:
        self.mirror = mirror
        self.endpoints: dict[str, Endpoint] = {}
        self.by_role: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.avoid_pairs: set[tuple[str, str]] = set()
        self._pairable: list[Endpoint] = []
        self._usual_capacity = Capacity()
        self._usual_speed = _TOKENS_PER_TARGET / settings.ttft_target

    def set_endpoints(self, specs: Sequence[Spec]) -> None:
        known, self.endpoints = self.endpoints, {}
        if measured := [endpoint.tokens_per_s for endpoint in known.values()]:
            self._usual_speed = median(measured)
        for spec in specs:
            endpoint = known.get(spec.name) or Endpoint(spec, self.mirror, self._usual_speed)
            endpoint.spec, endpoint.weight = spec, max(0.01, spec.weight)
            endpoint.tokens_per_s = spec.tokens_per_s or endpoint.tokens_per_s
            self.endpoints[spec.name] = endpoint
        for role in Role:
            self.by_role[role] = [each for each in self.endpoints.values() if each.spec.role is role]
        for endpoint in self.endpoints.values():
            self._size_cache(endpoint)
        groups = {each.spec.group for each in self.by_role[Role.DECODE]}
        for group in groups:
            decodes = [each for each in self.by_role[Role.DECODE] if each.spec.group == group]
            for at, endpoint in enumerate(sorted(decodes, key=lambda each: each.name)):
                endpoint.passage = at % _DECODES_PER_PASSAGE == 0
        self._pairable = [each for each in self.by_role[Role.PREFILL] if each.spec.group in groups]

    @property
    def computing(self) -> list[Endpoint]:
        """The endpoints that compute most prompts."""
        return self.by_role[Role.PREFILL] or self.by_role[Role.DECODE]

    def prefills(self, job: Job) -> list[Endpoint]:
        """The prefill endpoints open to a job, leaving out those with only bad partners if others exist."""
        found = _open_to(job, self._pairable)
        if self.avoid_pairs or job.avoid:
            return [each for each in found if self._good_partners(job, each)] or found
        return found

    def wholes(self, job: Job) -> list[Endpoint]:
        """The decode endpoints that can serve a job alone."""
        return _open_to(job, [each for each in self.by_role[Role.DECODE] if each.spec.serves_whole])

    def partners(self, job: Job, prefill: Endpoint) -> list[Endpoint]:
        """The decode endpoints that can take a job over from `prefill`."""
        return self._good_partners(job, prefill) or _open_to(job, self._group_of(prefill))

    def _group_of(self, prefill: Endpoint) -> list[Endpoint]:
        return [each for each in self.by_role[Role.DECODE] if each.spec.group == prefill.spec.group]

    def _good_partners(self, job: Job, prefill: Endpoint) -> list[Endpoint]:
        group = self._group_of(prefill)
        if not (self.avoid_pairs or job.avoid):
            return group
        pairs = self.avoid_pairs
        return [
            each for each in group if each.name not in job.avoid and (prefill.name, each.name) not in pairs
        ]

    def learn_speed(self, endpoint: Endpoint, placement: Placement, work: int, seconds: float) -> None:
        if work <= 0 or seconds <= 0 or endpoint.spec.tokens_per_s:
            return
        if (tokens := work + placement.ahead_tokens) < _SHORT_TOKENS:
            endpoint.latency_s += 0.1 * (
                max(0.0, seconds - tokens / endpoint.tokens_per_s) - endpoint.latency_s
            )
        seconds = max(seconds - endpoint.latency_s, seconds / 4)
        # The work ahead is only an estimate, so a sample counts by the share that was its own.
        weight = (work / tokens) ** 2 * min(1.0, work / 8192)
        endpoint.speed.learn(weight * tokens, weight * seconds)
        endpoint.tokens_per_s = endpoint.speed.tokens_per_s(self._usual_speed)
        self._usual_speed += 0.05 * weight * (endpoint.tokens_per_s - self._usual_speed)

    def learn_capacity(self, endpoint: Endpoint, job: Job, cached_share: float, sent_share: float) -> None:
        """Compare a reported hit with where the prompt stood in the endpoint's eviction order."""
        index, prompt = self.mirror.index, job.prompt
        if not (last := index.last_use(endpoint.name, prompt.chain)):
            return
        span, blocks = last
        known = min(prompt.tokens_in(blocks), round(sent_share * prompt.tokens))
        cached = round(cached_share * prompt.tokens)
        own = min(known, span.tokens)
        if own < _TELLING_TOKENS:
            return
        depth = index.cache(endpoint.name).tokens_newer_than(span) + max(0, own - max(0, known - cached))
        reported, usual = endpoint.spec.capacity_tokens or 0, self._usual_capacity.at_most
        for capacity in (endpoint.capacity, self._usual_capacity):
            if known - cached <= max(_TELLING_TOKENS, 0.2 * own):
                capacity.hit(depth)
            elif depth >= reported / 2:  # a shallower prompt was not lost for lack of room
                capacity.miss(max(depth, _TELLING_TOKENS))
        for each in self.computing if self._usual_capacity.at_most != usual else [endpoint]:
            self._size_cache(each)

    def _size_cache(self, endpoint: Endpoint) -> None:
        """A cache that has shown no limit yet is taken to be like the others."""
        reported, own = endpoint.spec.capacity_tokens, endpoint.capacity
        if endpoint.spec.role is Role.DECODE and self.by_role[Role.PREFILL]:
            endpoint.cache.resize(reported or math.inf)  # after a transfer, its hits say nothing
        else:
            seen = max(own.at_least, min(own.at_most, self._usual_capacity.at_most))
            endpoint.cache.resize(max(reported or 0, seen))


def _open_to(job: Job, endpoints: list[Endpoint]) -> list[Endpoint]:
    if job.group is not None:
        endpoints = [each for each in endpoints if each.spec.group == job.group]
    if job.avoid:
        return [each for each in endpoints if each.name not in job.avoid] or endpoints
    return endpoints
