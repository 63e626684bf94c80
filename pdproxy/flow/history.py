"""The lengths that engines reported for recent prompts.

When an attempt fails before its engine has said how much of the prompt was cached, the bill still has to show
that hit. A conversation's hit is its previous turn, whose exact length is kept here.
"""

from collections import OrderedDict
from collections.abc import Callable

from pdproxy.apis.meter import ExpectedHit
from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Prompt

MAX_PROMPTS = 20_000
WARM_S = 600.0


class PromptHistory:
    def __init__(self) -> None:
        self.share: Callable[[bytes, int], None] | None = None
        """Tells the other replicas of a prompt's last fingerprint and its tokens."""
        self._prompts: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        """By a prompt's last fingerprint: its tokens, and when it was served."""

    def note(self, prompt: Prompt, tokens: int, now: float) -> None:
        """`tokens` is 0 if no engine reported the length of this prompt alone."""
        if fingerprint := prompt.chain[-FINGERPRINT_BYTES:]:
            self.learn(fingerprint, tokens, now)
            if self.share is not None:
                self.share(fingerprint, tokens)

    def learn(self, fingerprint: bytes, tokens: int, served_at: float) -> None:
        self._prompts[fingerprint] = tokens, served_at
        self._prompts.move_to_end(fingerprint)
        if len(self._prompts) > MAX_PROMPTS:
            self._prompts.popitem(last=False)

    def expected_hit(self, prompt: Prompt, now: float) -> ExpectedHit:
        """The longest recent prompt that this one starts with."""
        for end in range(len(prompt.chain), 0, -FINGERPRINT_BYTES):
            found = self._prompts.get(prompt.chain[end - FINGERPRINT_BYTES : end])
            if found is not None and now - found[1] < WARM_S:
                return ExpectedHit(found[0], OFFSETS[end // FINGERPRINT_BYTES] / prompt.size_bytes)
        return ExpectedHit()
