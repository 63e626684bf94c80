"""Any OpenAI-compatible server that runs prefill and decode itself."""

from typing import Any, NoReturn

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import Body
from pdproxy.engines import vllm_tokens
from pdproxy.engines.base import Ask, Handshake, Peer, Request, Tokens


class Unsplit(Handshake):
    lease_s = None
    trusts_kv = False
    paths = frozenset(APIS)
    health_paths = ("/ready", "/health", "/v1/models")  # SGLang's /health takes a second or more.
    vitals_paths = ("/v1/loads", "/slots", "/metrics")
    version_paths = ("/version", "/server_info")
    weights_paths = ("/weight_info", "/model_info")
    pause_paths = ("/is_paused",)
    alive_path = "/ping"

    def can_split(self, api: Api, body: Body) -> bool:
        return False

    async def tokenize(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        """The engine is unknown, so vLLM's routes are tried. A server without them refuses."""
        return await vllm_tokens.tokenize(request, ask)

    async def count_tokens(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        return await vllm_tokens.without_render_routes(request, ask)

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> NoReturn:
        raise AssertionError("an unsplit endpoint has no prefill leg")

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> NoReturn:
        raise AssertionError("an unsplit endpoint has no decode leg")
