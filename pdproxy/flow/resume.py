"""Planning how a broken stream goes on: continue it if that is proven right, else replay it, else end it.

docs/failures.md has the rules, and apis/continuation.py the proof. This file makes the calls that it needs.
"""

import asyncio
from contextlib import suppress
from functools import partial

import structlog

from pdproxy.apis import APIS, continuation
from pdproxy.apis.body import Body
from pdproxy.apis.continuation import NotProven, Probe, Reason
from pdproxy.apis.errors import Refusal
from pdproxy.apis.splice import Splice, Transcript, is_repeatable
from pdproxy.apis.usage import Usage
from pdproxy.common.ids import random_id
from pdproxy.engines.base import Handshake, Request, one_token
from pdproxy.fleet.pool import Pool
from pdproxy.flow.aside import ask
from pdproxy.flow.attempt import Serve
from pdproxy.flow.attempts.count_input import as_prompt, tokenize_in_pool
from pdproxy.flow.context import RequestContext
from pdproxy.flow.failure import broken_stream
from pdproxy.flow.writer import BufferWriter

_TOKENIZE_TIMEOUT_S = 10.0
_MAX_LOGGED_FIELD_LENGTH = 64

log = structlog.get_logger()


class NotResumed(Refusal):
    """The error that ends a stream in mid-answer. The client is not told `why`."""

    def __init__(self, why: Reason) -> None:
        broken = broken_stream()
        super().__init__(broken.status, broken.reason, broken.message)
        self.why = why


def needs_counts(context: RequestContext, handshake: Handshake, body: Body) -> bool:
    """A stream can be continued only if each of its events says how many tokens have been generated."""
    api = context.api
    if not (
        context.deadlines.settings.resume and handshake.can_continue(api) and context.progress.splittable
    ):
        return False
    if api.prompts(body) > 1 or continuation.field_in_the_way(body):
        return False
    return handshake.counts_cheaply(api, body)


def ending_of(context: RequestContext, refusal: Refusal) -> Refusal:
    """The error for a client that already has output. The reason goes into the request's log line."""
    if context.progress.splice is not None and not isinstance(refusal, NotResumed):
        if refusal.status < 500:  # The request that the engine refused was ours, not the client's.
            refusal = NotResumed(Reason.UNSUPPORTED)
        elif refusal.reason == "stream_broken":
            refusal = NotResumed(Reason.DIVERGED)
    context.progress.not_resumed = refusal.why if isinstance(refusal, NotResumed) else Reason.ENGINES_FAILED
    return refusal


async def plan_resume(context: RequestContext, pool: Pool, serve: Serve) -> None:
    """Set the request up for its next attempt, or raise the Refusal that ends the stream."""
    try:
        await _Continuation(context, pool, serve, _transcript(context)).plan()
    except NotProven as doubt:
        plan_replay(context, doubt)
    else:
        context.progress.resumes.append("continue")


def plan_replay(context: RequestContext, doubt: NotProven) -> None:
    """The same for a stream that cannot be continued. `doubt` says why not."""
    replays = is_repeatable(context.body, transcript := _transcript(context))
    field = doubt.field and doubt.field[:_MAX_LOGGED_FIELD_LENGTH]
    log.info("not_continued", request_id=context.id, reason=doubt.reason, field=field, replayed=replays)
    if not replays:
        raise NotResumed(doubt.reason) from None
    context.progress.splice = Splice(context.api, transcript)
    context.meter.resumed(0)
    context.progress.resumes.append("replay")


def _transcript(context: RequestContext) -> Transcript:
    """What the client has. Raises NotResumed if neither method can go on from that."""
    api, body, transcript = context.api, context.body, context.events.transcript
    if not context.deadlines.settings.resume:
        raise NotResumed(Reason.TURNED_OFF)
    if api.choices(body) * api.prompts(body) > 1:
        raise NotResumed(Reason.SEVERAL_CHOICES)
    if api.is_for_trainers:  # Its events are not taken apart, so a replay could not be checked.
        raise NotResumed(Reason.UNSUPPORTED)
    if context.events.is_tainted:
        raise NotResumed(Reason.ENGINES_FAILED)
    if transcript is None:
        raise NotResumed(Reason.TOO_LONG)
    return transcript


