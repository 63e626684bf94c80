"""One replica of pdproxy: its own routing code, told only what the real proxy would know."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pdproxy.flow.engine_queues import READ_EVERY_S
from pdproxy.flow.slicer import cut_points
from pdproxy.routing.claims import Role
from pdproxy.routing.jobs import Job, Placement, Scheduling, Spec
from pdproxy.routing.limits import Refuse
from pdproxy.routing.prompts import Estimator
from pdproxy.routing.scheduler import Scheduler, Start
from pdproxy.routing.settings import RoutingSettings
from pdsim.model.engine import Engine, Stream
from pdsim.model.flight import Flight
from pdsim.model.ledger import LaggingLedger, Truth
from pdsim.model.legs import send_slice, send_split, send_whole
from pdsim.model.prompts import read_prompt
from pdsim.model.scenario import Scenario


class Replica:
    def __init__(self, scenario: Scenario, truth: Truth) -> None:
        self._scenario = scenario
        self._clock = truth.clock
        self._engines: dict[str, Engine] = {}
        self._ledger = LaggingLedger(truth, self._now)
        self._ledger.on_room = self._run
        self._estimator = Estimator()
        self._flights: dict[Job, Flight] = {}
        self._alarm_at = math.inf
        settings = {
            "disaggregate": scenario.disaggregate,
            "ttft_target": scenario.ttft_target_s / scenario.speed,
            "tpot_target": scenario.tpot_target_s / scenario.speed,
        }
        self.scheduler = Scheduler(RoutingSettings.model_validate(settings | scenario.routing), self._ledger)
        if scenario.reports_capacity:
            self._clock.after(READ_EVERY_S, self._read_queues)

    def set_endpoints(self, prefills: Sequence[Engine], decodes: Sequence[Engine]) -> None:
        self._engines |= {engine.name: engine for engine in (*prefills, *decodes)}
        sources = self.scheduler.fleet.sources
        for name in sources.keys() - {engine.name for engine in (*prefills, *decodes)}:
            self._clock.after(self._scenario.drain_s, sources.pop, name, None)
        sources |= {engine.name: "" for engine in prefills if self._pulls(engine)}
        specs = [self._spec(engine, Role.PREFILL) for engine in prefills]
        self.scheduler.set_endpoints(
            specs + [self._spec(engine, Role.DECODE) for engine in decodes], self._now()
        )
        self._run()

    def _pulls(self, engine: Engine) -> bool:
        return self._scenario.peer_tiers and self._scenario.engine == "vllm" and bool(engine.tiers.host)

    def _spec(self, engine: Engine, role: Role) -> Spec:
        """What the real proxy would read from the engine."""
        scenario, hardware = self._scenario, engine.hardware
        spec = Spec(
            engine.name,
            role,
            capacity_tokens=hardware.kv_tokens if scenario.reports_capacity else None,
            caches=hardware.prefix_cache,
            serves_whole=scenario.engine == "vllm" or not scenario.prefills,
            server=engine.server.name,
            page_tokens=scenario.page_tokens if scenario.reports_capacity else 1,
            offloads=scenario.reports_capacity and hardware.host_tokens > 0,
            can_skip_host=scenario.engine == "vllm"
            and scenario.reports_capacity
            and hardware.host_tokens > 0,
            answers_alike=scenario.answer_alike,
            pulls=self._pulls(engine),
        )
        if not scenario.reports_settings:
            return spec
        return replace(
            spec,
            offload_tokens=hardware.host_tokens or None,
            scheduling=Scheduling.SHORTEST_FIRST if scenario.shortest_first else Scheduling.ARRIVAL_ORDER,
            step_tokens=scenario.batch_tokens,
        )

    def _read_queues(self) -> None:
        for endpoint in self.scheduler.fleet.endpoints.values():
            if endpoint.is_batch_in_question:
                engine = self._engines[endpoint.name]
                self.scheduler.queue_read(engine.name, engine.running, engine.unadmitted, self._now())
        self._run()
        self._clock.after(READ_EVERY_S, self._read_queues)

    def end_session(self, session: str) -> None:
        """pdproxy is not told when a session ends."""

    def _now(self) -> float:
        return self._clock.now / self._scenario.speed

    def serve(self, flight: Flight) -> None:
        request, prompt = flight.request, read_prompt(flight, self._estimator)
        is_flex = request.tenant == self._scenario.flex_tenant
        job = Job(
            prompt,
            request.session,
            split=bool(self._scenario.prefills),
            sliceable=True,
            tenant=request.tenant,
            priority=-is_flex,
            flex=is_flex,
        )
        self._flights[job] = flight
        self._submit(job)

    def _submit(self, job: Job) -> None:
        self.scheduler.submit(job, self._now(), self._scenario.max_wait_s / self._scenario.speed)
        self._run()

    def _run(self) -> None:
        if self.scheduler.idle:
            return
        for command in self.scheduler.commands(self._now()):
            if isinstance(command, Refuse):
                flight = self._flights.pop(command.job)
                self._clock.after(0, flight.on_refusal, flight, command.retry_after_s)
            elif self._scenario.replicas > 1:
                self._clock.after(self._scenario.lag_s / 2, self._confirm, command)
            else:
                self._send(command.placement)
        if (at := self.scheduler.wake_at * self._scenario.speed + 1e-9) < self._alarm_at:
            self._alarm_at = at
            self._clock.after(at - self._clock.now, self._ring, at)

    def _ring(self, at: float) -> None:
        if at == self._alarm_at:
            self._alarm_at = math.inf
            self._run()

    def _confirm(self, start: Start) -> None:
        placement = start.placement
        if self._ledger.settle(placement.claims, placement.bookings, force=start.force):
            self._clock.after(self._scenario.lag_s / 2, self._send, placement)
        else:
            self._clock.after(self._scenario.lag_s, self._reject, placement)

    def _reject(self, placement: Placement) -> None:
        self.scheduler.rejected(placement, self._now())
        self._submit(placement.job)

    def _send(self, placement: Placement) -> None:
        self.scheduler.confirmed(placement)
        job, engines = placement.job, self._engines
        flight = self._flights[job]
        tokens = flight.request.input_tokens
        source = engines[placement.source].tiers if placement.source else None
        flight.lent, flight.skips_host = placement.lent_by is not None, placement.skips_host
        if placement.prefill is None:
            assert placement.decode is not None
            flight.local = placement.lent_by is not Role.PREFILL
            send_whole(engines[placement.decode], self._stream(placement), source)
        elif placement.slice_tokens:
            start, end, page = placement.expected_cached, placement.slice_tokens, self._scenario.page_tokens
            if not (cut := cut_points(start, end, job.prompt.tokens, tokens, page)):
                job.sliceable = False
                self.scheduler.finished(placement, self._now())
                self._clock.after(0, self._submit, job)
                return
            tokens, placement.slice_tokens = cut
            done = partial(self._prefilled, placement, tokens)
            send_slice(engines[placement.prefill], flight, tokens, done, source, first=job.warmed is None)
        else:
            assert placement.decode is not None
            done = partial(self._prefilled, placement, tokens)
            send_split(
                engines[placement.prefill], engines[placement.decode], self._stream(placement), done, source
            )

    def _reported(self, cached: int) -> int | None:
        return cached if self._scenario.reports_cached else None

    def _prefilled(self, placement: Placement, tokens: int, cached: int) -> None:
        self.scheduler.prefilled(placement, tokens, self._reported(cached), self._now())
        if placement.slice_tokens:
            self.scheduler.finished(placement, self._now())
            self._submit(placement.job)
        else:
            self._estimator.learn(placement.job.prompt, tokens)
            self._run()

    def _stream(self, placement: Placement) -> Stream:
        scheduler, flight, whole = self.scheduler, self._flights.pop(placement.job), placement.prefill is None
        tokens = flight.request.input_tokens

        def first_token() -> None:
            if whole:
                scheduler.prefilled(placement, None, None, self._now())
                self._run()

        def end(cached: int) -> None:
            if whole:
                self._estimator.learn(placement.job.prompt, tokens)
            reported = self._reported(cached)
            scheduler.finished(placement, self._now(), tokens, reported)
            self._run()

        return Stream(flight, first_token, end, lambda sent: scheduler.decoded(placement, sent, self._now()))
