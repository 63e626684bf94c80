"""SGLang: both legs go at once and meet in a room on the prefill's bootstrap server."""

from typing import Any

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Facts, Handshake, Leg, Peer, Request, kv_layout, unstreamed

DEFAULT_BOOTSTRAP_PORT = 8998


class Sglang(Handshake):
    concurrent = True
    serves_whole = False
    pins_ranks = True
    paths = frozenset(APIS)
    health_paths = ("/ready", "/health")  # Its /health generates a token, and takes a second or more.
    facts_path = "/server_info"
    vitals_paths = ("/v1/loads", "/metrics")

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        return Leg(
            request.api.path, body if peer.rank is None else body.edited({"routed_dp_rank": peer.rank})
        )

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        # Unstreamed, prefill answers with a truthful status. It stops after one token by itself.
        return self.leg(request, prefill, unstreamed(_in_room(request, prefill)))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg:
        return self.leg(request, decode, _in_room(request, prefill))

    def can_split(self, api: Api, body: Body) -> bool:
        if api.name == "completions" and body.flag("echo") and body.integer("logprobs"):
            raise Refusal(
                400,
                "unsupported",
                "SGLang's decode server cannot give the prompt's logprobs on /v1/completions, since prefill "
                "runs elsewhere. Use /generate with `return_logprob`.",
            )
        if (body.raw("sampling_params") or b"").startswith(b"[") and b'"n"' in body.fields["sampling_params"]:
            raise Refusal(
                400, "unsupported", "To set `n`, give one `sampling_params` object for all prompts."
            )
        return api.choices(body) == 1  # The samples of one prompt would share a room.

    def can_continue(self, api: Api) -> bool:
        return api.name in ("chat", "completions")

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        info = loads(raw)  # It holds the engine's keys too: take what is needed, and keep nothing else.
        keeps_cache = prefill or info.get("disaggregation_decode_enable_radix_cache")
        return Facts(
            capacity_tokens=count(info, "max_total_num_tokens"),
            caches=bool(keeps_cache) and not info.get("disable_radix_cache"),
            bootstrap_port=count(info, "disaggregation_bootstrap_port"),
            boot_id=str(info["random_seed"]) if "random_seed" in info else None,
            ranks=(count(info, "dp_size") or 1) * (count(info, "attn_dp_size") or 1),
            kv_layout=kv_layout(page_size=info.get("page_size"), kv_dtype=info.get("kv_cache_dtype")),
        )


def _in_room(request: Request, prefill: Peer) -> Body:
    room = request.number  # Room 0 never completes, and prompt i of a batch takes room + i.
    port = prefill.bootstrap_port or prefill.facts.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    fields: dict[str, Any] = {"bootstrap_host": prefill.host, "bootstrap_port": port}
    if prefill.rank is not None:
        # A release that lacks this field takes the rank from the room.
        fields["disagg_prefill_dp_rank"] = prefill.rank
        room += prefill.rank - room % prefill.facts.ranks
    return request.body.edited(fields | {"bootstrap_room": room})