class _Continuation:
    def __init__(self, context: RequestContext, pool: Pool, serve: Serve, transcript: Transcript) -> None:
        self._context = context
        self._pool = pool
        self._serve = serve
        self._transcript = transcript

    async def plan(self) -> None:
        """Raises NotProven, having changed nothing that a replay depends on."""
        context = self._context
        if not self._pool.handshake.can_continue(context.api):
            raise NotProven(Reason.UNSUPPORTED)
        text = continuation.plain_text(context.body, self._transcript)
        body = self._continued(text)
        if (generated := context.events.generated) is None:
            raise NotProven(Reason.UNCOUNTED)
        # The probe comes first, because it waits out an outage and finds an endpoint that works.
        original, usage = await self._probe(context.body)
        # If the broken attempt was not split, nothing has counted the prompt.
        context.meter.add_prefill(usage)
        text_ids = await self._token_ids(text)
        continuation.check_nothing_hidden(text_ids, generated)
        await self._check_defaults()
        try:
            await self._go_on_from(text, text_ids, body, original)
        except NotProven as doubt:
            # Some templates trim a message. The engine must then generate the same whitespace again.
            lead = text.rstrip()
            if doubt.reason is not Reason.PROMPT_DIFFERS or lead in ("", text):
                raise
            await self._go_on_from(lead, await self._token_ids(lead), self._continued(lead), original)

    async def _go_on_from(self, lead: str, lead_ids: list[int], body: Body, original: Probe) -> None:
        context, api = self._context, self._context.api
        limit = api.limit(context.body)
        if limit is not None and len(lead_ids) >= limit:
            raise NotProven(Reason.LIMIT_REACHED)
        continued, _ = await self._probe(body)
        continuation.check_continued_prompt(original, continued, lead_ids)
        context.meter.resumed(len(lead_ids))
        rest = body if limit is None else api.with_limit(body, limit - len(lead_ids))
        context.progress.splice = Splice(api, self._transcript, lead, rest)

    async def _check_defaults(self) -> None:
        """A server's own penalties and output limit would start again at the break."""
        context, pool = self._context, self._pool
        # It has just answered the probe.
        decode = pool.endpoints.get(context.progress.attempts[-1].decode or "")
        request = Request(context.api, context.body, random_id())
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_TOKENIZE_TIMEOUT_S, context.deadlines.attempt_s(0))):
                if decode and await pool.handshake.has_plain_defaults(request, partial(ask, decode)):
                    return
        raise NotProven(Reason.SERVER_DEFAULTS)

    def _continued(self, text: str) -> Body:
        body = self._context.api.continued(self._context.body, text)
        if body is None:
            raise NotProven(Reason.UNSUPPORTED)
        return body

    async def _token_ids(self, text: str) -> list[int]:
        context = self._context
        timeout_s = 2 * min(_TOKENIZE_TIMEOUT_S, context.deadlines.attempt_s(0))
        api, body = APIS["/v1/completions"], as_prompt(context.body, text)
        tokens = await tokenize_in_pool(context, self._serve, api, body, timeout_s)
        if not (tokens and tokens.ids):
            raise NotProven(Reason.NO_TOKEN_IDS)
        return tokens.ids

    async def _probe(self, body: Body) -> tuple[Probe, Usage]:
        """Ask the pool for one token. That also warms the cache for the attempt that follows."""
        api, writer = self._context.api, BufferWriter()
        helper = self._context.helper(one_token(api, body, continuation.PROBE_FIELDS), writer)
        try:
            await self._serve(helper)
        except Refusal as refusal:
            if refusal.reason == "engine_refused":
                raise NotProven(Reason.UNSUPPORTED) from None
            raise
        return continuation.read_probe(writer.body), helper.meter.reported()
