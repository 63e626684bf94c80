"""The cache hit that a request would have had, when the engine that could have told us did not."""

from typing import NamedTuple

_ROUNDING_TOKENS = 64
"""How far a cache hit can be from a prefix's length, since engines cache whole pages."""


class ExpectedHit(NamedTuple):
    tokens: int = 0
    """The length that an engine reported for an earlier prompt which this one continues."""
    share: float = 0.0
    """The part of the prompt's bytes that the endpoint had seen before, from 0 to 1."""
    page_tokens: int = 1

    def of(self, prompt_tokens: int) -> int:
        tokens = min(self.tokens or int(self.share * prompt_tokens), max(0, prompt_tokens - 1))
        return tokens - tokens % self.page_tokens

    def corrects(self, prompt_tokens: int, found: int, *, warmed_own_cache: bool) -> int:
        """The hit that a later attempt found is wrong if it moved, or if it found our own earlier work."""
        expected = self.of(prompt_tokens)
        own_work = warmed_own_cache and found > expected
        is_close = abs(found - expected) <= prompt_tokens // 50
        if is_close and not (own_work and found >= prompt_tokens - _ROUNDING_TOKENS):
            return found
        return found if found > expected and not own_work else expected
