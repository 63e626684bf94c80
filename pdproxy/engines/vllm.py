"""vLLM with NIXL in pull mode: prefill answers with the KV's address, and decode fetches it."""

import math
import re
from collections.abc import Sequence
from typing import Any

from stringzilla import contains  # It searches several times as fast as `in`.

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import Body, remembered
from pdproxy.engines import turns, vllm_facts, vllm_tokens, vllm_traits
from pdproxy.engines.base import (
    OPENAI_AND_ANTHROPIC,
    Ask,
    Facts,
    Handshake,
    Leg,
    Peer,
    Request,
    Tokens,
    Traits,
    has_bad_sampling,
    one_token,
    only,
    unstreamed,
    without_thinking_budget,
)

PARAMS = "kv_transfer_params"
_FOR_PREFILL = (
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,'
    b'"remote_block_ids":null,"remote_host":null,"remote_port":null}'
)
_TRUNCATING_APIS = ("chat", "completions")
_NOT_IN_THE_IDS = ("truncate_prompt_tokens", "suffix", "features", "content_parts")
_COMPLETIONS = APIS["/v1/completions"]
_PROMPT_IDS = "prompt_token_ids"
_PASS_IDS_FROM_BYTES = 16 * 1024  # A shorter prompt is tokenized in a few milliseconds.
_COUNTED_CHAT_TOKENS = 2048
_SOON_STOPS = (" ", "\n", "e", "o")
_MEDIA_MARKS = (b'_url"', b'_embeds"', b'"input_audio"')
_LIMIT_TOO_HIGH = re.compile(r"max_\w+=\d+ cannot be greater than max_model_len")


