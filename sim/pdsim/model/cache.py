"""An engine's prefix cache."""

from bisect import bisect_left
from collections import OrderedDict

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
        held, refresh = self._pages, self._pages.move_to_end
        for page in reversed(pages):
            if page in held:
                refresh(page)
            else:
                held[page] = None
        for _ in range(len(held) - self._capacity):
            held.popitem(last=False)
