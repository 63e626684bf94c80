"""vLLM with the Mooncake Transfer Engine: the legs share a transfer id, and decode is told whom to ask.

The legs are sequential, since only prefill's answer shows whether it kept the KV. Decode would wait eight
minutes for KV that was not kept.
"""

from dataclasses import replace
from typing import Any

from pdproxy.apis.body import REMOVE
from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Facts, Leg, Peer, Request
from pdproxy.engines.vllm import Vllm, for_decode, for_prefill
from pdproxy.engines.vllm_facts import RANK_NAMES, rank_name

DEFAULT_BOOTSTRAP_PORT = 8998
_ENGINE_IDS = "engine_ids"
# Prefill keeps the KV only when it stops at its limit.
_NO_EARLY_END = {"ignore_eos": True, "stop_token_ids": REMOVE, "stop": REMOVE, "stop_sequences": REMOVE}


class VllmMooncake(Vllm):
    lease_s = 480.0
    refuses_expired_kv = True  # Prefill sends only what it still holds.

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": request.id}
        body = for_prefill(request, request.api.with_sampling(request.body, _NO_EARLY_END), params)
        return self.leg(request, prefill._replace(rank=_rank(request, prefill)), body)

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        rank = _rank(request, prefill)
        engine_id = prefill.facts.details.get(_ENGINE_IDS, {}).get(rank)
        if engine_id is None or (prefill.facts.ranks > 1 and rank_name(prefill.facts, rank) is None):
            return None
        if prefill_answer.get("stop_reason") == "end_turn":  # /v1/messages has no `ignore_eos`.
            return None
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": request.id,
            "remote_engine_id": engine_id,
            "remote_bootstrap_addr": _bootstrap_address(prefill),
        }
        return self.leg(request, decode, for_decode(request, params, prefill_answer))

    def bootstrap_url(self, prefill: Peer) -> str:
        return f"{_bootstrap_address(prefill)}/query"

    def read_bootstrap(self, raw: bytes, facts: Facts) -> Facts:
        engine_ids = {int(rank): str(entry["engine_id"]) for rank, entry in loads(raw).items()}
        ranks = facts.ranks if facts.details.get(RANK_NAMES) else max(1, len(engine_ids))
        if not engine_ids.keys() >= set(range(ranks)):
            raise ValueError("a rank has yet to register")
        return replace(facts, ranks=ranks, details={**facts.details, _ENGINE_IDS: engine_ids})


def _bootstrap_address(prefill: Peer) -> str:
    return f"http://{prefill.host}:{prefill.bootstrap_port or DEFAULT_BOOTSTRAP_PORT}"


def _rank(request: Request, prefill: Peer) -> int:
    """Decode must be told the rank, so the engine may not choose it."""
    return request.number % prefill.facts.ranks if prefill.rank is None else prefill.rank
