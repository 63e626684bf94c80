"""vLLM with NIXL in pull mode: prefill answers with the KV's address, and decode fetches it."""

import re
from itertools import accumulate
from typing import Any

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import split_array
from pdproxy.engines.base import (
    Facts,
    Handshake,
    Leg,
    Peer,
    Request,
    kv_layout,
    one_token,
    without_thinking_budget,
)

PARAMS = "kv_transfer_params"
_FOR_PREFILL = (
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,'
    b'"remote_block_ids":null,"remote_host":null,"remote_port":null}'
)
_TRUNCATING_APIS = ("chat", "completions")
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(rb"^process_start_time_seconds (\S+)", re.MULTILINE)
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)


class Vllm(Handshake):
    pins_ranks = True
    facts_path = "/metrics"
    vitals_paths = ("/metrics",)

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        headers = {"X-Request-Id": request.id}
        if peer.rank is not None:
            headers["X-data-parallel-rank"] = str(peer.rank)
        return Leg(request.api.path, body, headers)

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        return self.leg(request, prefill, one_token(request.api, request.body).edited({PARAMS: _FOR_PREFILL}))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        params = prefill_answer.get(PARAMS) if isinstance(prefill_answer, dict) else None
        if not params or not isinstance(params, dict) or params.get("do_remote_decode"):
            return None
        return self.leg(request, decode, request.body.edited({PARAMS: params}))

    def can_slice(self, api: Api, body: Body) -> bool:
        if body.raw("truncate_prompt_tokens") or body.raw("suffix") or body.get("truncation") == "auto":
            return False
        return api.name in _TRUNCATING_APIS or (body.raw(api.turns_field or "") or b"").startswith(b"[")

    def slice_leg(self, request: Request, prefill: Peer, tokens: int, share: float) -> Leg | None:
        api, body = request.api, one_token(request.api, request.body)
        if api.name in _TRUNCATING_APIS:
            body = body.edited({"truncate_prompt_tokens": tokens, "truncation_side": "right"})
        elif api.turns_field and (turns := _first_turns(api, body, body.raw(api.turns_field), share)):
            body = without_thinking_budget(body.edited({api.turns_field: turns}))
        else:
            return None
        return self.leg(request, prefill, body)

    def can_continue(self, api: Api) -> bool:
        return api.name in ("chat", "completions", "responses")

    def release_leg(self, decode_leg: Leg) -> Leg | None:
        # Decode refuses the unknown model with a 404, and tells prefill to free the blocks.
        params = decode_leg.body.raw(PARAMS)
        body = Body({}).edited(
            {"model": "pdproxy-release-kv", "prompt": "-", "max_tokens": 1, PARAMS: params}
        )
        return Leg("/v1/completions", body) if params else None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        config, started = _CACHE_CONFIG.search(raw), _STARTED.search(raw)
        labels = dict(_LABEL.findall(config[1].decode(errors="replace"))) if config else {}
        numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
        ranks = len(set(_RANK.findall(raw))) or 1
        in_blocks = numbers.get("num_gpu_blocks", 0) * numbers.get("block_size", 0) // ranks
        return Facts(
            capacity_tokens=numbers.get("kv_cache_size_tokens") or in_blocks or None,
            caches=labels.get("enable_prefix_caching") != "False",
            boot_id=started[1].decode(errors="replace") if started else None,
            ranks=ranks,
            kv_layout=kv_layout(page_size=numbers.get("block_size"), kv_dtype=labels.get("cache_dtype")),
        )


def _first_turns(api: Api, body: Body, raw: bytes | None, share: float) -> bytes | None:
    """The shortest start of the conversation that ends with a user's turn and is `share` of the prompt."""
    if not raw or not raw.startswith(b"["):
        return None
    whole = sum(len(body.raw(field) or b"") for field in api.prompt_fields)
    wanted = share * whole - (whole - len(raw))
    turns = split_array(raw)[:-1]
    for count, size in enumerate(accumulate(map(len, turns)), 1):
        if size >= wanted and turns[count - 1].startswith(b"{"):
            turn = Body.parse(turns[count - 1])
            if turn.text("role") == "user" or turn.text("type") == "function_call_output":
                return b"[%b]" % b",".join(turns[:count])
    return None
