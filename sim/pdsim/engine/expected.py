"""The right answer to a request, for tests to compare with what came through a router."""

from typing import Any

from pdsim.engine import calls, model
from pdsim.engine.dialects import DIALECTS
from pdsim.engine.prompts import Json
from pdsim.engine.settings import Settings


def expected_text(path: str, body: Json, index: int = 0, dialect: str = "vllm", **settings: Any) -> str:
    """The text of choice `index` when the request is served from the right KV."""
    call = calls.parse(calls.APIS[path], body, {}, DIALECTS[dialect].template)
    choice = call.choices[index]
    choice.kv = model.read(choice.prompt)
    tokens, _ = call.ending(choice, Settings(**settings))
    return model.write(choice.kv, tokens)[0]


def expected_prompt_tokens(path: str, body: Json, dialect: str = "vllm") -> int:
    return calls.parse(calls.APIS[path], body, {}, DIALECTS[dialect].template).prompt_tokens
