"""vLLM with NIXL in push mode: decode tells prefill where to write the KV.

Prefill pairs the legs by their request id. They are sequential, since only the params in prefill's answer
let decode renew the lease while it waits for room.
"""

from pdproxy.apis.body import Body
from pdproxy.engines.base import Leg, Peer, Request, shortened
from pdproxy.engines.vllm import Vllm


class VllmPush(Vllm):
    pushes = True
    refuses_expired_kv = True  # Prefill writes only what it still holds.

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        if request.api.name == "responses":  # This route ignores X-Request-Id.
            body = body.edited({"request_id": f"resp_{request.id}"})
        return super().leg(request, peer, body)

    def release_leg(self, decode_leg: Leg) -> Leg:
        return shortened(decode_leg)  # Only a transfer frees the blocks.
