"""Another region as a destination. It retries and resumes on its own engines; we pass its answer on.

Only a lost connection is ours to mend. Before any output the request spills, and after that it is replayed.
"""

import asyncio
import math
from time import monotonic

from pdproxy.apis.continuation import NotProven, Reason
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.splice import Diverged
from pdproxy.apis.usage import Usage
from pdproxy.fleet.health import State
from pdproxy.flow.attempt import Attempt, RunAttempts, timed_out
from pdproxy.flow.attempts import forward
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import AttemptFailed, Cause, broken_stream, by_status, region_failed
from pdproxy.flow.history import PromptHistory
from pdproxy.flow.record import AttemptRecord
from pdproxy.flow.relay import Relay
from pdproxy.flow.resume import NotResumed, plan_replay
from pdproxy.flow.silence import Silence
from pdproxy.front import deferred
from pdproxy.regions.charges import ask_charge
from pdproxy.regions.peer import Peer
from pdproxy.regions.tokens import PeerToken, body_digest
from pdproxy.upstream.exchange import Exchange, Fault, UpstreamError

_BYTES_PER_TOKEN = 4
_SILENCE_IN_KEEP_ALIVES = 3


class _ConnectionLost(AttemptFailed):
    """A new connection may do, since a pooled one can be stale, and the region may have other replicas."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class PeerDestination:
    """The methods are those of a `Destination`."""

    may_route = True

    def __init__(self, peer: Peer, history: PromptHistory, *, must_queue: bool) -> None:
        self.peer = peer
        self.history = history
        self.must_queue = must_queue

    async def enter(self, context: RequestContext) -> RequestContext:
        context.progress.pool = ""
        context.editor.start(context.body, frozenset())
        return context

    async def schedule(self, context: RequestContext, run: RunAttempts) -> Attempt:
        return PeerAttempt(context, self)

    async def check_retry(self, context: RequestContext, attempt: Attempt, failure: AttemptFailed) -> None:
        """Before any output, only a stale connection comes here. The attempt after it takes a new one.

        The first replay does not go by the region's health, since its checks may have lost their link too.
        """
        replays = len(context.progress.resumes)
        is_spent = replays + 1 >= context.deadlines.settings.max_attempts
        is_gone = replays > 0 and self.peer.health.state is not State.UP
        if not context.writer.can_restart and (is_spent or is_gone):
            raise NotResumed(Reason.REGION_LOST)

    async def plan_resume(self, context: RequestContext, run: RunAttempts) -> None:
        """No engine here can prove a continuation right."""
        plan_replay(context, NotProven(Reason.REGION_LOST))
        self.must_queue = True  # It cannot spill any more.

    def leave(self, context: RequestContext) -> None:
        context.end_answer()


class PeerAttempt(Attempt):
    _exchange: Exchange
    _token: PeerToken
    _deadline: asyncio.TimerHandle

    def __init__(self, context: RequestContext, destination: PeerDestination) -> None:
        self._peer = peer = destination.peer
        super().__init__(
            context, AttemptRecord("region", now := monotonic(), now, "region", region=peer.name)
        )
        self._history = destination.history
        self._must_queue = destination.must_queue
        self._relay = Relay(context.events, context.writer, self._on_progress)
        # That region sends something every keep_alive_s, so a connection that brings nothing is dead.
        self._silence_s = _SILENCE_IN_KEEP_ALIVES * peer.status.keep_alive_s
        self._overdue = False

    async def _carry_out(self) -> None:
        context, deadlines = self.context, self.context.deadlines
        self._exchange = exchange = self._send()
        allowed_s = deadlines.attempt_s(context.body.size_bytes // _BYTES_PER_TOKEN)
        silence_s = min(self._silence_s, allowed_s) if context.stream else self._silence_s
        self._silence = Silence(silence_s, self._silence_s, exchange.reads, context.writer, self._on_silence)
        if context.stream:  # While keep-alives arrive, that region gets time to queue and to retry.
            allowed_s = context.queue_left_s() + deadlines.settings.max_attempts * allowed_s
        else:  # No first token shows, so the limit is that of the whole answer.
            allowed_s = math.inf if context.flex else deadlines.request_left_s()
        self._deadline = asyncio.get_running_loop().call_later(allowed_s, self._on_deadline)
        await exchange.wait()
        try:
            self._conclude(exchange)
        except EngineError as error:
            if error.payload is None:
                raise self._lost() from None
            likely = error.status if context.writer.can_restart else broken_stream().status
            status, headers, body = deferred.unwrap_event(error.payload, likely)
            raise by_status(status, body, headers, None) from None
        except Diverged:
            raise NotResumed(Reason.DIVERGED) from None

    def _send(self) -> Exchange:
        context, peer, parts = self.context, self._peer, self.context.body.parts()
        self._token = token = PeerToken(
            peer.signer.region,
            peer.name,
            context.tenant,
            context.session,
            context.priority,
            context.share,
            context.group,
            self._must_queue,
            context.route,
            body_digest(parts),
            heartbeat=True,
            flex=context.flex,
            billed=context.needs_usage and context.is_metered,
        )
        headers = context.headers | peer.signer.headers(token) | {"X-Request-Id": context.id}
        context.events.begin(context.progress.splice)
        on_events = self._relay.feed if context.stream else None
        exchange = peer.origin.post(
            context.route, headers, parts, on_events, fresh=bool(context.progress.retries)
        )
        self._relay.attach(exchange)
        peer.on_silence.add(exchange.abort)
        return exchange

    def _on_progress(self, tokens: int) -> None:
        if self.record.first_token_at is None and self._silence:
            self.record.first_token_at, self._silence.limit_s = monotonic(), self._silence_s
            self._deadline.cancel()

    def _on_silence(self) -> None:
        self._peer.origin.close_idle()  # Whatever cut this connection has probably cut those too.
        self._exchange.abort()

    def _on_deadline(self) -> None:
        self._overdue = True
        self._exchange.abort()

    def _conclude(self, exchange: Exchange) -> None:
        context, error = self.context, exchange.error
        if isinstance(error, UpstreamError):
            if self._overdue and not context.stream:
                raise timed_out()
            if error.fault is Fault.STALE:
                raise _ConnectionLost(Cause.STALE)
            self._peer.health.breaker.failed(monotonic())
            raise self._lost()
        if error is not None:
            raise error
        self._peer.health.breaker.succeeded()
        status, headers, body = exchange.status, exchange.headers, exchange.body
        if headers.get(b"content-type") == deferred.CONTENT_TYPE:
            try:
                status, headers, body = deferred.unwrap(body)
            except ValueError:
                raise self._lost() from None
        if status != 200:
            raise by_status(status, body, headers, None)
        if exchange.streaming:
            context.events.close()
        elif context.stream:
            raise self._lost()
        elif context.generates:
            context.writer.reply(200, context.editor.edit_whole(body))
        else:
            forward.deliver(context, body)

    def _lost(self) -> Exception:
        return region_failed() if self.context.writer.can_restart else _ConnectionLost(Cause.DROPPED)

    def _has_unseen_work(self) -> bool:
        return self._token.billed and self._exchange.sent and self.context.writer.can_restart

    async def _end_abandoned(self, error: BaseException) -> None:
        self._end(error)
        await self._take_charge()

    async def _end_unanswered(self, error: BaseException) -> None:
        self._end(error)
        if isinstance(error, Refusal) and error.is_invalid and self._has_unseen_work():
            self.context.meter.blame_request()
            await self._take_charge()

    async def _take_charge(self) -> None:
        prompt, cached, output, _ = await ask_charge(self._peer, self._token)
        if prompt:
            self.context.meter.add_answer(Usage(prompt, cached, None, output))
            self.context.progress.prompt = None  # That may be only a part of it, so no length is learned.

    def _end(self, error: BaseException | None) -> None:
        context, exchange = self.context, self._exchange
        self._peer.on_silence.discard(exchange.abort)
        super()._end(error)
        self._deadline.cancel()
        self._relay.detach()
        exchange.abort()
        exchange.error = None
        del self._relay, self._deadline  # A cycle would keep the prompt in memory.
        if context.generates and context.needs_usage and (error is not None or context.lost_its_usage):
            expected = self._history.expected_hit(context.read_first_prompt(), monotonic())
            context.meter.disturbed(expected, may_have_computed=not context.writer.can_restart)
