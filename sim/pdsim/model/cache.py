"""One tier of a prefix cache."""

from bisect import bisect_right, insort
from collections import OrderedDict

from pdsim.workloads.requests import BLOCK_TOKENS, Runs, clip


class _Use:
    """The last use of a run's blocks up to `end`, except for those that a later and shorter use covers."""

    __slots__ = ("end", "first")

    def __init__(self, first: int, end: int) -> None:
        self.first = first
        self.end = end


class PrefixCache:
    """Evicts the least recently used blocks, and of one prompt the last blocks first.

    A prompt is a few runs of consecutive block ids. The cache keeps runs, not blocks, so the cost of a call
    does not grow with the prompt's length. The runs must be as long as possible (see `merged`): only then is
    a block always in a run with the same first id.
    """

    def __init__(self, capacity_tokens: int, page_tokens: int = BLOCK_TOKENS) -> None:
        self._page_blocks = page_tokens // BLOCK_TOKENS
        self._free_blocks = capacity_tokens // page_tokens * self._page_blocks
        self._uses: dict[int, list[_Use]] = {}
        """For each run, by its first id: its uses, from the oldest and longest to the newest and shortest."""
        self._oldest_first: OrderedDict[_Use, None] = OrderedDict()

    def hit_tokens(self, runs: Runs) -> int:
        blocks = 0
        for first, count in runs:
            uses = self._uses.get(first)
            held = uses[0].end if uses else 0
            if held < count:
                blocks += held
                break
            blocks += count
        return (blocks - blocks % self._page_blocks) * BLOCK_TOKENS

    def store(self, runs: Runs, tokens: int) -> None:
        """Keep the whole pages among the first `tokens` of a prompt, as the most recently used."""
        left = tokens // BLOCK_TOKENS
        left -= left % self._page_blocks
        order, new = self._oldest_first, []
        for first, count in runs:
            if left <= 0:
                break
            use = _Use(first, count if count < left else left)
            left -= count
            uses = self._uses.setdefault(first, [])
            held = uses[0].end if uses else 0
            if use.end > held:
                self._free_blocks -= use.end - held
            while uses and uses[-1].end <= use.end:
                del order[uses.pop()]
            uses.append(use)
            new.append(use)
        for use in reversed(new):
            order[use] = None
        while self._free_blocks < 0:
            self._evict()

    def keep(self, runs: Runs, tokens: int) -> None:
        """Store a prompt that has been computed to its end."""
        self.store(runs, tokens)

    def branch(self, runs: Runs, tokens: int) -> None:
        """A prompt is about to be computed past the point where it leaves what is cached."""

    def _evict(self) -> None:
        use = next(iter(self._oldest_first))
        uses = self._uses[use.first]
        own = use.end - (uses[1].end if len(uses) > 1 else 0)
        taken = min(own, -self._free_blocks)
        use.end -= taken
        self._free_blocks += taken
        if taken == own:
            del self._oldest_first[use], uses[0]
            if not uses:
                del self._uses[use.first]


class SparseCache(PrefixCache):
    """A hybrid model's cache. It has the recurrent state only where prompts have ended or branched."""

    def __init__(self, capacity_tokens: int, page_tokens: int = BLOCK_TOKENS) -> None:
        super().__init__(capacity_tokens, page_tokens)
        self._states: dict[int, list[int]] = {}
        """For each run, by its first id: after how many of its blocks a state is kept, in order."""

    def hit_tokens(self, runs: Runs) -> int:
        blocks = super().hit_tokens(runs) // BLOCK_TOKENS
        for first, count in reversed(clip(runs, 0, blocks)):
            blocks -= count
            states = self._states.get(first, [])
            if at := bisect_right(states, count):
                return (blocks + states[at - 1]) * BLOCK_TOKENS
        return 0

    def keep(self, runs: Runs, tokens: int) -> None:
        self.store(runs, tokens)
        self._keep_state(runs, tokens)

    def branch(self, runs: Runs, tokens: int) -> None:
        self._keep_state(runs, min(tokens, super().hit_tokens(runs)))

    def _keep_state(self, runs: Runs, tokens: int) -> None:
        blocks = tokens // BLOCK_TOKENS
        if kept := clip(runs, 0, blocks - blocks % self._page_blocks):
            first, count = kept[-1]
            if count not in (states := self._states.setdefault(first, [])):
                insort(states, count)
