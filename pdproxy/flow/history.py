"""The lengths that engines reported for recent prompts.

When an attempt fails before its engine has said how much of the prompt was cached, the bill still has to show
that hit. A conversation's hit is its previous turn, whose exact length is kept here.
"""

from collections import OrderedDict

from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Prompt

MAX_PROMPTS = 20_000
WARM_S = 600.0


class PromptHistory:
    def __init__(self) -> None:
        self._prompts: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        """By a prompt's last fingerprint: its tokens, and when it was served."""

    def note(self, prompt: Prompt, tokens: int, now: float) -> None:
        if key := prompt.chain[-FINGERPRINT_BYTES:]:
            self._prompts[key] = tokens, now
            self._prompts.move_to_end(key)
            if len(self._prompts) > MAX_PROMPTS:
                self._prompts.popitem(last=False)

    def longest_prefix(self, prompt: Prompt, now: float) -> tuple[int, float]:
        """The longest recent prompt that this one starts with: its tokens, and its share of the bytes."""
        for end in range(len(prompt.chain), 0, -FINGERPRINT_BYTES):
            found = self._prompts.get(prompt.chain[end - FINGERPRINT_BYTES : end])
            if found is not None and now - found[1] < WARM_S:
                return found[0], OFFSETS[end // FINGERPRINT_BYTES] / prompt.size_bytes
        return 0, 0.0
