"""SGLang: both legs are sent at once. They name the same room, a random number under which they find each
other on the prefill's bootstrap server.
"""

from collections.abc import Sequence
from typing import Any

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import count
from pdproxy.engines import sglang_facts, turns
from pdproxy.engines.base import (
    OPENAI_AND_ANTHROPIC,
    Ask,
    Facts,
    Handshake,
    Leg,
    Peer,
    Request,
    TierHits,
    Tokens,
    one_token,
    only,
    unstreamed,
)
from pdproxy.engines.tokens import count_messages, given_ids, read_ids

DEFAULT_BOOTSTRAP_PORT = 8998
_COMPLETIONS = APIS["/v1/completions"]
_APIS_WITH_TIER_HITS = ("chat", "completions")  # /generate reports them unasked.
_CACHE_KEY_FIELDS = ("model", "lora_path", "cache_salt", "extra_key")
# With one of these, the KV depends on more than the prompt's own token ids.
_NOT_IN_THE_IDS = (
    *("suffix", "session_params", "input_embeds", "positional_embed_overrides"),
    *("image_data", "video_data", "audio_data"),
)


class Sglang(Handshake):
    honours_cache_salt = True
    concurrent = True
    serves_whole = False
    reserves_output = True
    pins_ranks = True
    paths = OPENAI_AND_ANTHROPIC | {"/generate"}
    health_paths = ("/ready", "/health")  # Its /health generates a token, and takes a second or more.
    facts_path = "/server_info"
    extra_facts_path = "/metrics"
    vitals_paths = ("/v1/loads", "/metrics")
    version_paths = ("/server_info",)
    weights_paths = ("/model_info",)
    alive_path = "/ping"
    renames_model = True

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        return Leg(
            request.api.path, body if peer.rank is None else body.edited({"routed_dp_rank": peer.rank})
        )

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        # A stream would have status 200 even when it fails. Prefill stops after one token by itself.
        body = unstreamed(_in_room(request, prefill))
        if prefill.facts.offloads and request.api.name in _APIS_WITH_TIER_HITS:
            body = body.edited({"return_cached_tokens_details": True})
        return self.leg(request, prefill, body)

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
        # Chat takes a repetition penalty from the model's files, which no route shows.
        return api.name == "completions"

    async def tokenize(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        api, body = request.api, request.body
        if api.name in ("messages", "responses"):
            return await count_messages(body, ask) if api.name == "messages" else None
        if given := given_ids(body, "prompt" if api.name == "completions" else "input_ids"):
            return given
        if api.name == "chat":
            # /tokenize reads its body as a chat request, except that it heeds `add_generation_prompt`.
            query = unstreamed(body).without(["add_generation_prompt", "prompt"])
        elif (text := body.raw(api.prompt_fields[0]) or b"").startswith(b'"'):
            query = only(body, "model", "add_special_tokens").edited({"prompt": text})
        else:
            return None
        exact = api.name == "chat" or not body.raw("add_special_tokens")
        return read_ids(await ask(Leg("/tokenize", query)), "tokens", exact=exact)

    def can_slice(self, api: Api, body: Body) -> bool:
        if api.name in ("messages", "responses"):
            return turns.has_turns(api, body) and body.get("truncation") != "auto"
        if api.prompts(body) > 1 or any(map(body.raw, _NOT_IN_THE_IDS)):
            return False
        # Prompt logprobs make the engine compute the prompt again, whatever its cache holds.
        return not body.flag("return_logprob") or body.integer("logprob_start_len") in (None, -1)

    def ids_slice_leg(self, request: Request, prefill: Peer, ids: Sequence[int]) -> Leg:
        body = only(request.body, *_CACHE_KEY_FIELDS, "priority")
        if request.api.name == "generate":
            body = body.edited({"input_ids": ids})
        else:  # Unlike /generate, this route reads a LoRA adapter from the model's name.
            request, body = request._replace(api=_COMPLETIONS), body.edited({"prompt": ids})
        return self.leg(request, prefill, request.api.with_limit(body, 1))

    def slice_leg(self, request: Request, prefill: Peer, tokens: int, share: float) -> Leg | None:
        start = turns.first_turns(request.api, one_token(request.api, request.body), share)
        return self.leg(request, prefill, start) if start else None

    def slices_alone(self, prefill: Peer) -> bool:
        return bool(prefill.facts.details.get(sglang_facts.ANSWERS_ALONE))

    def length_check_leg(self, request: Request, prefill: Peer) -> Leg:
        # After the lengths have passed, prefill refuses to generate more than one token outside a room.
        api, body = request.api, unstreamed(request.body)
        limit = api.limit(body)
        return self.leg(request, prefill, body if limit is None or limit > 1 else api.with_limit(body, 2))

    def tier_hits(self, prefill_answer: Any) -> TierHits | None:
        if not isinstance(prefill_answer, dict):
            return None
        extras = prefill_answer.get("sglext") or prefill_answer.get("meta_info")
        tiers = extras.get("cached_tokens_details") if isinstance(extras, dict) else None
        return TierHits(count(tiers, "host") or 0, count(tiers, "storage") or 0) if tiers else None

    def in_session(self, body: Body, session: str, facts: Facts) -> Body:
        is_taken = body.raw("session_id") or body.raw("session_params")  # The client has one of its own.
        tracks = facts.details.get(sglang_facts.TRACKS_SESSIONS)
        return body.edited({"session_id": session}) if tracks and not is_taken else body

    def end_session_leg(self, session: str, facts: Facts) -> Leg | None:
        tracks = facts.details.get(sglang_facts.TRACKS_SESSIONS)
        return Leg("/close_session", Body({}).edited({"session_id": session})) if tracks else None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        return sglang_facts.read_server_info(raw, prefill=prefill)

    def read_extra_facts(self, raw: bytes, facts: Facts) -> Facts:
        return sglang_facts.read_metrics(raw, facts)

    def needs_facts(self, peer: Peer, *, prefill: bool) -> bool:
        return prefill and not (peer.bootstrap_port or peer.facts.bootstrap_port)


def _in_room(request: Request, prefill: Peer) -> Body:
    room = request.number  # Room 0 never completes, and prompt i of a batch takes room + i.
    port = prefill.bootstrap_port or prefill.facts.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    fields: dict[str, Any] = {"bootstrap_host": prefill.host, "bootstrap_port": port}
    if prefill.rank is not None:
        # A release that lacks this field takes the rank from the room.
        fields["disagg_prefill_dp_rank"] = prefill.rank
        room += prefill.rank - room % prefill.facts.ranks
    return request.body.edited(fields | {"bootstrap_room": room})
