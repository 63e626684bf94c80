"""A simulated engine whose model follows a script. Its cache, handshake and stream formats are unchanged."""

import json
from dataclasses import dataclass

from pdsim.engine.faults import Fault
from pdsim.engine.serving import Generation


@dataclass
class Says:
    text: str
    tool: str | None = None
    """If this is set, `text` is the arguments of a call to this tool."""
    namespace: str | None = None
    """The group of tools that holds it, on Responses."""
    fault: Fault | None = None


def calls(tool, namespace=None, **arguments):
    return Says(json.dumps(arguments), tool, namespace)


def scripted(script):
    """A class to use in place of Generation. `script(call)` gives what the model says on a decode engine."""

    class Scripted(Generation):
        def __init__(self, engine, request, call, fault):
            self.says = script(call) if engine.role == "decode" else None
            if self.says:
                call.tool, fault = self.says.tool, self.says.fault or fault
            super().__init__(engine, request, call, fault)
            if self.says and self.says.namespace:
                item = self.writer.item
                self.writer.item = lambda *given: item(*given) | {"namespace": self.says.namespace}

        def _advance(self, choice, done, tokens, finish):
            if not self.says:
                return super()._advance(choice, done, tokens, finish)
            choice.output_tokens = min(done, tokens)
            length = -(-len(self.says.text) * choice.output_tokens // tokens)
            text, choice.text = self.says.text[len(choice.text) : length], self.says.text[:length]
            choice.finish = finish if done >= tokens else None
            return self.writer.delta(choice, text) if self.call.stream else b""

    return Scripted
