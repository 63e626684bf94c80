"""What decides how a vLLM server turns a request into an answer, besides its weights.

vLLM publishes none of these flags, so they are read from its metrics and from its answers to two questions.
"""

from pdproxy.apis.body import Body
from pdproxy.engines.base import Ask, Leg, Traits

_TOOL_PARSER_METRIC = b"vllm:tool_call_parser_invocations"
_TOOL = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
_QUESTION = "What is the weather in Paris? Call the tool."
_MOST_TOKENS = 512
"""Enough for a model to think and then call the tool."""


async def read(model: str, metrics: bytes, ask: Ask) -> Traits | None:
    parses_tools = _TOOL_PARSER_METRIC in metrics
    question = {
        "model": model,
        "messages": [{"role": "user", "content": _QUESTION}],
        "tools": [{"type": "function", "function": _TOOL}],
        # Without a parser, `auto` would be refused and logged as an error.
        "tool_choice": "auto" if parses_tools else "none",
        "max_tokens": _MOST_TOKENS if parses_tools else 4,
        "temperature": 0,
    }
    if not (chat := await ask(Leg("/v1/chat/completions", Body({}).edited(question)))):
        return None
    # A response repeats the sampling defaults that it was made with.
    question = {"model": model, "input": _QUESTION, "max_output_tokens": 1, "store": False}
    response = await ask(Leg("/v1/responses", Body({}).edited(question))) or {}
    message, usage = chat["choices"][0]["message"], chat["usage"]
    thinks = message.get("reasoning") or message.get("reasoning_content")
    return {
        "--tool-call-parser": (parses_tools, bool(message.get("tool_calls"))),
        "--reasoning-parser": (bool(usage.get("completion_tokens_details")), bool(thinks)),
        "--chat-template": usage["prompt_tokens"],
        "--generation-config": (response.get("temperature"), response.get("top_p")),
    }
