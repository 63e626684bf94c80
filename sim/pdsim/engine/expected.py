"""The right answer to a request, for tests to compare with what came through a router."""

from typing import Any

from pdsim.engine import calls, model
from pdsim.engine.dialects import DIALECTS
from pdsim.engine.prompts import Json
from pdsim.engine.reasoning import Parser
from pdsim.engine.settings import Settings


def expected_text(path: str, body: Json, index: int = 0, dialect: str = "vllm", **settings: Any) -> str:
    """The text of choice `index` when the request is served from the right KV."""
    engine = Settings(**settings)
    call = calls.parse(calls.APIS[path], body, {}, DIALECTS[dialect].template.set_up(engine))
    choice = call.choices[index]
    choice.kv = model.read(choice.prompt, engine.weights)
    tokens, _ = call.ending(choice, engine)
    markers = model.markers(engine.reasoning_tokens, engine.special_token_at)
    written, _ = model.write(choice.kv, tokens, markers, engine.weights)
    return Parser(call.api, body, choice.prompt, engine).feed(written).text


def expected_prompt_tokens(path: str, body: Json, dialect: str = "vllm", **settings: Any) -> int:
    template = DIALECTS[dialect].template.set_up(Settings(**settings))
    return calls.parse(calls.APIS[path], body, {}, template).prompt_tokens
