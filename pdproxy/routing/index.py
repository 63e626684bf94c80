"""Which endpoint holds which prefix: one radix tree of chains, and each endpoint's eviction order."""

import math
from collections import OrderedDict

from msgspec import Struct

from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.prompts import FINGERPRINT_BYTES as WIDTH
from pdproxy.routing.prompts import OFFSETS

_SPAN_BYTES = 1000  # measured cost of a span with its nodes, without their fingerprints


class _Node(Struct, eq=False):
    """A run of blocks that every holder of one of them holds in full."""

    parent: "_Node | None"
    chain: bytes
    end: int
    """The number of blocks from the root to the end of this run."""
    holders: "dict[str, Span]" = {}
    children: "dict[bytes, _Node]" = {}


class Span(Struct, eq=False):
    """The tail of a cached prompt that no later prompt on its endpoint has used. It ages as one."""

    tip: _Node
    used_at: float
    tokens_per_byte: float
    tokens: int
    size_bytes: int
    evicted: bool = False


class Cache:
    """One endpoint's prefix cache, taken to evict the least recently used tokens first.

    Evicted spans are remembered for a while, because a hit on one shows that the capacity is too low.
    """

    def __init__(self) -> None:
        self.capacity_tokens = math.inf
        self.tokens = 0
        """In `held`. What exceeds the capacity is gone from the end of the oldest span."""
        self.held: OrderedDict[Span, None] = OrderedDict()
        self.evicted: OrderedDict[Span, None] = OrderedDict()
        self.evicted_tokens = 0
        self.size_bytes = 0

    def resize(self, capacity_tokens: float) -> None:
        self.capacity_tokens = capacity_tokens
        while self.evicted and self.tokens < capacity_tokens:
            span, _ = self.evicted.popitem()
            span.evicted = False
            self.evicted_tokens -= span.tokens
            self.tokens += span.tokens
            self.held[span] = None
            self.held.move_to_end(span, last=False)
        while self.held and self.tokens - (span := next(iter(self.held))).tokens >= capacity_tokens:
            del self.held[span]
            span.evicted = True
            self.tokens -= span.tokens
            self.evicted_tokens += span.tokens
            self.evicted[span] = None

    def add(self, span: Span) -> None:
        self.held[span] = None
        self.tokens += span.tokens
        self.size_bytes += span.size_bytes

    def shrink(self, span: Span, tokens: int) -> None:
        if span.evicted:
            self.evicted_tokens -= span.tokens - tokens
        else:
            self.tokens -= span.tokens - tokens
        span.tokens = tokens

    def remove(self, span: Span) -> None:
        self.shrink(span, 0)
        self.size_bytes -= span.size_bytes
        del (self.evicted if span.evicted else self.held)[span]

    def blocks_left(self, span: Span, blocks: int) -> int:
        """How many of a prefix's blocks are left, given that it ends within `span`."""
        if span.evicted:
            return 0
        if self.tokens <= self.capacity_tokens or span is not next(iter(self.held)):
            return blocks
        left_bytes = OFFSETS[span.tip.end] - (self.tokens - self.capacity_tokens) / span.tokens_per_byte
        while blocks and OFFSETS[blocks] > left_bytes:
            blocks -= 1
        return blocks

    def lifetime_s(self, now: float) -> float:
        """How long an unused prompt lasts here, judging by the next to go."""
        return math.inf if self.tokens < self.capacity_tokens else now - next(iter(self.held)).used_at

    def tokens_newer_than(self, span: Span) -> int:
        newer = 0
        for spans in (self.held, self.evicted):
            for other in reversed(spans):
                if other is span:
                    return newer
                newer += other.tokens
        return newer


