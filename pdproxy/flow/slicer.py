"""Cutting a prompt into slices that are true prefixes of it. No I/O.

Routing decides when to slice and how far, in estimated tokens. The best cut is by the engine's own token ids:
it is exact, and the engine tokenizes the prompt only once. Without ids, the handshake cuts the request.
"""

import math
from array import array
from typing import NamedTuple

from pdproxy.apis import APIS
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import Handshake, Leg, Peer, Request, Tokens
from pdproxy.engines.turns import prompt_bytes

DISTRUST_S = 600.0
"""How long a pool cuts an API's prompts without token ids, after slices by ids were in vain."""


class Cut(NamedTuple):
    leg: Leg
    covered_tokens: int
    """How much of the prompt the leg computes, in routing's estimated tokens."""


def cut_points(start: int, end: int, estimate: int, length: int, page: int) -> tuple[int, int] | None:
    """Where a slice ends, in real tokens and in estimated ones. None if that is at the prompt's end.

    It adds at most `end - start` real tokens, however wrong the estimate is, so that it fits the engine's
    step. It ends one token after a page: a cache drops the rest of a page, and with speculative decoding it
    also drops a page that no token follows.
    """
    real_per_estimated = length / estimate
    paged = (round(start * real_per_estimated / page) + max(1, (end - start - 1) // page)) * page
    if paged + 1 >= length:
        return None
    return paged + 1, max(start + 1, math.ceil(paged / real_per_estimated))


class Slicer:
    """Cuts one request's prompt."""

    def __init__(self, handshake: Handshake, estimate: int, *, trusts_ids: bool) -> None:
        """`estimate` is the prompt's length as routing has it."""
        self.has_asked = False
        """Whether the engine has been asked for the prompt's tokens."""
        self._handshake = handshake
        self._estimate = estimate
        self._trusts_ids = trusts_ids
        self._count: int | None = None
        self._sliced_by_ids = 0
        self._ids = array("I")  # A list would take ten times the memory.

    def learn(self, tokens: Tokens | None) -> None:
        self.has_asked = True
        if tokens is not None:
            self._count = tokens.count
            if tokens.ids and tokens.exact and self._trusts_ids:
                self._ids = array("I", tokens.ids)

    def cut(self, request: Request, prefill: Peer, start: int, end: int) -> Cut | None:
        """The slice that takes the cache from `start` to `end`. None if the rest must be sent in full."""
        length = self._count or self._estimate
        if not (points := cut_points(start, end, self._estimate, length, prefill.facts.page_tokens)):
            return None
        tokens, covered = points
        if self._ids and (
            leg := self._handshake.ids_slice_leg(request, prefill, self._ids[:tokens].tolist())
        ):
            self._sliced_by_ids = tokens
            return Cut(leg, covered)
        if not (leg := self._handshake.slice_leg(request, prefill, tokens, tokens / length)):
            return None
        share = prompt_bytes(APIS.get(leg.path, request.api), leg.body) / prompt_bytes(
            request.api, request.body
        )
        return Cut(leg, max(covered, int(share * self._estimate)) if share < 1 else covered)

    def is_whole(self, reported_tokens: int | None) -> bool:
        """Whether a slice of this length was the whole prompt. vLLM truncates nothing for a Harmony model."""
        return bool(self._count and reported_tokens and reported_tokens >= self._count)

    def ids_were_in_vain(self, real: Usage) -> bool:
        """Whether the real prefill leg's usage shows that it could not use the slices that were cut by ids.

        Either the tokenizer route rendered another prompt, or the leg did not go to the slices' rank.
        """
        if not (self._sliced_by_ids and real.prompt):
            return False
        return real.prompt != len(self._ids) or (
            real.cached is not None and real.cached < self._sliced_by_ids / 2
        )
