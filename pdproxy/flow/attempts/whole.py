"""One call to a decode endpoint, which computes the prompt too."""

from pdproxy.flow.attempts.generation import GenerationAttempt


class Whole(GenerationAttempt):
    async def _carry_out(self) -> None:
        decode = self.decode
        assert decode is not None
        # An answer may take any time, so a pull goes in a call of its own, which can have a deadline.
        if self.placement.source and (leg := self._handshake.warming_leg(self._request, decode.peer)):
            await self._legs.outcome(exchange := self._send_prompt(decode, leg), decode)
            _, usage = self._read(exchange, decode)
            self.record.cached_tokens = usage.cached
            self.context.meter.add_slice(usage)
        await self._answer(decode, self._handshake.whole_leg(self._request, await self._peer(decode)))
