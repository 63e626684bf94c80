"""vLLM's /inference/v1/generate, which takes and gives token ids. RL trainers use it."""

from pdproxy.apis.base import count_token_ids, first_weights
from pdproxy.apis.body import Body
from pdproxy.apis.choices import ChoicesApi
from pdproxy.apis.events import Json, Piece


class TokenIds(ChoicesApi):
    name = "token_ids"
    path = "/inference/v1/generate"
    prompt_fields = ("token_ids",)
    sampling_field = "sampling_params"
    is_for_trainers = True

    def token_ids(self, body: Body) -> int:
        return count_token_ids(body.raw("token_ids"))

    def needs_prompt_pass(self, body: Body) -> bool:
        return any(map(self.sampling(body).raw, ("prompt_logprobs", "prompt_logprob_token_ids")))

    def pieces(self, choice: Json) -> list[Piece]:
        return [Piece("chunks", ".")] if choice.get("token_ids") else []

    def weights(self, payload: Json) -> str | None:
        return first_weights(choices[0]) if (choices := payload.get("choices")) else None
