"""One replica of pdproxy: its own routing code, told only what the real proxy would know."""

import math
from collections.abc import Sequence
from functools import partial

from pdproxy.routing.claims import Role
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.router import Job, Placement, Router, Spec
from pdproxy.routing.settings import RoutingSettings
from pdsim.model.engine import Engine, Stream
from pdsim.model.flight import Flight
from pdsim.model.ledger import LaggingLedger, Truth
from pdsim.model.legs import send_slice, send_split, send_whole
from pdsim.model.prompts import read_prompt
from pdsim.model.scenario import Scenario

_ATTEMPTS = 3
_RETRY_AFTER_S = 1.0


class Replica:
    def __init__(self, scenario: Scenario, truth: Truth) -> None:
        self._scenario = scenario
        self._clock = truth.clock
        self._engines: dict[str, Engine] = {}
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
        }
        self.router = Router(RoutingSettings.model_validate(settings | scenario.routing), self._ledger)

    def set_endpoints(self, prefills: Sequence[Engine], decodes: Sequence[Engine]) -> None:
        self._engines |= {engine.name: engine for engine in (*prefills, *decodes)}
        specs = [self._spec(engine, Role.PREFILL) for engine in prefills]
        self.router.set_endpoints(
            specs + [self._spec(engine, Role.DECODE) for engine in decodes], self._now()
        )
        self._pump()

    def _spec(self, engine: Engine, role: Role) -> Spec:
        """What the real proxy would read from the engine."""
        scenario, hardware = self._scenario, engine.hardware
        return Spec(
            engine.name,
            role,
            capacity_tokens=hardware.kv_tokens if scenario.reports_capacity else None,
            caches=hardware.prefix_cache,
            serves_whole=scenario.engine == "vllm" or not scenario.prefills,
        )

    def end_session(self, session: str) -> None:
        """pdproxy is not told when a session ends."""

    def _now(self) -> float:
        return self._clock.now / self._scenario.speed

    def serve(self, flight: Flight) -> None:
        request, prompt = flight.request, read_prompt(flight, self._estimator)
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
            flight.on_refusal(flight, _RETRY_AFTER_S)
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
        job, engines = placement.job, self._engines
        flight = self._flights[job]
        tokens = flight.request.input_tokens
        if placement.prefill is None:
            assert placement.decode is not None
            send_whole(engines[placement.decode], self._stream(placement))
        elif placement.slice_tokens:
            page = self._scenario.page_tokens  # The model's coarse pages would otherwise waste half of one.
            tokens = min(
                tokens, max(page, placement.slice_tokens * tokens // job.prompt.tokens // page * page)
            )
            done = partial(self._prefilled, placement, tokens)
            send_slice(engines[placement.prefill], flight, tokens, done, first=job.warmed is None)
        else:
            assert placement.decode is not None
            done = partial(self._prefilled, placement, tokens)
            send_split(engines[placement.prefill], engines[placement.decode], self._stream(placement), done)

    def _reported(self, cached: int) -> int | None:
        return cached if self._scenario.reports_cached else None

    def _prefilled(self, placement: Placement, tokens: int, cached: int) -> None:
        self.router.prefilled(placement, tokens, self._reported(cached), self._now())
        if placement.slice_tokens:
            self.router.submit(placement.job, self._now())
        else:
            self._estimator.learn(placement.job.prompt, tokens)
        self._pump()

    def _stream(self, placement: Placement) -> Stream:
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

        return Stream(flight, first_token, end, lambda sent: router.decoded(placement, sent, self._now()))
