"""TensorRT-LLM: prefill samples the first token, and hands it to decode with the KV and the prompt's ids."""

import hmac
import json
from typing import Any

from pydantic import Field, FilePath

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.events import Json
from pdproxy.apis.rawjson import loads
from pdproxy.common.text import file_text
from pdproxy.engines.base import (
    Facts,
    Handshake,
    Leg,
    Options,
    Peer,
    Request,
    kv_layout,
    shortened,
    unstreamed,
)

PARAMS = "disaggregated_params"
_PROMPT_IDS = "prompt_token_ids"
_UNFINISHED = ("length", "not_finished")


class TrtllmOptions(Options):
    auth_key_file: FilePath | None = Field(
        None, description="Holds the engines' `internal_request_auth_key`."
    )


class Trtllm(Handshake):
    """The engine refuses any field that it does not know, so only those of every release are made up here."""

    honours_cache_salt = True
    options_type = TrtllmOptions
    lease_s = 60.0
    refuses_expired_kv = True
    trusts_kv = False  # Decode is given prefill's token ids with it.
    paths = frozenset({"/v1/chat/completions", "/v1/completions"})
    facts_path = "/server_info"
    version_paths = ("/version",)

    def __init__(self, options: TrtllmOptions) -> None:
        self._auth_key = _read_key(options)

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        params = {"request_type": "context_only", "disagg_request_id": request.number}
        return self.leg(request, prefill, unstreamed(request.body).edited({PARAMS: params}))

    def final_answer(self, request: Request, prefill_answer: Any) -> Json | None:
        choice = prefill_answer["choices"][0]
        params = choice.get(PARAMS) or {}
        if choice["finish_reason"] in (*_UNFINISHED, None) or params.get("remote_tail_start") is not None:
            return None
        return {key: value for key, value in prefill_answer.items() if not key.startswith(_PROMPT_IDS)}

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        choice = prefill_answer["choices"][0]
        params = choice.get(PARAMS)
        if not params or params.get("ctx_request_id") is None or choice["finish_reason"] is None:
            return None
        edits: Json = {PARAMS: params | {"request_type": "generation_only"}}
        if ids := prefill_answer.get(_PROMPT_IDS):  # They spare decode the tokenizing.
            edits[_PROMPT_IDS if request.api.name == "chat" else "prompt"] = ids
        leg = self.leg(request, decode, request.body.edited(edits))
        return leg._replace(headers={**leg.headers, **self._signature(params)})

    def can_split(self, api: Api, body: Body) -> bool:
        # Decode gets ids in place of the text that `echo` repeats.
        return super().can_split(api, body) and not body.flag("echo") and (body.integer("best_of") or 1) == 1

    def is_own_fault(self, message: str) -> bool:
        return message.startswith("Generation failed")

    def release_leg(self, decode_leg: Leg) -> Leg:
        return shortened(decode_leg)  # Only a transfer frees the KV.

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        return Facts(kv_layout=kv_layout(page_size=loads(raw).get("tokens_per_block")))

    def _signature(self, params: Json) -> dict[str, str]:
        if self._auth_key is None:
            return {}
        signed = {key: params.get(key) for key in ("ctx_info_endpoint", "encoded_opaque_state")}
        if (salt := params.get("multimodal_cache_salt")) is not None:
            signed["multimodal_cache_salt"] = salt
        message = json.dumps(signed, separators=(",", ":"), sort_keys=True).encode()
        return {"x-trtllm-disagg-auth": "sha256=" + hmac.digest(self._auth_key, message, "sha256").hex()}


def _read_key(options: TrtllmOptions) -> bytes | None:
    if options.auth_key_file is None:
        return None
    try:
        key = file_text(options.auth_key_file.read_bytes()).strip()
    except OSError as error:
        raise ValueError(f"handshake.auth_key_file: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"handshake.auth_key_file: {error}") from None
    if not key:
        raise ValueError("handshake.auth_key_file: the file is empty")
    return key.encode()
