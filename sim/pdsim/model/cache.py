"""An engine's prefix cache."""

from bisect import bisect_left
from collections import OrderedDict, deque

from pdsim.model.flight import PAGE_TOKENS


class PageCache:
    """Evicts the least recently used pages, and of one prompt the last pages first."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens // PAGE_TOKENS
        self._pages: OrderedDict[int, None] = OrderedDict()

    def hit_tokens(self, pages: list[int]) -> int:
        held = self._pages
        return PAGE_TOKENS * bisect_left(pages, True, key=lambda page: page not in held)

    def store(self, pages: list[int]) -> None:
        held, known = self._pages, self.hit_tokens(pages) // PAGE_TOKENS
        held.update(dict.fromkeys(reversed(pages[known:])))
        deque(map(held.move_to_end, reversed(pages[:known])), maxlen=0)  # a loop in C
        for _ in range(len(held) - self._capacity):
            held.popitem(last=False)
