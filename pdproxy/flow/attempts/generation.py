"""An attempt on endpoints that routing has booked: the steps that every order of legs is made of."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

import structlog

from pdproxy.apis.answer import SHAPE_ERRORS, read_answer
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError, Json
from pdproxy.apis.expected_hit import ExpectedHit
from pdproxy.apis.prompt import truncates
from pdproxy.apis.rawjson import dumps
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.common.ids import random_id
from pdproxy.engines.as_events import as_events
from pdproxy.engines.base import Leg, Peer, Request
from pdproxy.engines.vitals import Vitals
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.progress import Call
from pdproxy.fleet.work_done import Witness
from pdproxy.flow import pulls
from pdproxy.flow.attempt import EngineAttempt
from pdproxy.flow.context import RequestContext
from pdproxy.flow.dispatch import Dispatcher
from pdproxy.flow.failure import Cause, Failure, classified
from pdproxy.flow.history import PromptHistory
from pdproxy.flow.record import AttemptRecord
from pdproxy.flow.relay import Relay
from pdproxy.flow.slots import HeldSlots
from pdproxy.routing.jobs import Placement
from pdproxy.upstream.exchange import Exchange

FREE_HANG_UP_S = 0.25
"""Where no counters tell, an engine is taken to have begun a prompt once it has had it for this long."""
_MOST_TAKEN_BACK = 3  # Each time costs a prefill, although one that finds the prompt cached.

log = structlog.get_logger()


class GenerationAttempt(EngineAttempt):
    def __init__(
        self,
        context: RequestContext,
        record: AttemptRecord,
        dispatcher: Dispatcher,
        placement: Placement,
        history: PromptHistory,
    ) -> None:
        pool, prefill = dispatcher.pool, None
        if record.prefill:  # One that only holds KV has no booking, and may have left the pool.
            handoff = context.progress.handoff
            prefill = handoff.prefill if handoff else pool.endpoints[record.prefill]
        decode = pool.endpoints[record.decode] if record.decode else None
        super().__init__(context, record, pool, prefill, decode, context.job.prompt.cautious_tokens)
        self.dispatcher = dispatcher
        self.placement = placement
        self._history = history
        self._relay: Relay | None = None
        self._first_position = context.events.position
        # An engine whose marks never agree with its own version must not fail every attempt.
        is_checked = not (pool.unsplit or self.is_probe or Cause.WEIGHTS in context.progress.retries)
        context.editor.begin_attempt(record.version.weights if is_checked else None)
        if decode is not None:
            context.meter.limit_context(decode.facts.context_tokens)
        self._decodes_vitals: list[Vitals] = []
        self._handshake = pool.handshake
        splice = context.progress.splice
        self._request = Request(context.api, (splice and splice.body) or context.body, random_id())
        # A probe must reach an engine whose slots are all held by requests that hang.
        books_slots = pool.handshake.uses_slots and not self.is_probe
        self._slots = HeldSlots(dispatcher.slots, context) if books_slots else None

    async def _peer(self, endpoint: Endpoint) -> Peer:
        """If its engine has slots, the attempt holds one from now on."""
        return endpoint.peer if self._slots is None else await self._slots.hold(endpoint)

    def _pair(self) -> tuple[Endpoint, Endpoint]:
        assert self.prefill is not None and self.decode is not None
        return self.prefill, self.decode

    def _send_together(self, send_decode: Callable[[Endpoint, Leg], Exchange]) -> tuple[Exchange, Exchange]:
        """Send both legs at once. Each would wait minutes for the other, so a failure must end them both."""
        handshake, request, (prefill, decode) = self._handshake, self._request, self._pair()
        leg = handshake.decode_leg(request, prefill.peer, decode.peer, None)
        assert leg is not None
        first = self._legs.send(prefill, handshake.prefill_leg(request, prefill.peer, decode.peer))
        return first, send_decode(decode, leg)

    def _send_prompt(self, endpoint: Endpoint, leg: Leg) -> Exchange:
        """Send a call that only computes the prompt. It pulls the prefix, if routing has found a source."""
        placement, dispatcher = self.placement, self.dispatcher
        if placement.skips_host:
            leg = self._handshake.skipping_host(leg)
        source = self.pool.endpoints.get(placement.source) if placement.source else None
        if source is None or (pulling := dispatcher.pulls.leg(leg, endpoint, source)) is None:
            return self._legs.send(endpoint, leg)
        exchange, self.record.source = self._legs.send(endpoint, pulling), source.name
        # vLLM waits for a frozen source without end.
        allowed_s = pulls.allowed_s(placement.expected_cached, dispatcher.backlog_s(endpoint))
        deadline = asyncio.get_running_loop().call_later(allowed_s, self._give_up_pull, endpoint, source)
        exchange.on_done = deadline.cancel
        return exchange

    def _give_up_pull(self, endpoint: Endpoint, source: Endpoint) -> None:
        self.dispatcher.pulls.came_too_late(source)
        self.abort(Failure(Cause.PULL, endpoint))

    # Prefill's answer

    def _read(self, exchange: Exchange, endpoint: Endpoint) -> tuple[Any, Usage]:
        """An unstreamed answer, and those of its counts that are possible."""
        try:
            answer, usage = read_answer(
                self._request.api, exchange.body, undecoded=self._handshake.undecoded_field
            )
        except EngineError as error:
            raise classified(error, endpoint) from None
        return answer, self.context.meter.checked(usage)

    def _take_prefill(self, exchange: Exchange, prefill: Endpoint) -> Any:
        answer, usage = self._read(exchange, prefill)
        context, record, meter = self.context, self.record, self.context.meter
        if self._handshake.trusts_kv:
            context.editor.kv_tokens = usage.prompt
        self._take_mark(answer, prefill)
        record.prefilled_at, record.cached_tokens = monotonic(), usage.cached
        if prefill.facts.offloads:
            record.tier_hits = self.pool.handshake.tier_hits(answer)
        meter.add_prefill(usage)
        if self.dispatcher.events is not None and usage.prompt:
            # SGLang's Messages leaves out a count of 0.
            cached = max(0, (usage.cached or 0) - meter.sliced_computed)
            took_s = record.prefilled_at - context.progress.attempts[0].began_at
            self.dispatcher.events.prefilled(
                prefill.name, context.job.prompt.chain, usage.prompt, cached, took_s
            )
        self.dispatcher.prefilled(self.placement, usage)
        self._watch.prefilled(prefill)
        return answer

    def _take_mark(self, answer: Any, prefill: Endpoint) -> None:
        """Prefill must have run the weights whose salt it was sent, and decode must run the same."""
        editor = self.context.editor
        try:
            mark = self.context.api.weights(answer[0] if isinstance(answer, list) else answer)
        except SHAPE_ERRORS:
            return
        if mark:
            if mark != (editor.kv_weights or mark):
                raise Failure(Cause.WEIGHTS, prefill)
            editor.kv_weights, self._watch.is_marked = mark, True

    def _note_no_handoff(self) -> None:
        self.record.mode, self.context.editor.kv_tokens = "fallback", None
        self.context.progress.anomalies.append("no_handoff")

    def _final_answer(self, prefill: Endpoint, answer: Any) -> Json | None:
        try:
            return self._handshake.final_answer(self._request, answer)
        except SHAPE_ERRORS:
            raise Failure(Cause.MALFORMED, prefill) from None

    def _end_in_prefill(self, prefill: Endpoint, answer: Json) -> None:
        context = self.context
        self.record.first_token_at, self.record.decode = monotonic(), None
        context.editor.prefill_answer = None
        try:
            if context.stream:
                context.events.begin(context.progress.splice)
                context.events.feed(as_events(answer, self._request.body))
                context.events.close()
            else:
                context.writer.reply(200, context.editor.edit_whole(dumps(answer)))
        except Exception as error:
            raise classified(error, prefill) from None

    # Decode's answer

    async def _answer(self, decode: Endpoint, leg: Leg) -> None:
        exchange = self._send_decode(decode, leg)
        await self._legs.outcome(exchange, decode)
        self._deliver(exchange, decode)

    def _send_decode(
        self, decode: Endpoint, leg: Leg, on_stopped: Callable[[], None] | None = None
    ) -> Exchange:
        """With `on_stopped`, prefill has yet to answer. It is called when the stream has to wait for that."""
        context = self.context
        if self.placement.skips_host:
            leg = self._handshake.skipping_host(leg)
        if not context.stream:
            self._decodes_vitals = decode.server.counters.latest
            return self._legs.send(decode, leg)
        context.events.begin(context.progress.splice, prefill_pending=on_stopped is not None)
        self._relay = Relay(context.events, context.writer, self._on_progress, on_stopped)
        exchange = self._legs.send(decode, leg, self._relay.feed)
        self._relay.attach(exchange)
        if context.progress.retries.count(Cause.TAKEN_BACK) < _MOST_TAKEN_BACK:
            self.dispatcher.engine_queues.unstarted[self.placement] = monotonic(), self._take_back
        return exchange

    def _take_back(self) -> None:
        assert self.decode is not None
        self.abort(Failure(Cause.TAKEN_BACK, self.decode))

    def _deliver(self, exchange: Exchange, decode: Endpoint) -> None:
        context = self.context
        try:
            if exchange.streaming:
                context.events.close()
                return
            answer = context.editor.edit_whole(exchange.body) if not context.stream else None
            if answer is None:
                self._read(exchange, decode)  # It may be an error that says whose fault this is.
                raise Failure(Cause.MALFORMED, decode, exchange.status)
            context.writer.reply(200, answer)
        except EngineError as error:
            raise classified(error, decode) from None

    def _on_progress(self, output_tokens: int) -> None:
        if self.record.first_token_at is None:
            self.record.first_token_at, self.flowing = monotonic(), True
            self._watch.first_token()
            if self._silence is not None:
                self._silence.limit_s = self.context.deadlines.settings.silence_timeout_s
            if self.prefill is None:
                self.dispatcher.prefilled(self.placement, UNKNOWN)
            elif not self._handshake.concurrent:
                self._watch.let_go(self.prefill)
        self.dispatcher.decoded(self.placement, output_tokens)

    # The end

    def _worker(self) -> tuple[Endpoint, Call] | None:
        """The endpoint that has the request now, if its work is billed."""
        worker = self.prefill if self.prefill and self.record.prefilled_at is None else self.decode
        call = self._watch.call_on(worker) if worker and self.context.needs_usage else None
        return (worker, call) if worker and call else None

    async def _end_unanswered(self, error: BaseException) -> None:
        worker = self._worker()
        self._end(error)
        if worker and isinstance(error, Refusal):
            await self.charge_refusal(error, worker[0])

    def _has_unseen_work(self) -> bool:
        is_shown = self.flowing or (self.context.stream and self.record.prefilled_at is not None)
        return self._legs.reached_engine and not is_shown

    async def _end_abandoned(self, error: BaseException) -> None:
        """The engine's counters tell how much work it was."""
        if (worker := self._worker()) is None:
            self._end(error)
            return
        context, prompt_tokens = self.context, self.context.job.prompt.tokens
        witness = Witness(self.pool, *worker)
        tokens = self.placement.slice_tokens or prompt_tokens
        prefilled = self.record.prefilled_at is not None
        decodes = not (context.stream or self.placement.slice_tokens) and (prefilled or self.prefill is None)
        try:
            done = await witness.look(self._decodes_vitals if decodes else None)
            has_answered = self._take_late_answer(witness.endpoint)
        finally:
            self._end(error)
        if has_answered:
            return
        if done is None:
            done = witness.by_the_clock(FREE_HANG_UP_S, decodes=decodes)
        elif not prefilled:
            done = await witness.look_again(tokens) or done
        if done.began:
            context.meter.abandoned(min(1.0, tokens / prompt_tokens), done.most_tokens, done.output_tokens)

    def _take_late_answer(self, endpoint: Endpoint) -> bool:
        """Meter a leg that has answered while the counters were read, and that they no longer show."""
        exchange, meter = self._legs.last_to(endpoint), self.context.meter
        if not exchange.succeeded or exchange.streaming:
            return False
        try:
            usage = self._read(exchange, endpoint)[1]
        except (Failure, Refusal):
            return False
        if self.placement.slice_tokens:
            meter.add_slice(usage)
        elif endpoint is self.prefill:
            meter.add_prefill(usage)
        else:
            meter.add_answer(usage)
        return bool(usage.prompt)

    def _end(self, error: BaseException | None) -> None:
        usage = None
        try:
            if error is not None:
                self.context.meter.disturbed(
                    self._expected_hit(), may_have_computed=self._legs.may_have_computed
                )
                if isinstance(error, Failure) and error.cause is Cause.MISMATCH:
                    self._note_mismatch()
                elif isinstance(error, Failure) and error.cause is Cause.WEIGHTS:
                    self._note_other_weights()
            elif self.context.lost_its_usage:
                self.context.meter.disturbed(self._expected_hit(), may_have_computed=False)
            elif self.prefill is None and (usage := self.context.meter.uncorrected()):
                self.record.cached_tokens = usage.cached
            if weights := self.context.editor.weights:  # Its own mark is newer than our last reading.
                self.record.version = self.record.version._replace(weights=weights)
            if self._relay is not None:
                self._relay.detach()
                self._relay = None
            super()._end(error)
        finally:
            if self._slots is not None:
                self._slots.release_all()
            output = self.context.meter.reported().output if error is None else None
            self.dispatcher.finish(self.placement, usage, output)

    def _distrust_output(self) -> None:
        """Its KV may be wrong. That matters only if the client has had any of its output."""
        self.context.events.is_tainted = self.context.events.position > self._first_position

    def _note_mismatch(self) -> None:
        context, (prefill, decode) = self.context, self._pair()
        context.progress.anomalies.append("prompt_mismatch")
        self._distrust_output()
        self.pool.caches.found_wrong_kv(decode.server, self._request.body)
        # A URL may give each engine another image, and a prompt may be cut to fit each leg's limit.
        if not (context.job.prompt.media or truncates(context.body)):
            self.pool.unlike_pairs.add(context.tenant, prefill.server, decode.server)
            fix = "start both with the same model, tokenizer and chat template"
            log.error("pair_unlike", request_id=context.id, prefill=prefill.name, decode=decode.name, fix=fix)
        else:
            self.split_would_fail = True

    def _note_other_weights(self) -> None:
        context = self.context
        context.progress.anomalies.append("weights_changed")
        self._distrust_output()
        if self.decode is not None and self.decode.facts.caches and self._watch.call_on(self.decode):
            self.pool.caches.found_wrong_kv(self.decode.server, self._request.body)
        # At the second time, its answer may take longer than any weights last.
        self.split_would_fail = Cause.WEIGHTS in context.progress.retries

    def _expected_hit(self) -> ExpectedHit:
        """A share of the prompt's bytes is used, never routing's token estimate, which other tenants move."""
        prompt, endpoint = self.context.job.prompt, self.prefill or self.decode
        share = min(1.0, self.record.expected_cached_tokens / prompt.tokens)
        earlier = self._history.expected_hit(prompt, monotonic())
        is_there = share > 0 and abs(earlier.share - share) < 0.02
        # Routing sees a list of prompts as one text, which matches only up to its first new part.
        share = min(1.0, share * self.context.api.prompts(self.context.body))
        page_tokens = endpoint.facts.page_tokens if endpoint else 1
        return ExpectedHit(earlier.tokens if is_there else 0, share, page_tokens)
