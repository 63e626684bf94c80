"""Which endpoint holds which prefix: one radix tree over the fingerprint chains of served prompts."""

from collections import deque
from collections.abc import Container, Iterator
from itertools import islice
from operator import attrgetter

from pdproxy.routing.cache import Cache, Node, Span
from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.prompts import FINGERPRINT_BYTES as WIDTH
from pdproxy.routing.prompts import OFFSETS

_SPAN_BYTES = 1000  # the measured cost of a span with its nodes, without their fingerprints
_REMEMBERED_CAPACITIES = 3  # evicted prompts are remembered up to this many times the cache's capacity
_SWEPT_SPANS = 16  # spans of forgotten caches that each change frees, so that forgetting never stalls
_UNUSED_S = 600.0  # after this long without a prompt, the cache of an endpoint that is not ours is dropped
_OWN_FORKS = 2  # a conversation forks when a turn is retried or edited, but seldom more often at one place


class Match:
    """Where one prompt stands in the index. It is valid until the index changes."""

    __slots__ = ("_path", "known_blocks")

    def __init__(self, path: list[tuple[Node, int]]) -> None:
        self._path = path[::-1]
        self.known_blocks = path[-1][1] if path else 0
        """The longest prefix that some endpoint holds, or has lately evicted."""

    def held_blocks(self, cache: Cache) -> int:
        """The longest prefix that a cache still holds."""
        held = 0
        for node, blocks in self._path:
            if blocks <= held:
                break
            if span := node.holders.get(cache):
                held = max(held, cache.blocks_left(span, blocks))
        return held

    def last_use(self, cache: Cache) -> tuple[Span, int] | None:
        """The span in which the cache's longest prefix ends, evicted or not, and that prefix's blocks."""
        for node, blocks in self._path:
            if span := node.holders.get(cache):
                return span, blocks
        return None

    def holders(self, limit: int) -> Iterator[str]:
        """Endpoints that have had a prefix, longest first, and at most `limit` for each length."""
        for node, _ in self._path:
            for cache in islice(node.holders, limit):
                yield cache.endpoint

    def shared_blocks(self) -> int:
        """The opening that many conversations have in common, such as a system prompt."""
        for node, blocks in self._path:
            if len(node.children) > _OWN_FORKS:
                return blocks
        return 0


class _Caches(dict[str, Cache]):
    def __missing__(self, endpoint: str) -> Cache:
        return self.setdefault(endpoint, Cache(endpoint))


