"""One call to a prefill endpoint, which only puts the start of a long prompt in its cache."""

from time import monotonic

from pdproxy.apis.errors import Refusal
from pdproxy.flow.attempts.generation import GenerationAttempt


class Slice(GenerationAttempt):
    async def _carry_out(self) -> None:
        prefill, job, tokens = self.prefill, self.context.job, self.placement.slice_tokens or 0
        assert prefill is not None
        leg = self._handshake.slice_leg(self._request, prefill.peer, tokens, tokens / job.prompt.tokens)
        if leg is None:
            job.sliceable = False
            return
        exchange = self._legs.send(prefill, leg)
        try:
            await self._legs.outcome(exchange, prefill)
            _, usage = self._read(exchange, prefill)
        except Refusal:  # The fault may be the slice's own. The real leg will tell.
            self._legs.check()
            job.sliceable = False
            return
        self.record.prefilled_at, self.record.cached_tokens = monotonic(), usage.cached
        self.context.meter.add_slice(usage)
        self.dispatcher.prefilled(self.placement, usage)
