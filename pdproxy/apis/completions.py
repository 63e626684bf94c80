"""OpenAI's text completions."""

from pdproxy.apis.base import count_token_ids, is_batch
from pdproxy.apis.body import Body
from pdproxy.apis.choices import ChoicesApi, text_piece
from pdproxy.apis.events import TEXT, Json, Piece
from pdproxy.apis.rawjson import dumps, split_array


class Completions(ChoicesApi):
    name = "completions"
    path = "/v1/completions"
    prompt_fields = ("prompt",)

    def limit(self, body: Body) -> int | None:
        return super().limit(body) if "max_tokens" in body.fields else 16

    def prompts(self, body: Body) -> int:
        return len(split_array(body.fields["prompt"])) if is_batch(body.raw("prompt")) else 1

    def token_ids(self, body: Body) -> int:
        return count_token_ids(body.raw("prompt"))

    def needs_prompt_pass(self, body: Body) -> bool:
        echoes_logprobs = body.flag("echo") and body.raw("logprobs") is not None
        return super().needs_prompt_pass(body) or echoes_logprobs or body.raw("prompt_embeds") is not None

    def continued(self, body: Body, text: str) -> Body | None:
        prompt = body.raw("prompt")
        if prompt is None or not prompt.startswith(b'"') or body.get("logprobs") is not None:
            return None
        return body.edited({"prompt": prompt[:-1] + dumps(text)[1:]})

    def pieces(self, choice: Json) -> list[Piece]:
        return text_piece(TEXT, choice, "text")
