"""One pool's scheduler: events in, commands out. The proxy and the simulator both run it.

A job is given an endpoint, and starts if it is first in that endpoint's line, the endpoint has room, and
decode has a place for it. Otherwise it waits in the line for what it lacks, and is given an endpoint again
when its turn comes. After any event, and again at `wake_at`, the driver calls `commands`.

Only the lines that an event has touched are looked at, and one call does a bounded amount of work. So the
cost of a call grows neither with the fleet nor with the queue.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from pdproxy.routing import tuning
from pdproxy.routing.bookings import Bookings
from pdproxy.routing.choice import Choice, Chooser
from pdproxy.routing.claims import DECODE, FLEX, PREFILL, Claim, Waiting
from pdproxy.routing.endpoint import LONG, Endpoint
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.floods import Floods
from pdproxy.routing.index import Match
from pdproxy.routing.jobs import Job, Placement, Reason, Spec
from pdproxy.routing.learning import Learning
from pdproxy.routing.lending import Lending
from pdproxy.routing.limits import Limits, Refuse
from pdproxy.routing.mirror import Ledger
from pdproxy.routing.pacing import Pacing
from pdproxy.routing.planner import Planner
from pdproxy.routing.queue import Entry, Line, Queue, Shares
from pdproxy.routing.settings import RoutingSettings
from pdproxy.routing.spare import Spare

FOR_DECODE = "#decode "
"""Begins the name of a line for a place on decode."""

_REJECTIONS_BEFORE_FORCING = 7
_STEPS_PER_CALL = 24
_REFUSALS_PER_CALL = 64
_RANKS_ALIKE = 0.02  # In TTFT targets. Taking turns for less would only cost round trips to the ledger.


class Start(Struct, gc=False):
    """Confirm the placement with the ledger. Then report `confirmed` and send it, or report `rejected`."""

    placement: Placement
    force: bool
    """The ledger has rejected this job too often, and must now book it whatever the load."""


class Scheduler:
    def __init__(self, settings: RoutingSettings, ledger: Ledger) -> None:
        self.settings = settings
        self.fleet = Fleet(ledger.mirror)
        self.learning = Learning(settings, self.fleet, ledger.forget)
        self.pacing = Pacing(self.learning)
        self.lending = Lending(settings, self.fleet)
        self.queue = Queue()
        self.limits = Limits()
        self.wake_at = math.inf
        """When `commands` should be called if no event comes first. It may be now: there is more to do."""
        self.held_total = 0
        """How many jobs have had to wait for room in a cache."""
        self._ledger = ledger
        self._mirror = ledger.mirror
        self._mirror.on_load_changed = self._load_changed
        self._floods = Floods(settings.ttft_target, self.limits.by_tenant)
        self._spare = Spare(self.learning)
        self._chooser = Chooser(self.learning, self.pacing, self._spare, self._floods)
        self._planner = Planner(settings, self.fleet, self.pacing)
        self._bookings = bookings = Bookings(ledger, self.learning, self._load_changed)
        self.confirmed, self.prefilled, self.decoded = (
            bookings.confirmed,
            bookings.prefilled,
            bookings.decoded,
        )
        self._queues = settings.prefill_policy == "kv_aware"
        self._unplaced: OrderedDict[Job, None] = OrderedDict()
        self._stranded: dict[Job, None] = {}
        """Jobs that no usable endpoint may serve."""
        self._decode_lines: dict[str, Line] = {}
        self._unchecked: OrderedDict[Line, None] = OrderedDict()
        self._to_reconsider = 0
        self._numbers = itertools.count(1)
        self._review_at = -math.inf
        self._announced: dict[str, Waiting] = {}

    @property
    def idle(self) -> bool:
        """Nothing waits, and the other replicas know it, so `commands` has nothing to do."""
        return not (self.limits.waits or self.queue.entries or self._announced)

    # Events. `confirmed`, `prefilled` and `decoded` are those of `Bookings`.

    def set_endpoints(self, specs: Sequence[Spec], now: float) -> None:
        """Name the endpoints that are usable from now on."""
        if any(spec.name not in self.fleet.endpoints for spec in specs):
            self._to_reconsider = len(self.queue.entries)
        self.fleet.set_endpoints(specs, now)
        self.learning.fleet_changed()
        self.learning.age(now)
        self._unchecked.update(dict.fromkeys(self.queue.lines.values()))
        self._unplaced.update(self._stranded)
        self._stranded.clear()

    def restarted(self, name: str) -> None:
        self._ledger.forget(name)
        if endpoint := self.fleet.known.get(name):
            self.learning.restarted(endpoint)

    def queue_read(self, name: str, running: int, waiting: int, now: float) -> int:
        """An engine has said how many requests it runs, and how many wait in its own queue.

        Returns how many of those should wait here instead.
        """
        if not (endpoint := self.fleet.endpoints.get(name)):
            return 0
        endpoint.batch.learn(running, waiting, endpoint.load.requests)
        self._load_changed(name, now)
        if endpoint.spec.role is PREFILL:
            return 0
        return int(max(0, min(waiting, endpoint.load.requests - endpoint.batch.places)))

    def submit(self, job: Job, now: float, wait_s: float) -> None:
        """A job needs endpoints. It may wait `wait_s` in all, over its slices and attempts."""
        if job.arrived_at is None:
            job.arrived_at = now
            if not job.flex:
                self.pacing.note_arrival(now)
        self.limits.begin(job, now, wait_s)
        self._stranded.pop(job, None)
        self._unplaced[job] = None

    def withdraw(self, job: Job, now: float) -> None:
        """The job's client has gone, or it is refused."""
        self.limits.end(job, now)
        self._unplaced.pop(job, None)
        self._stranded.pop(job, None)
        if entry := self.queue.leave(job):
            self._made_way(entry.line)

    def rejected(self, placement: Placement, now: float) -> None:
        """Another replica booked first. The job keeps its age, and is to be submitted again."""
        placement.job.rejections += 1
        self.finished(placement, now)

    def finished(
        self,
        placement: Placement,
        now: float,
        prompt_tokens: int | None = None,
        cached: int | None = None,
        output: int | None = None,
    ) -> None:
        """An attempt has ended, in whatever way. The counts are decode's, given on success.

        After a slice that has answered, the job keeps its place until it is submitted again or withdrawn.
        """
        if not placement.done:
            self._bookings.release(placement, prompt_tokens, cached, output, now)
            if placement.slice_tokens is not None and placement.prefilled_at is None:
                self.withdraw(placement.job, now)

    def _load_changed(self, name: str, now: float) -> None:
        if endpoint := self.fleet.endpoints.get(name):
            endpoint.observe(now)
            if self.queue.lines:
                self._look_at(endpoint)

    def _made_way(self, line: Line) -> None:
        """A job has left a line, so another may be able to start."""
        if endpoint := self.fleet.endpoints.get(line.endpoint or ""):
            self._look_at(endpoint)
        self._unchecked.setdefault(line)

    def _look_at(self, endpoint: Endpoint) -> None:
        """Have the lines that wait for an endpoint checked, the one with the best head first."""
        lines = [line for line in endpoint.lines if line.tenants]
        if len(lines) > 1:
            lines.sort(key=lambda line: line.head().turn)
        frees_places = endpoint.spec.role is DECODE or endpoint.lent.requests
        if frees_places and (others := [e for e in self._decode_lines.values() if e.tenants]):
            # These count shares in other units, so only priority and age can be compared.
            lines = sorted(lines + others, key=lambda line: line.head().turn[::2])
        for line in lines:
            self._unchecked[line] = None
            self._unchecked.move_to_end(line)

    # Commands

    def commands(self, now: float) -> list[Start | Refuse]:
        """What to do now."""
        commands: list[Start | Refuse] = []
        if self._mirror.changed or now >= self._review_at:
            self._catch_up(now)
        for _ in range(_STEPS_PER_CALL):
            if self._unchecked:
                job = self._due(self._unchecked.popitem(last=False)[0], now)
            elif self._unplaced:
                job = next(iter(self._unplaced))
            elif self._to_reconsider and self.queue.entries:
                job = self._stalest()
            else:
                break
            if job and (placement := self._place(job, now)):
                commands.append(Start(placement, job.rejections >= _REJECTIONS_BEFORE_FORCING))
        limits = self.limits
        while limits.waits and len(commands) < _REFUSALS_PER_CALL and (refusal := limits.next_refusal(now)):
            self.withdraw(refusal.job, now)
            commands.append(refusal)
        if self._unchecked or self._unplaced or len(commands) == _REFUSALS_PER_CALL:
            self.wake_at = now
            return commands
        if self.queue.changed:
            self._announce(now)
        if self.queue.entries:
            self.wake_at = now if self._to_reconsider else min(self._review_at, self.limits.next_deadline)
        else:
            self.wake_at, self._to_reconsider = self.limits.next_deadline, 0
        return commands

    def _catch_up(self, now: float) -> None:
        """Note what other replicas and the passing of time have changed."""
        lines, changed = self.queue.lines, self._mirror.changed
        while changed:
            if endpoint := self.fleet.endpoints.get((name := changed.pop()).removesuffix(LONG)):
                self._look_at(endpoint)
            elif name in lines:
                self._unchecked[lines[name]] = None
        if now >= self._review_at:
            self._review_at = now + tuning.REVIEW * self.settings.ttft_target
            self.learning.age(now)
            self._decode_lines = {name: line for name, line in self._decode_lines.items() if line.tenants}
            if lines:
                self._unchecked.update(dict.fromkeys(lines.values()))
                self.queue.changed.update(lines.values())  # Their ranks have aged.
                idle = sum([not each.load.work for each in self.fleet.computing])
                self._to_reconsider = max(self._to_reconsider, min(idle, len(self.queue.entries)))

    def _due(self, line: Line, now: float) -> Job | None:
        """The job at the head of a line, if it seems that it could start."""
        if not line.tenants:
            return None
        head = line.head()
        endpoint = self.fleet.endpoints.get(line.endpoint or "")
        if endpoint is None or line not in endpoint.lines:
            if head.running:  # Its endpoint has gone, so it has no place to keep.
                self.queue.leave(head.job)
                self._made_way(line)
                return None
            return head.job
        if not head.running and self._may_compute(head, endpoint, now):
            return head.job
        return None

    def _stalest(self) -> Job | None:
        """The job that should be the next to look for a better endpoint."""
        self._to_reconsider -= 1
        job, entry = next(iter(self.queue.entries.items()))
        self.queue.entries.move_to_end(job)
        return None if entry.running or job.warmed or entry.line.endpoint is None else job

    def _place(self, job: Job, now: float) -> Placement | None:
        """Choose a job's endpoint, and start the job or put it in the line for what it lacks."""
        before, match = self.queue.leave(job), self._mirror.index.find(job.prompt.chain)
        self._unplaced.pop(job, None)
        if not job.number:
            job.number = next(self._numbers)
            if not job.flex:
                self.learning.reuse.learn(job.prompt, match.shared_blocks(), match.known_blocks)
        choice = self._chooser.choose(job, match, now)
        outcome = self._start(job, choice, match, now) if choice else None
        if isinstance(outcome, Placement):
            self.limits.end(job, now)
        else:
            self._wait(job, outcome)
        if before and not (isinstance(outcome, Entry) and before.line.is_led_by(outcome)):
            self._made_way(before.line)
        return outcome if isinstance(outcome, Placement) else None

    def _wait(self, job: Job, entry: Entry | None) -> None:
        self.limits.watch(job)
        if entry is None:
            self._stranded[job] = None
            return
        self.queue.join(entry)
        endpoint = self.fleet.endpoints.get(entry.line.endpoint or "")
        is_cold = endpoint and entry.line is endpoint.long and job.reason is None
        if endpoint and is_cold and not job.was_held and self.pacing.holds_back(endpoint):
            job.was_held = True
            self.held_total += 1
            self.limits.limit(job, self.settings.admission_wait_s or math.inf)

    def _start(self, job: Job, choice: Choice, match: Match, now: float) -> Placement | Entry:
        """Book the job, or give the entry with which it has to wait."""
        best, tokens, end = choice.estimates[0], job.prompt.tokens, None
        endpoint = best.endpoint
        if self._queues:
            line = endpoint.long if self.pacing.is_long(endpoint, best.work) else endpoint.short
            line = endpoint.spare if job.flex else line
            entry = line.entry(job, best.work, self.pacing.work_s(endpoint, best.work))
            if not self._may_compute(entry, endpoint, now):
                return entry
            end = self.pacing.slice_end(job, endpoint, best.cached, now)
        claims: list[Claim] = []
        if endpoint.spec.role is PREFILL and not (end and endpoint.spec.slices_alone):
            if isinstance(found := self._decode_claims(job, endpoint, match, end, now), Entry):
                return found
            if not (claims := found):
                choice = Choice([best], Reason.LENT)
        claims.insert(0, self._planner.prompt_claim(job, choice, end, now))
        work = claims[0].candidates[0].work
        (endpoint.spare if job.flex else endpoint.short).shares.charge(job, work)
        if not job.flex:
            self._floods.served(job, work, now)
        if end and self.settings.admission:
            line = endpoint.spare if job.flex else endpoint.long
            rest = line.entry(job, tokens - end, self.pacing.work_s(endpoint, tokens - end))
            rest.running = True
            self.queue.join(rest)
        skips_host = job.flex and endpoint.spec.can_skip_host and not self._spare.has_cache(endpoint, now)
        return self._bookings.book(job, choice, match, claims, end, now, skips_host=skips_host)

    def _decode_claims(
        self, job: Job, prefill: Endpoint, match: Match, end: int | None, now: float
    ) -> list[Claim] | Entry:
        """One claim, or none if `prefill` is to decode it too. Or else the entry with which it waits."""
        tokens, waits = job.prompt.tokens, self._queues and not end
        # How long a request will keep its place is unknown, so only age decides among those that wait.
        place, claim = self._decode_line(job, prefill).entry(job, tokens, 0.0), None
        if not waits or self._is_first(place, now):
            claim = self._planner.decode_claim(job, prefill, match, end or tokens, waits=waits)
        if waits:
            decode = self.fleet.endpoints[claim.candidates[0].endpoint] if claim else None
            waiting = 0 if claim else prefill.waiting(place.line)[0]
            if self.lending.lends(job, prefill, decode, waiting, now):
                claim = None
            elif claim is None:
                return place
            place.line.shares.charge(job, 1)
        return [claim] if claim else []

    def _decode_line(self, job: Job, prefill: Endpoint) -> Line:
        """Jobs share a line if the same decode endpoints may serve them."""
        name = FOR_DECODE + prefill.spec.group
        if job.excluded:
            name += " " + xxh3_64_hexdigest(" ".join(sorted(job.excluded)).encode())
        if job.flex:
            name += FLEX
        return self._decode_lines.get(name) or self._decode_lines.setdefault(name, Line(name, None, Shares()))

    def _may_compute(self, entry: Entry, endpoint: Endpoint, now: float) -> bool:
        job, is_long = entry.job, entry.line is endpoint.long
        if endpoint.spec.role is DECODE and not self._planner.has_place(job, job.prompt.tokens, endpoint):
            return False
        if job.flex:
            return self._spare.has_time(endpoint, now) and self._is_first(entry, now)
        other = endpoint.short if is_long else endpoint.long
        if other.tenants and other.head().job.priority > job.priority:
            return False
        if is_long and now < endpoint.rests_until:
            self._review_at = min(self._review_at, endpoint.rests_until)
            return False
        return self.pacing.spare_tokens(endpoint, now, is_long=is_long) >= 0 and self._is_first(entry, now)

    def _is_first(self, entry: Entry, now: float) -> bool:
        """Whether no job of any replica comes before this one in its line."""
        line, target_s = entry.line, self.settings.ttft_target
        if line.tenants and line.head().turn < entry.turn:
            return False
        other = self._mirror.waiting_elsewhere.get(line.name)
        if other is None or other.best_rank > line.shared_rank(entry, now) - _RANKS_ALIKE * target_s:
            line.giving_way = None
            return True
        if line.giving_way is None or line.giving_way[0] != other[:2]:
            line.giving_way = other[:2], now
        return now >= line.giving_way[1] + tuning.PATIENCE * target_s

    def _announce(self, now: float) -> None:
        """Tell the other replicas what waits here, if that has changed."""
        is_news, alike_s = False, _RANKS_ALIKE * self.settings.ttft_target / 2
        while self.queue.changed:
            name = self.queue.changed.pop().name
            if line := self.queue.lines.get(name):
                old, new = self._announced.get(name), line.summary(now)
                # A rank ages all the time. Telling every change would make replicas wake each other for ever.
                if old is None or old[:2] != new[:2] or abs(old.best_rank - new.best_rank) > alike_s:
                    self._announced[name], is_news = new, True
            elif self._announced.pop(name, None):
                is_news = True
        if is_news:
            self._ledger.announce(self._announced)
