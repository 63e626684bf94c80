"""The lengths that engines reported for recent prompts.

When an attempt fails before its engine has said how much of the prompt was cached, the bill still has to show
that hit. A conversation's hit is its previous turn, whose exact length is kept here.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from pdproxy.apis.expected_hit import ExpectedHit
from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Prompt

MAX_PROMPTS = 20_000
WARM_S = 600.0


class PromptHistory:
    def __init__(self) -> None:
        self.share: Callable[[bytes, int, str], None] | None = None
        """Tells the other replicas of a prompt's last fingerprint, its tokens and its tenant."""
        self._prompts: dict[bytes, tuple[int, float, str]] = {}
        """By a prompt's last fingerprint: its tokens, when it was served, and the tenant that sent it."""
        self._order: defaultdict[str, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        """Each tenant's fingerprints, oldest first."""

    def note(self, prompt: Prompt, tokens: int, now: float, tenant: str) -> None:
        """`tokens` is 0 if no engine reported the length of this prompt alone."""
        if fingerprint := prompt.chain[-FINGERPRINT_BYTES:]:
            self.learn(fingerprint, tokens, now, tenant)
            if self.share is not None:
                self.share(fingerprint, tokens, tenant)

    def learn(self, fingerprint: bytes, tokens: int, served_at: float, tenant: str) -> None:
        """When it is full, the tenant with the most prompts loses one, so no flood pushes out another's."""
        if (known := self._prompts.get(fingerprint)) is not None:
            del self._order[known[2]][fingerprint]
        self._prompts[fingerprint] = tokens, served_at, tenant
        self._order[tenant][fingerprint] = None
        if len(self._prompts) > MAX_PROMPTS:
            oldest, _ = max(self._order.values(), key=len).popitem(last=False)
            del self._prompts[oldest]

    def expected_hit(self, prompt: Prompt, now: float) -> ExpectedHit:
        """The longest recent prompt that this one starts with."""
        for end in range(len(prompt.chain), 0, -FINGERPRINT_BYTES):
            found = self._prompts.get(prompt.chain[end - FINGERPRINT_BYTES : end])
            if found is not None and now - found[1] < WARM_S:
                return ExpectedHit(found[0], OFFSETS[end // FINGERPRINT_BYTES] / prompt.size_bytes)
        return ExpectedHit()