class PrefixIndex:
    """The cost of a look-up grows with the forks on a prompt's path, and with nothing else."""

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self.max_bytes = max_bytes
        self.size_bytes = 0
        self._root = Node(None, b"", 0)
        self._caches = _Caches()
        self.cache = self._caches.__getitem__
        self._unkept_since: dict[str, float] = {}
        self._forgotten: deque[Cache] = deque()

    def __len__(self) -> int:
        return sum(len(cache.held) + len(cache.evicted) for cache in self._caches.values())

    def find(self, chain: bytes) -> Match:
        return Match(self._path(chain))

    def match(self, chain: bytes) -> dict[str, int]:
        """For each endpoint that holds a prefix of `chain`, the length of that prefix in blocks."""
        found = self.find(chain)
        return {name: held for name, cache in self._caches.items() if (held := found.held_blocks(cache))}

    def last_use(self, endpoint: str, chain: bytes) -> tuple[Span, int] | None:
        """The span in which the endpoint's longest prefix of `chain` ends, evicted or not, and its blocks."""
        return self.find(chain).last_use(cache) if (cache := self._caches.get(endpoint)) else None

    def holders_of(self, session: str) -> list[str]:
        return [name for name, cache in self._caches.items() if session in cache.sessions]

    def add(self, prompt: CachedPrompt, now: float) -> int:
        """The endpoint has just used the whole prompt. Returns how many of its blocks were known there."""
        blocks = len(prompt.chain) // WIDTH
        if not 0 < blocks < len(OFFSETS) or prompt.tokens <= 0:
            return 0
        if self._forgotten:
            self._sweep()
        cache = self.cache(prompt.endpoint)
        before = cache.size_bytes
        path = self._grow(prompt.chain[: blocks * WIDTH])
        density = prompt.tokens / OFFSETS[blocks]
        span = Span(path[-1], now, density, prompt.tokens, _SPAN_BYTES + len(prompt.chain), prompt.session)
        taken: dict[Span, int] = {}
        known = 0
        for node in path:
            if older := node.holders.get(cache):
                taken[older] = known = node.end
            node.holders[cache] = span
        for older, end in taken.items():
            if end == older.tip.end:
                cache.remove(older)
                if older.tip.children:
                    _merge(older.tip)
            else:
                left = round((OFFSETS[older.tip.end] - OFFSETS[end]) * older.tokens_per_byte)
                cache.shrink(older, min(older.tokens, left))
        cache.add(span)
        self.size_bytes += cache.size_bytes - before
        if cache.evicted or self.size_bytes > self.max_bytes:
            self._trim(cache)
        return known

    def forget(self, endpoint: str) -> None:
        """The endpoint's cache is empty, as after a restart."""
        if (cache := self._caches.get(endpoint)) and cache.size_bytes:
            self._caches[endpoint] = cache.emptied()
            self._forgotten.append(cache)
            self._sweep()

    def prune(self, keep: Container[str], now: float) -> None:
        """Drop the caches of endpoints that are not in `keep`, unless other replicas still fill them."""
        for _ in range(16):
            self._sweep()
        # At start-up, old prompts are loaded before their endpoints are up, so age alone is not enough.
        self._unkept_since = {
            name: self._unkept_since.get(name, now) for name in self._caches if name not in keep
        }
        for name, since in self._unkept_since.items():
            cache = self._caches[name]
            if not cache.size_bytes or now - max(since, cache.used_at) > _UNUSED_S:
                self.forget(name)
                del self._caches[name]

    def evict(self, endpoint: str, chain: bytes) -> None:
        """The endpoint has lost the last block of `chain`, and so everything that follows that block."""
        path, blocks = self._path(chain), len(chain) // WIDTH
        cache = self._caches.get(endpoint)
        if not path or path[-1][1] < blocks or cache is None or cache not in path[-1][0].holders:
            return
        lost = path[-1][0]
        assert lost.parent is not None
        kept = lost.parent if lost.parent.end == blocks - 1 else _split(lost, blocks - 1)
        below = [lost]
        for node in below:
            below.extend(child for child in node.children.values() if cache in child.holders)
        for node in reversed(below):
            span = node.holders[cache]
            if span.tip is node and span is kept.holders.get(cache):
                lost_tokens = round((OFFSETS[node.end] - OFFSETS[kept.end]) * span.tokens_per_byte)
                cache.shrink(span, max(0, span.tokens - lost_tokens))
                span.tip = kept
            elif span.tip is node:
                cache.remove(span)
                self.size_bytes -= span.size_bytes
            _let_go(node, cache)

    def _sweep(self) -> None:
        for _ in range(_SWEPT_SPANS if self._forgotten else 0):
            if self._forgotten[0].size_bytes:
                self._drop_oldest(self._forgotten[0])
            else:
                self._forgotten.popleft()
                return

    def _trim(self, cache: Cache) -> None:
        for _ in range(_SWEPT_SPANS):
            if cache.evicted_tokens <= _REMEMBERED_CAPACITIES * cache.capacity_tokens:
                break
            self._drop_oldest(cache)
        while self.size_bytes > self.max_bytes:
            if self._forgotten:
                self._sweep()
            else:
                self._drop_oldest(max(self._caches.values(), key=attrgetter("size_bytes")))

    def _path(self, chain: bytes) -> list[tuple[Node, int]]:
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

    def _grow(self, chain: bytes) -> list[Node]:
        """The nodes that spell `chain` exactly, made where they are missing."""
        path = []
        for node, blocks in self._path(chain):  # Only the last can be matched in part.
            path.append(node if blocks == node.end else _split(node, blocks))
        last = path[-1] if path else self._root
        if rest := chain[last.end * WIDTH :]:
            leaf = last.children[rest[:WIDTH]] = Node(last, rest, len(chain) // WIDTH)
            path.append(leaf)
        return path

    def _drop_oldest(self, cache: Cache) -> None:
        span = next(iter(cache.evicted or cache.held))
        cache.remove(span)
        self.size_bytes -= span.size_bytes
        node = span.tip
        while (parent := node.parent) and node.holders.get(cache) is span:
            _let_go(node, cache)
            node = parent
        _merge(node)


def _let_go(node: Node, cache: Cache) -> None:
    assert node.parent is not None
    del node.holders[cache]
    if node.holders:
        _merge(node)
    else:
        del node.parent.children[node.chain[:WIDTH]]


def _merge(node: Node) -> None:
    """Fold a node into its only child if nothing tells them apart, which keeps paths short."""
    if node.parent is None or len(node.children) != 1:
        return
    (child,) = node.children.values()
    if child.holders == node.holders:
        child.chain, child.parent = node.chain + child.chain, node.parent
        node.parent.children[node.chain[:WIDTH]] = child


def _split(node: Node, end: int) -> Node:
    """Cut a node after `end` blocks from the root, and return the upper part."""
    assert node.parent is not None
    cut = (end - node.parent.end) * WIDTH
    upper = Node(node.parent, node.chain[:cut], end, dict(node.holders))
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
