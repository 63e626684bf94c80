"""vLLM with the NIXL push connector: prefill writes to the decode request that has the same id as its own."""

import asyncio

from pdsim.engine.calls import Call
from pdsim.engine.dialects.vllm import Vllm
from pdsim.engine.prompts import Json


class VllmPush(Vllm):
    transfer_mode = "push"

    async def pull(self, call: Call, params: Json) -> bool:
        if str(params["remote_request_id"]).rpartition("-")[0] != call.id:
            await asyncio.Event().wait()  # No write ever comes.
        return await super().pull(call, params)

    def leave(self, call: Call) -> None:
        """Only a transfer frees prefill's blocks."""
