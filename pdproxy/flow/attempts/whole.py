"""One call to a decode endpoint, which computes the prompt too."""

from pdproxy.flow.attempts.generation import GenerationAttempt


class Whole(GenerationAttempt):
    async def _carry_out(self) -> None:
        decode = self.decode
        assert decode is not None
        await self._answer(decode, self._handshake.whole_leg(self._request, decode.peer))
