"""One call to one endpoint: the whole request on decode, or a slice of its prompt on prefill."""

from time import monotonic

from pdproxy.apis.errors import Refusal
from pdproxy.flow.attempt import Attempt


class Whole(Attempt):
    async def _carry_out(self) -> None:
        decode = self.decode
        assert decode is not None
        await self._answer(decode, self._handshake.whole_leg(self._request, decode.peer))


class Slice(Attempt):
    async def _carry_out(self) -> None:
        prefill, job, tokens = self.prefill, self.errand.job, self.placement.slice_tokens or 0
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
            job.sliceable = False
            return
        self._report.slices += 1
        self._report.prefill_s += monotonic() - self._started_at
        self.errand.editor.tally.add_slice(usage)
        self.errand.dispatcher.prefilled(self.placement, usage)
