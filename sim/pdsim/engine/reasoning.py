"""What an engine does between the model's tokens and the client's text.

It drops special tokens, and its reasoning parser takes the think block out of the answer. Either way the
client sees less than the model generated, which matters to anything that continues an answer from its text.
"""

from typing import NamedTuple

from pdsim.engine import model
from pdsim.engine.prompts import Json
from pdsim.engine.settings import Settings


class Parsed(NamedTuple):
    reasoning: str
    text: str


class Parser:
    """Reads one choice's tokens in order.

    Like vLLM's parsers for DeepSeek-R1 and Qwen3, it takes everything for reasoning until a think block
    has ended, either in the prompt's last turn or in the output.
    """

    def __init__(self, api: str, body: Json, prompt: bytes, settings: Settings) -> None:
        parses = settings.reasoning_parser != "none" and api in ("chat", "messages", "responses")
        self._in_reasoning = parses and model.THINK_END.encode() not in model.answer_in(prompt)
        self._hides = settings.reasoning_parser == "hidden" or body.get("include_reasoning") is False

    def feed(self, generated: str) -> Parsed:
        text = generated.replace(model.SPECIAL, "")
        if not self._in_reasoning:
            return Parsed("", text)
        reasoning, end, text = text.partition(model.THINK_END)
        self._in_reasoning = not end
        return Parsed("" if self._hides else reasoning.replace(model.THINK_START, ""), text)