class PrefixIndex:
    """Costs grow with the forks on a prompt's path, not with its length or the number of prompts."""

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self.max_bytes = max_bytes
        self.size_bytes = 0
        self.reuse_gap_s: float | None = None
        """The recent mean time from a prompt's use to its next, weighted by tokens."""
        self._reuse_tokens = 0.0
        self._root = _Node(None, b"", 0)
        self._caches: dict[str, Cache] = {}

    def __len__(self) -> int:
        return sum(len(cache.held) + len(cache.evicted) for cache in self._caches.values())

    def cache(self, endpoint: str) -> Cache:
        if endpoint not in self._caches:
            self._caches[endpoint] = Cache()
        return self._caches[endpoint]

    def match(self, chain: bytes) -> dict[str, int]:
        """For each endpoint that holds a prefix of `chain`, its length in blocks."""
        found: dict[str, int] = {}
        whole: set[str] = set()
        for node, blocks in reversed(self._path(chain)):
            for endpoint in node.holders.keys() - whole:
                left = self._caches[endpoint].blocks_left(node.holders[endpoint], blocks)
                if left == blocks:
                    whole.add(endpoint)
                if left > found.get(endpoint, 0):
                    found[endpoint] = left
        return found

    def known_blocks(self, chain: bytes) -> int:
        """The longest prefix of `chain` that some endpoint holds or has lately evicted."""
        path = self._path(chain)
        return path[-1][1] if path else 0

    def forks(self, chain: bytes) -> int:
        """In how many ways known prompts go on from where `chain` leaves them."""
        path = self._path(chain)
        return len(path[-1][0].children) if path and path[-1][1] == path[-1][0].end else 0

    def last_use(self, endpoint: str, chain: bytes) -> tuple[Span, int] | None:
        """The span in which the endpoint's longest prefix of `chain` ends, evicted or not, and its blocks."""
        for node, blocks in reversed(self._path(chain)):
            if span := node.holders.get(endpoint):
                return span, blocks
        return None

    def add(self, prompt: CachedPrompt, now: float) -> int:
        """The endpoint has just used the whole prompt. Returns how many of its blocks were known there."""
        blocks = len(prompt.chain) // WIDTH
        if not 0 < blocks < len(OFFSETS) or prompt.tokens <= 0:
            return 0
        endpoint, cache = prompt.endpoint, self.cache(prompt.endpoint)
        before = cache.size_bytes
        path = self._grow(prompt.chain[: blocks * WIDTH])
        density = prompt.tokens / OFFSETS[blocks]
        span = Span(path[-1], now, density, prompt.tokens, _SPAN_BYTES + len(prompt.chain))
        taken: dict[Span, int] = {}
        for node in path:
            if older := node.holders.get(endpoint):
                taken[older] = node.end
            node.holders[endpoint] = span
        for older, end in taken.items():
            left = round((OFFSETS[older.tip.end] - OFFSETS[end]) * older.tokens_per_byte)
            self._note_reuse(now - older.used_at, older.tokens - left, left)
            if end == older.tip.end:
                cache.remove(older)
                _merge(older.tip)
            else:
                cache.shrink(older, left)
        cache.add(span)
        cache.resize(cache.capacity_tokens)
        self.size_bytes += cache.size_bytes - before
        while cache.evicted_tokens > 2 * cache.capacity_tokens:
            self._drop_oldest(endpoint)
        while self.size_bytes > self.max_bytes:
            self._drop_oldest(max(self._caches, key=lambda name: self._caches[name].size_bytes))
        return max(taken.values(), default=0)

    def forget(self, endpoint: str) -> None:
        cache = self._caches.get(endpoint)
        while cache and (cache.held or cache.evicted):
            self._drop_oldest(endpoint)

    def evict(self, endpoint: str, chain: bytes) -> None:
        """The endpoint has lost the last block of `chain`, and so everything that follows that block."""
        path, blocks = self._path(chain), len(chain) // WIDTH
        if not path or path[-1][1] < blocks or endpoint not in path[-1][0].holders:
            return
        cache, lost = self._caches[endpoint], path[-1][0]
        assert lost.parent is not None
        kept = lost.parent if lost.parent.end == blocks - 1 else _split(lost, blocks - 1)
        below = [lost]
        for node in below:
            below.extend(child for child in node.children.values() if endpoint in child.holders)
        for node in reversed(below):
            span = node.holders[endpoint]
            if span.tip is node and span is kept.holders.get(endpoint):
                lost_tokens = round((OFFSETS[node.end] - OFFSETS[kept.end]) * span.tokens_per_byte)
                cache.shrink(span, max(0, span.tokens - lost_tokens))
                span.tip = kept
            elif span.tip is node:
                cache.remove(span)
                self.size_bytes -= span.size_bytes
            _let_go(node, endpoint)

    def _note_reuse(self, gap_s: float, tokens: int, left: int) -> None:
        if tokens <= left or gap_s <= 0:  # a shared opening, not a conversation's next turn
            return
        self._reuse_tokens = 0.999 * self._reuse_tokens + tokens
        mean = self.reuse_gap_s or 0.0
        self.reuse_gap_s = mean + (gap_s - mean) * tokens / self._reuse_tokens

    def _path(self, chain: bytes) -> list[tuple[_Node, int]]:
        """The nodes that `chain` enters, each with the number of blocks matched so far."""
        path = []
        node, at = self._root, 0
        while child := node.children.get(chain[at : at + WIDTH]):
            if not chain.startswith(child.chain, at):
                path.append((child, node.end + _common_blocks(child.chain, chain[at:])))
                break
            path.append((child, child.end))
            node, at = child, child.end * WIDTH
        return path

    def _grow(self, chain: bytes) -> list[_Node]:
        """The nodes that spell `chain` exactly, made where they are missing."""
        matched = self._path(chain)
        path = [node for node, _ in matched]
        if matched and matched[-1][1] < path[-1].end:
            path[-1] = _split(*matched[-1])
        last = path[-1] if path else self._root
        if rest := chain[last.end * WIDTH :]:
            leaf = last.children[rest[:WIDTH]] = _Node(last, rest, len(chain) // WIDTH)
            path.append(leaf)
        return path

    def _drop_oldest(self, endpoint: str) -> None:
        cache = self._caches[endpoint]
        span = next(iter(cache.evicted or cache.held))
        cache.remove(span)
        self.size_bytes -= span.size_bytes
        node = span.tip
        while (parent := node.parent) and node.holders.get(endpoint) is span:
            _let_go(node, endpoint)
            node = parent
        _merge(node)


def _let_go(node: _Node, endpoint: str) -> None:
    assert node.parent is not None
    del node.holders[endpoint]
    if node.holders:
        _merge(node)
    else:
        del node.parent.children[node.chain[:WIDTH]]


def _merge(node: _Node) -> None:
    """Fold a node into its only child if nothing tells them apart, which keeps paths short."""
    if node.parent is None or len(node.children) != 1:
        return
    (child,) = node.children.values()
    if child.holders == node.holders:
        child.chain, child.parent = node.chain + child.chain, node.parent
        node.parent.children[node.chain[:WIDTH]] = child


def _split(node: _Node, end: int) -> _Node:
    """Cut a node after `end` blocks from the root, and return the upper part."""
    assert node.parent is not None
    cut = (end - node.parent.end) * WIDTH
    upper = _Node(node.parent, node.chain[:cut], end, dict(node.holders))
    node.parent.children[upper.chain[:WIDTH]] = upper
    node.parent, node.chain = upper, node.chain[cut:]
    upper.children[node.chain[:WIDTH]] = node
    return upper


def _common_blocks(one: bytes, other: bytes) -> int:
    low, high = 0, min(len(one), len(other)) // WIDTH
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[: middle * WIDTH]):
            low = middle
        else:
            high = middle - 1
    return low