class Vllm(Handshake):
    honours_cache_salt = True
    pins_ranks = True
    undecoded_field = _PROMPT_IDS
    facts_path = "/metrics"
    vitals_paths = ("/metrics",)
    paths = OPENAI_AND_ANTHROPIC | {"/inference/v1/generate"}
    version_paths = ("/version",)
    weights_paths = ("/weight_info",)  # These two need VLLM_SERVER_DEV_MODE=1.
    pause_paths = ("/is_paused",)
    pushes = False
    """Whether prefill begins a transfer, and so counts it."""

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        headers = {"X-Request-Id": request.id}
        if peer.rank is not None and (name := vllm_facts.rank_name(peer.facts, peer.rank)) is not None:
            headers["X-data-parallel-rank"] = str(name)
        return Leg(request.api.path, body, headers)

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        return self.leg(request, prefill, for_prefill(request, request.body, _FOR_PREFILL))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        params = prefill_answer.get(PARAMS) if isinstance(prefill_answer, dict) else None
        if not params or not isinstance(params, dict) or params.get("do_remote_decode"):
            return None
        return self.leg(request, decode, for_decode(request, params, prefill_answer))

    def may_fail_on_own_output(self, request: Request) -> bool:
        return _names_a_tool(request.api, request.body)

    async def tokenize(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        return await vllm_tokens.tokenize(request, ask)

    async def count_tokens(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        return await vllm_tokens.without_render_routes(request, ask)

    def will_refuse(self, api: Api, body: Body, facts: Facts) -> bool:
        return _will_refuse(body, api, facts.context_tokens)

    def can_slice(self, api: Api, body: Body) -> bool:
        return not any(map(body.raw, _NOT_IN_THE_IDS)) and body.get("truncation") != "auto"

    def ids_slice_leg(self, request: Request, prefill: Peer, ids: Sequence[int]) -> Leg:
        # The model names the LoRA adapter. It and the salt are part of the cache's key.
        body = only(request.body, "model", "cache_salt", "priority").edited({"prompt": ids, "max_tokens": 1})
        return self.leg(request._replace(api=_COMPLETIONS), prefill, body)

    def slice_leg(self, request: Request, prefill: Peer, tokens: int, share: float) -> Leg | None:
        api, body = request.api, unsplit_prefill(request)
        if api.name in _TRUNCATING_APIS:
            truncation = {"truncate_prompt_tokens": tokens, "truncation_side": "right"}
            return self.leg(request, prefill, body.edited(truncation))
        start = turns.first_turns(api, body, share)
        return self.leg(request, prefill, start) if start else None

    def skipping_host(self, leg: Leg) -> Leg:
        return _with_param(leg, "max_offload_tokens", 0)

    def warming_leg(self, request: Request, peer: Peer) -> Leg:
        return self.leg(request, peer, unsplit_prefill(request))

    def pulling(self, leg: Leg, host: str, port: int, pull_id: str) -> Leg:
        source = {"kv_request_id": pull_id, "remote_host": host, "remote_port": port}
        return _with_param(leg, "remote_kv_source", source)

    async def read_traits(self, model: str, facts: bytes, ask: Ask) -> Traits | None:
        return await vllm_traits.read(model, facts, ask)

    def length_check_leg(self, request: Request, prefill: Peer) -> Leg:
        # vLLM refuses a `top_p` of 0, but only after it has tokenized the prompt and checked the lengths.
        limit, context = request.api.limit(request.body), prefill.facts.context_tokens
        body = unstreamed(request.body) if limit and context and limit > context else unsplit_prefill(request)
        return self.leg(request, prefill, request.api.with_sampling(body, {"top_p": 0}))

    def refuses_limit(self, message: str) -> bool:
        return _LIMIT_TOO_HIGH.match(message) is not None

    def can_continue(self, api: Api) -> bool:
        return api.name in ("chat", "completions")

    def counts_cheaply(self, api: Api, body: Body) -> bool:
        # For each count, a reasoning parser goes through the whole answer so far.
        return api.name != "chat" or (api.limit(body) or math.inf) <= _COUNTED_CHAT_TOKENS

    async def has_plain_defaults(self, request: Request, ask: Ask) -> bool:
        """Responses echoes the sampling settings that it used. A repetition penalty is no obstacle, since
        vLLM applies it to the prompt's tokens too."""
        limit = request.api.limit(request.body)
        question = {"input": "Hello", "max_output_tokens": limit, "stop": _SOON_STOPS, "store": False}
        used = limit and await ask(Leg("/v1/responses", only(request.body, "model").edited(question)))
        if not isinstance(used, dict) or used.get("max_output_tokens") != limit:
            return False
        return used.get("presence_penalty") == used.get("frequency_penalty") == 0

    def release_leg(self, decode_leg: Leg) -> Leg | None:
        # Decode refuses the unknown model with a 404, and tells prefill to free the blocks.
        params = decode_leg.body.raw(PARAMS)
        body = Body({}).edited(
            {"model": "pdproxy-release-kv", "prompt": "-", "max_tokens": 1, PARAMS: params}
        )
        return Leg("/v1/completions", body) if params else None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        return vllm_facts.read_metrics(raw, prefill=prefill, pushes=self.pushes)


def _with_param(leg: Leg, name: str, value: object) -> Leg:
    params = leg.body.child(PARAMS).edited({name: value})
    return leg._replace(body=leg.body.edited({PARAMS: params.encode()}))


@remembered(
    *("top_p", "temperature", "min_tokens", "sampling_params", "thinking", "stream", "stream_options"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
def _will_refuse(body: Body, api: Api, context_tokens: int | None) -> bool:
    is_unusable = has_bad_sampling(api, body) or body.raw("top_p") in (b"0", b"0.0")
    return (
        is_unusable
        or _has_bad_limits(api, body, context_tokens or math.inf)
        or _has_bad_stream_options(api, body)
    )


def _has_bad_limits(api: Api, body: Body, longest: float) -> bool:
    """The prefill leg replaces all of these, so only decode would see that they are wrong."""
    given = api.sampling(body)
    if None in map(given.integer, filter(given.raw, (*api.limit_fields, "min_tokens"))):
        return True
    limit, least = api.limit(body), given.integer("min_tokens") or 0
    if limit is None:
        return api.name == "messages" or not 0 <= least <= longest
    budget = body.child("thinking").integer("budget_tokens") if api.name == "messages" else None
    return not (max(1, (budget or 0) + 1) <= limit <= longest and 0 <= least <= limit)


def _has_bad_stream_options(api: Api, body: Body) -> bool:
    options = body.raw("stream_options")
    if options in (None, b"{}") or api.name not in ("chat", "completions"):
        return False
    return not (body.flag("stream") and body.child("stream_options").fields)


def for_prefill(request: Request, body: Body, params: object) -> Body:
    """`body` as a prefill leg with these transfer params."""
    edits = {"return_token_ids": b"true", PARAMS: params} if _passes_token_ids(request) else {PARAMS: params}
    return _without_tool_call(request.api, one_token(request.api, body, edits))


def for_decode(request: Request, params: dict[str, Any], prefill_answer: Any) -> Body:
    ids = prefill_answer.get(_PROMPT_IDS)
    # With media the ids are not the whole prompt, and decode's cache could mix up different images.
    if ids and _passes_token_ids(request) and not _has_media(request.body.fields["messages"]):
        params = params | {_PROMPT_IDS: ids}
    return request.body.edited({PARAMS: params})


def _passes_token_ids(request: Request) -> bool:
    """With prefill's token ids, decode skips tokenizing, which is much of a warm turn's wait.

    Only chat returns them. A client that wants the prompt's text back needs decode to render it.
    """
    body = request.body
    is_long = len(body.fields.get("messages", b"")) >= _PASS_IDS_FROM_BYTES
    return is_long and request.api.name == "chat" and not body.flag("return_prompt_text")


def _has_media(messages: bytes) -> bool:
    return any(contains(messages, mark) for mark in _MEDIA_MARKS)


def unsplit_prefill(request: Request) -> Body:
    """The request for one token, as vLLM accepts it without transfer params."""
    return _without_tool_call(request.api, without_thinking_budget(one_token(request.api, request.body)))


def _without_tool_call(api: Api, body: Body) -> Body:
    """Keep vLLM from reading a lone token as a tool's arguments, which it would fail to parse as JSON.

    The arguments begin with a brace, so this stop sequence leaves no text to parse. Changing `tool_choice`
    would also do, but some models write that field into the prompt.
    """
    return body.edited({"stop_sequences": ["{"]}) if _names_a_tool(api, body) else body


def _names_a_tool(api: Api, body: Body) -> bool:
    return api.name == "messages" and body.child("tool_choice").text("type") == "tool"
