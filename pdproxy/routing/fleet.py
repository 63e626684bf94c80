"""A pool's usable endpoints, and which of them may serve a job."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, count, islice
from operator import attrgetter

from pdproxy.routing.claims import DECODE, PREFILL, Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.jobs import Job, Spec
from pdproxy.routing.mirror import Mirror

SHORTLIST = 16
"""In a large fleet, a request is compared on about this many endpoints besides those that cache it."""

_MOST_NAMED = 8
_ABSENT_S = 600.0  # what was learned about an unusable endpoint is kept for this long


class Members:
    """Some endpoints, in the order of their names, which is the same on every replica."""

    __slots__ = ("all", "by_name")

    def __init__(self, endpoints: Iterable[Endpoint] = ()) -> None:
        self.all = list(endpoints)
        self.by_name = {each.name: each for each in self.all}

    def __bool__(self) -> bool:
        return bool(self.all)

    def without(self, names: Collection[str]) -> "Members":
        if not names or self.by_name.keys().isdisjoint(names):
            return self
        return Members([each for each in self.all if each.name not in names])


_NOBODY = Members()


class Fleet:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.prunes_mirror = True
        """False once a newer scheduler, which may know other endpoints, shares the mirror."""
        self.endpoints: dict[str, Endpoint] = {}
        """The usable ones."""
        self.by_role: dict[Role, list[Endpoint]] = {role: [] for role in Role}
        self.known: dict[str, Endpoint] = {}
        """Also those that are unusable for now, and may come back."""
        self.decodes_cache = False
        """Some decode endpoint keeps a prefix cache."""
        self.sources: dict[str, str] = {}
        """The group of each endpoint from which a prefix can be pulled. It may be a drained one."""
        self._prefills: dict[str | None, Members] = {}
        self._decodes: dict[str | None, Members] = {}
        self._wholes: dict[str | None, Members] = {}
        self._avoid_pairs: set[tuple[str, str]] = set()
        self._bad_partners: dict[str, set[str]] = {}
        self._draws = {role: count() for role in Role}

    @property
    def computing(self) -> list[Endpoint]:
        """The endpoints that compute most prompts."""
        return self.by_role[PREFILL] or self.by_role[DECODE]

    @property
    def avoid_pairs(self) -> set[tuple[str, str]]:
        return self._avoid_pairs

    @avoid_pairs.setter
    def avoid_pairs(self, pairs: set[tuple[str, str]]) -> None:
        self._avoid_pairs, self._bad_partners = pairs, {}
        for prefill, decode in pairs:
            self._bad_partners.setdefault(prefill, set()).add(decode)

    def set_endpoints(self, specs: Sequence[Spec], now: float) -> None:
        before, self.endpoints = self.endpoints, {}
        for spec in specs:
            endpoint = self.known.get(spec.name) or Endpoint(spec, self.mirror)
            endpoint.spec, endpoint.weight, endpoint.absent_since = spec, max(0.01, spec.weight), None
            self.endpoints[spec.name] = self.known[spec.name] = endpoint
        for name in before.keys() - self.endpoints.keys():
            before[name].absent_since, before[name].ranks = now, []
        ordered = sorted(self.endpoints.values(), key=attrgetter("name"))
        self.by_role = {role: [each for each in ordered if each.spec.role is role] for role in Role}
        decodes = self.by_role[DECODE]
        self._decodes = _by_group(decodes)
        self._wholes = _by_group([each for each in decodes if each.spec.serves_whole])
        self.decodes_cache = any(each.spec.caches for each in decodes)
        self._prefills = _by_group([e for e in self.by_role[PREFILL] if e.spec.group in self._decodes])
        servers: defaultdict[str, list[Endpoint]] = defaultdict(list)
        for endpoint in ordered:
            endpoint.computes = endpoint.spec.role is PREFILL or not self.by_role[PREFILL]
            endpoint.ranks = servers[endpoint.spec.server] if endpoint.spec.server else []
            endpoint.ranks.append(endpoint)
            endpoint.speed = endpoint.ranks[0].speed

    def left(self, name: str) -> None:
        """The endpoint has left the pool for good."""
        if name not in self.endpoints:
            self.known.pop(name, None)

    def prune(self, now: float) -> None:
        """Give back the memory of the endpoints that have left, or have long been unusable."""
        for name, endpoint in list(self.known.items()):
            if endpoint.absent_since is not None and now - endpoint.absent_since > _ABSENT_S:
                del self.known[name]
        if self.prunes_mirror:
            self.mirror.prune(self.known, now)

    def computing_for(self, job: Job) -> Members:
        """The endpoints that may compute a job's prompt."""
        return self._prefills_for(job) if job.split else self.wholes(job)

    def wholes(self, job: Job) -> Members:
        """The decode endpoints that may serve a job alone."""
        return _open_to(job, self._wholes.get(job.group, _NOBODY))

    def partners(self, job: Job, prefill: Endpoint) -> Members:
        """The decode endpoints that may take a job over from `prefill`."""
        decodes = _open_to(job, self._decodes.get(prefill.spec.group, _NOBODY))
        if not self._bad_partners:
            return decodes
        return decodes.without(self._bad_partners.get(prefill.name, ())) or decodes

    def _prefills_for(self, job: Job) -> Members:
        """Those that have only bad partners are left out, if there are others."""
        found = self._prefills.get(job.group, _NOBODY)
        if not (job.avoid or job.excluded or self._bad_partners):
            return found
        able = {group: members.by_name.keys() - job.excluded for group, members in self._decodes.items()}
        good = {group: names - job.avoid for group, names in able.items()}
        found = _open_to(job, Members([each for each in found.all if able[each.spec.group]]))
        nothing: set[str] = set()
        paired = [e for e in found.all if not good[e.spec.group] <= self._bad_partners.get(e.name, nothing)]
        return Members(paired) or found

    def shortlist(
        self, members: Members, named: Iterable[str], suits: Callable[[Endpoint], bool] | None = None
    ) -> list[Endpoint]:
        """The members that are worth comparing, among those that suit.

        In a small fleet that is all of them. In a large one it is the first few of the `named` ones and a
        sample of the rest, which changes with each call. The best of 16 is nearly as good as the best of
        all, and costs the same at any size.
        """
        stride = len(members.all) // SHORTLIST
        if stride < 2:
            return members.all if suits is None else list(filter(suits, members.all))
        wanted = islice(filter(None, map(members.by_name.get, named)), _MOST_NAMED)
        sample = members.all[next(self._draws[members.all[0].spec.role]) % stride :: stride]
        found = list(filter(suits, dict.fromkeys(chain(wanted, sample))))
        return found or list(islice(filter(suits, members.all), SHORTLIST))


def _by_group(endpoints: list[Endpoint]) -> dict[str | None, Members]:
    """The key None has the endpoints of all groups."""
    groups: defaultdict[str | None, list[Endpoint]] = defaultdict(list, {None: endpoints})
    for endpoint in endpoints:
        groups[endpoint.spec.group].append(endpoint)
    return {group: Members(members) for group, members in groups.items()}


def _open_to(job: Job, members: Members) -> Members:
    if not (job.excluded or job.avoid):
        return members
    able = members.without(job.excluded)
    return able.without(job.avoid) or able
