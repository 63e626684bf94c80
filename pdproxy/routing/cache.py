"""What one endpoint is believed to have in its prefix cache, in the order in which it will be evicted."""

import math
from collections import OrderedDict
from itertools import islice

from msgspec import Struct

from pdproxy.routing.prompts import OFFSETS

_LONGEST_WALK = 2048  # spans; beyond that many, the rest are taken to be like those already seen
_LONGEST_SHIFT = 256  # spans that are evicted or taken back in one call; the next calls move the rest


class Node(Struct, eq=False):
    """A node of the prefix index: a run of blocks that each of its holders holds in full."""

    parent: "Node | None"
    chain: bytes
    end: int
    """The number of blocks from the root to the end of this run."""
    holders: "dict[Cache, Span]" = {}
    children: "dict[bytes, Node]" = {}


class Span(Struct, eq=False):
    """The part of a cached prompt that no later prompt on the same endpoint has used. It ages as a whole."""

    tip: Node
    used_at: float
    tokens_per_byte: float
    tokens: int
    size_bytes: int
    session: str = ""
    evicted: bool = False


class Cache:
    """A cache that evicts the least recently used tokens first.

    Evicted spans are remembered for a while, because a hit on one shows that the capacity is set too low.
    """

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.capacity_tokens = math.inf
        """Over all tiers."""
        self.memory_s = 120.0
        """The time constant of `live_tokens`."""
        self.held: OrderedDict[Span, None] = OrderedDict()
        self.tokens = 0
        """The tokens in `held`. Any beyond the capacity are gone from the end of the oldest span."""
        self.evicted: OrderedDict[Span, None] = OrderedDict()
        self.evicted_tokens = 0
        self.size_bytes = 0
        self.used_at = -math.inf
        self.sessions: dict[str, set[Span]] = {}
        self._live_tokens = 0.0

    def emptied(self) -> "Cache":
        """A cache of the same size with nothing in it."""
        cache = Cache(self.endpoint)
        cache.capacity_tokens, cache.memory_s = self.capacity_tokens, self.memory_s
        return cache

    def resize(self, capacity_tokens: float) -> None:
        self.capacity_tokens = capacity_tokens
        for _ in range(_LONGEST_SHIFT):
            if self.evicted and self.tokens < capacity_tokens:
                span, _ = self.evicted.popitem()
                span.evicted = False
                self.evicted_tokens -= span.tokens
                self.tokens += span.tokens
                self.held[span] = None
                self.held.move_to_end(span, last=False)
            elif self.held and self.tokens - (span := next(iter(self.held))).tokens >= capacity_tokens:
                del self.held[span]
                span.evicted = True
                self.tokens -= span.tokens
                self.evicted_tokens += span.tokens
                self.evicted[span] = None
            else:
                break

    def add(self, span: Span) -> None:
        if span.used_at > self.used_at:
            self._live_tokens, self.used_at = self.live_tokens(span.used_at), span.used_at
        self.held[span] = None
        self.size_bytes += span.size_bytes
        if span.session:
            self.sessions.setdefault(span.session, set()).add(span)
        self._count(span, span.tokens)
        if self.evicted or self.tokens > self.capacity_tokens:
            self.resize(self.capacity_tokens)

    def shrink(self, span: Span, tokens: int) -> None:
        self._count(span, tokens - span.tokens)
        span.tokens = tokens

    def remove(self, span: Span) -> None:
        self._count(span, -span.tokens)
        span.tokens = 0
        self.size_bytes -= span.size_bytes
        del (self.evicted if span.evicted else self.held)[span]
        if (of_session := self.sessions.get(span.session)) is not None:
            of_session.discard(span)
            if not of_session:
                del self.sessions[span.session]

    def end_session(self, session: str) -> None:
        """Its prompts take up no room any more, although others may still find their openings here."""
        for span in self.sessions.pop(session, ()):
            self.shrink(span, 0)

    def _count(self, span: Span, tokens: int) -> None:
        if span.evicted:
            self.evicted_tokens += tokens
        else:
            self.tokens += tokens
        self._live_tokens += tokens * math.exp((span.used_at - self.used_at) / self.memory_s)

    def live_tokens(self, now: float) -> float:
        """Its tokens, each counting less the longer it has been unused. This predicts its coming work."""
        if self._live_tokens <= 0:
            return 0.0
        unused_s = now - self.used_at
        return self._live_tokens * math.exp(-unused_s / self.memory_s) if unused_s > 0 else self._live_tokens

    def blocks_left(self, span: Span, blocks: int) -> int:
        """How many of a prefix's blocks are still held, given that the prefix ends within `span`."""
        if span.evicted:
            return 0
        if self.tokens <= self.capacity_tokens or span is not next(iter(self.held)):
            return blocks
        left_bytes = OFFSETS[span.tip.end] - (self.tokens - self.capacity_tokens) / span.tokens_per_byte
        while blocks and OFFSETS[blocks] > left_bytes:
            blocks -= 1
        return blocks

    def lifetime_s(self, now: float) -> float:
        """How long an unused prompt lasts here, judging by the next one to be evicted."""
        return math.inf if self.tokens < self.capacity_tokens else now - next(iter(self.held)).used_at

    def tokens_used_since(self, since: float) -> float:
        """How many of its tokens, evicted ones included, were last used after `since`."""
        tokens = 0
        for spans in (self.held, self.evicted):
            for span in islice(reversed(spans), _LONGEST_WALK):
                if span.used_at <= since:
                    return tokens
                tokens += span.tokens
            if len(spans) >= _LONGEST_WALK and span.used_at < self.used_at:
                scale = (self.used_at - since) / (self.used_at - span.used_at)
                return min(tokens * scale, self.tokens + self.evicted_tokens)
        return tokens
