"""One replica of pdproxy: its own routing code, told only what the real proxy would know."""

import math
from collections.abc import Sequence
from functools import partial

from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.router import Job, Placement, Router, Spec
from pdproxy.routing.settings import RoutingSettings
from pdsim.model.engine import Engine, Stream
from pdsim.model.flight import PAGE_TOKENS, Flight
from pdsim.model.ledger import LaggingLedger, Truth
from pdsim.model.scenario import Scenario

_BYTES_PER_TOKEN = 3.5  # not the estimator's first guess, so that it has to learn
_PAGE_WORDS = int(PAGE_TOKENS * _BYTES_PER_TOKEN) // 8
_ATTEMPTS = 3


def _text(flight: Flight) -> bytes:
    """Stand-in text that is equal between prompts exactly where their pages are."""
    text = b"".join([(page % 2**64).to_bytes(8) * _PAGE_WORDS for page in flight.pages])
    own = int(flight.request.input_tokens * _BYTES_PER_TOKEN) - len(text)
    return text + (flight.arrived_at.hex().encode() * (own // 8))[:own]


class Replica:
    def __init__(
        self, prefills: Sequence[Engine], decodes: Sequence[Engine], scenario: Scenario, truth: Truth
    ) -> None:
        self._scenario = scenario
        self._clock = truth.clock
        self._engines = {engine.name: engine for engine in (*prefills, *decodes)}
        self._ledger = LaggingLedger(truth, self._now)
        self._ledger.on_room = self._pump
        self._estimator = Estimator()
        self._flights: dict[Job, Flight] = {}
        self._refusals: dict[Job, int] = {}
        self._unstarted: set[Job] = set()
        self._alarm_at = math.inf
        settings = {
            "disaggregate": scenario.disaggregate,
            "ttft_target": scenario.ttft_target_s / scenario.speed,
            "tpot_target": scenario.tpot_target_s / scenario.speed,
            "shared_store": scenario.store_tokens > 0,
        }
        self.router = Router(RoutingSettings.model_validate(settings | scenario.routing), self._ledger)
        specs = [
            Spec(
                engine.name,
                role,
                capacity_tokens=engine.hardware.kv_tokens if scenario.reports_capacity else None,
            )
            for role, engines in ((Role.PREFILL, prefills), (Role.DECODE, decodes))
            for engine in engines
        ]
        self.router.set_endpoints(specs, 0.0)

    def _now(self) -> float:
        return self._clock.now / self._scenario.speed

    def serve(self, flight: Flight) -> None:
        request, prompt = flight.request, self._estimator.read("sim", b"", _text(flight))
        job = Job(
            prompt,
            request.session,
            split=bool(self._scenario.prefills),
            sliceable=True,
            tenant=request.tenant,
        )
        self._flights[job] = flight
        self._unstarted.add(job)
        self.router.submit(job, self._now())
        self._pump()
        if job in self._unstarted:
            self._clock.after(self._scenario.max_wait_s, self._refuse, job)

    def _refuse(self, job: Job) -> None:
        if job in self._unstarted:
            self._unstarted.remove(job)
            self.router.withdraw(job)
            flight = self._flights.pop(job)
            flight.refused = True
            flight.end(self._clock.now)
            self._pump()

    def _pump(self) -> None:
        while placement := self.router.next_placement(self._now()):
            self._unstarted.discard(placement.job)
            if self._scenario.replicas > 1:
                self._clock.after(self._scenario.lag_s / 2, self._confirm, placement)
            else:
                self._send(placement)
        wake_at = self.router.wake_at()
        if wake_at is not None and (at := wake_at * self._scenario.speed + 1e-9) < self._alarm_at:
            self._alarm_at = at
            self._clock.after(at - self._clock.now, self._ring, at)

    def _ring(self, at: float) -> None:
        if at == self._alarm_at:
            self._alarm_at = math.inf
            self._pump()

    def _confirm(self, placement: Placement) -> None:
        attempt = self._refusals.pop(placement.job, 0) + 1
        if self._ledger.settle(placement.claims, placement.bookings, insist=attempt >= _ATTEMPTS):
            self._clock.after(self._scenario.lag_s / 2, self._send, placement)
        else:
            self._refusals[placement.job] = attempt
            self._clock.after(self._scenario.lag_s, self._retract, placement)

    def _retract(self, placement: Placement) -> None:
        self.router.retract(placement, self._now())
        self._pump()

    def _send(self, placement: Placement) -> None:
        flight = self._flights[placement.job]
        if placement.prefill is None:
            self._decode(placement)
            return
        tokens = flight.request.input_tokens
        if placement.slice_tokens:  # on a page's edge: the model's coarse pages would waste half of one
            tokens = min(tokens, placement.slice_tokens // PAGE_TOKENS * PAGE_TOKENS)
        self._engines[placement.prefill].prefill(flight, tokens, partial(self._prefilled, placement, tokens))

    def _reported(self, cached: int) -> int | None:
        return cached if self._scenario.reports_cached else None

    def _prefilled(self, placement: Placement, tokens: int, cached: int) -> None:
        self.router.prefilled(placement, tokens, self._reported(cached), self._now())
        if placement.decode is None:
            self.router.submit(placement.job, self._now())
        else:
            self._estimator.learn(placement.job.prompt, tokens)
            self._decode(placement)
        self._pump()

    def _decode(self, placement: Placement) -> None:
        router, flight, whole = self.router, self._flights.pop(placement.job), placement.prefill is None
        tokens, output = flight.request.input_tokens, flight.request.output_tokens

        def first_token() -> None:
            if whole:
                router.prefilled(placement, None, None, self._now())
                self._pump()

        def end(cached: int) -> None:
            if whole:
                self._estimator.learn(placement.job.prompt, tokens)
            reported = self._reported(cached)
            router.finished(
                placement, self._now(), prompt_tokens=tokens, cached_tokens=reported, output_tokens=output
            )
            self._pump()

        assert placement.decode is not None
        stream = Stream(
            flight, first_token, end, lambda sent: router.decoded(placement, sent, self._now()), whole
        )
        self._engines[placement.decode].decode(stream)
