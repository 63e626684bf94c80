"""vLLM over a shared store, such as Mooncake Store or LMCache: decode finds the KV by the prompt alone."""

from typing import Any

from pdproxy.engines.base import Leg, Peer, Request, one_token, without_thinking_budget
from pdproxy.engines.vllm import Vllm


class VllmStore(Vllm):
    lease_s = None

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        return self.leg(request, prefill, without_thinking_budget(one_token(request.api, request.body)))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg:
        return self.whole_leg(request, decode)
