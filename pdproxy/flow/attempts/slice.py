"""An attempt that only puts the start of a long prompt in a prefill endpoint's cache."""

import asyncio
from time import monotonic

from pdproxy.apis import APIS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.attempts.generation import GenerationAttempt
from pdproxy.flow.failure import Cause, Failure, is_refusal
from pdproxy.flow.slicer import Slicer
from pdproxy.flow.tokenizer import refuse_if_too_long, tokenize
from pdproxy.upstream.exchange import Exchange


class Slice(GenerationAttempt):
    """If the slice cannot be made, or the engine refuses it, the rest of the prompt is sent in full."""

    async def _carry_out(self) -> None:
        prefill, placement, job = self.prefill, self.placement, self.context.job
        slicer = self.context.progress.slicer
        assert prefill is not None and placement.slice_tokens is not None and slicer is not None
        if not slicer.has_asked and (usage := await self._examine(prefill, slicer)) is not None:
            return self._done(usage, job.prompt.tokens)
        try:
            # The legs of a split slice each get their own rank later.
            peer = prefill.peer if self.decode is None else prefill.peer._replace(rank=None)
            ends = placement.expected_cached, placement.slice_tokens
            cut = await asyncio.to_thread(slicer.cut, self._request, peer, *ends)  # It may read every turn.
            if cut is None:
                job.sliceable = False
                return None
            usage = await self._compute(prefill, cut.leg)
        except (Refusal, Failure) as error:
            self._legs.check()
            # The fault may be the slice's own, such as a route that is not there. The real request will tell.
            if isinstance(error, Refusal) or is_refusal(error.status):
                job.sliceable = False
                return None
            job.sliceable &= error.cause is not Cause.ERROR
            raise
        else:
            self._done(usage, job.prompt.tokens if slicer.is_whole(usage.prompt) else cut.covered_tokens)

    async def _examine(self, prefill: Endpoint, slicer: Slicer) -> Usage | None:
        """Get the prompt's tokens, and raise the engine's Refusal now if the request is too long.

        Every slice of such a prompt would be accepted, and only the real request refused. Returns a usage if
        the engine computed the prompt when it was asked about its length.
        """
        api, body, _ = self._request
        tokens = await tokenize(self._handshake, prefill, api, body)
        slicer.learn(tokens)
        return await refuse_if_too_long(self.pool, prefill, api, body, tokens)

    async def _compute(self, prefill: Endpoint, leg: Leg) -> Usage:
        self._request = self._request._replace(api=APIS.get(leg.path, self._request.api), body=leg.body)
        if self.decode is None:
            await self._legs.outcome(exchange := self._send_prompt(prefill, leg), prefill)
        else:
            exchange = await self._send_split(prefill, self.decode)
        return self._read(exchange, prefill)[1]

    async def _send_split(self, prefill: Endpoint, decode: Endpoint) -> Exchange:
        """Send the slice as an ordinary request with concurrent legs. Returns prefill's exchange."""
        first, second = self._send_together(self._legs.send)

        def end_if_decode_failed() -> None:
            if not first.done and (error := self._legs.verdict(second, decode)):
                self._legs.fail(error)

        second.on_done = end_if_decode_failed
        try:
            await self._legs.outcome(first, prefill)
            await self._legs.outcome(second, decode)
        finally:
            second.on_done = None
        return first

    def _done(self, usage: Usage, covered_tokens: int) -> None:
        self.record.prefilled_at, self.record.cached_tokens = monotonic(), usage.cached
        if not usage.prompt:  # Its work cannot be subtracted from the hit that the real request will find.
            self.context.meter.disturbed(self._expected_hit(), may_have_computed=True)
        self.context.meter.add_slice(usage)
        self.placement.slice_tokens = covered_tokens
        self.dispatcher.prefilled(self.placement, usage)
