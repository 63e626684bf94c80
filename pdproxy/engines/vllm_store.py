"""vLLM over a shared store, such as Mooncake Store or LMCache: decode finds the KV by the prompt alone."""

from typing import Any

from pdproxy.engines.base import Leg, Peer, Request
from pdproxy.engines.vllm import Vllm, unsplit_prefill


class VllmStore(Vllm):
    lease_s = None
    trusts_kv = False

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        return self.leg(request, prefill, unsplit_prefill(request))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg:
        return self.whole_leg(request, decode)
