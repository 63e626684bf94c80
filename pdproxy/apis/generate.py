"""SGLang's own /generate."""

from base64 import b64decode, b64encode
from typing import Any

from pdproxy.apis.base import Api, count_token_ids, first_weights, is_batch, put
from pdproxy.apis.body import Body
from pdproxy.apis.events import EngineError, Event, Json, Kind, Piece
from pdproxy.apis.rawjson import split_array
from pdproxy.apis.usage import Usage, count

_EXPERTS = "routed_experts"
_ONLY_ON_PREFILL = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")


class Generate(Api):
    name = "generate"
    path = "/generate"
    prompt_fields = ("text", "input_ids")
    limit_fields = ("max_new_tokens",)
    sampling_field = "sampling_params"
    has_choices = True
    is_for_trainers = True

    def prompts(self, body: Body) -> int:
        prompt = body.raw("text") or body.raw("input_ids")
        return len(split_array(prompt)) if prompt and is_batch(prompt) else 1

    def token_ids(self, body: Body) -> int:
        if embeddings := body.raw("input_embeds"):  # A list of numbers for each token.
            return max(1, embeddings.count(b"[") - 1)
        return count_token_ids(body.raw("input_ids"))

    def read_event(self, payload: Json) -> Event:
        self.check_answer(payload)
        finished = (payload.get("meta_info") or {}).get("finish_reason")
        # A server sends either all the text so far or only the new text, so none of it is taken apart.
        return Event(Kind.FINISH if finished else Kind.TOKENS, [Piece("chunks", ".")])

    def check_answer(self, payload: Json) -> None:
        """SGLang calls its own failures aborts too, but gives those a status."""
        reason = _finish_reason(payload)
        if reason.get("type") == "abort" and (status := count(reason, "status_code")):
            message = str(reason.get("message"))
            raise EngineError(message, status, {"error": {"message": message}})

    def is_aborted(self, payload: Json) -> bool:
        return _finish_reason(payload).get("type") == "abort"

    def weights(self, payload: Json) -> str | None:
        return first_weights(payload.get("meta_info"))

    def graft(self, payload: Json, prefill_answer: Any) -> bool:
        batch = isinstance(prefill_answer, list)
        ours = prefill_answer[payload.get("index", 0)] if batch else prefill_answer
        source, meta = ours.get("meta_info") or {}, payload.get("meta_info") or {}
        keys = (*_ONLY_ON_PREFILL, "cached_tokens") if batch else _ONLY_ON_PREFILL
        missing = {key: source[key] for key in keys if key in source and meta.get(key) != source[key]}
        if source.get(_EXPERTS) and isinstance(meta.get(_EXPERTS), str) and payload.get("output_ids"):
            # Each engine gives a row for each token that it computed, so prefill has the prompt's.
            missing[_EXPERTS] = b64encode(b64decode(source[_EXPERTS]) + b64decode(meta[_EXPERTS])).decode()
        meta.update(missing)
        return bool(missing)

    def find_usage(self, payload: Json) -> Json | None:
        return payload.get("meta_info")

    def tier_holder(self, payload: Json) -> Json | None:
        return self.find_usage(payload)

    def read_usage(self, usage: Json) -> Usage:
        return Usage(
            count(usage, "prompt_tokens"),
            count(usage, "cached_tokens"),
            None,
            count(usage, "completion_tokens"),
        )

    def write_usage(self, usage: Json, counts: Usage) -> None:
        put(
            usage,
            {
                "prompt_tokens": counts.prompt,
                "cached_tokens": counts.cached,
                "completion_tokens": counts.output,
            },
        )


def _finish_reason(payload: Json) -> Json:
    reason = (payload.get("meta_info") or {}).get("finish_reason")
    return reason if isinstance(reason, dict) else {}
