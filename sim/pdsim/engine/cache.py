"""Prefix caches of chained block hashes, which evict the least recently used."""

from collections import OrderedDict
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdsim.engine.model import TOKEN_BYTES


class PrefixCache:
    def __init__(self, capacity_tokens: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._capacity_blocks = capacity_tokens // block_tokens
        # The value says whether the block was filled from the wrong KV.
        self._blocks: OrderedDict[int, bool] = OrderedDict()

    def chain(self, prompt: bytes, namespace: str) -> list[int]:
        """A hash for each full block, which covers all that comes before it too."""
        size = self.block_tokens * TOKEN_BYTES
        link = xxh3_64_intdigest(namespace.encode(errors="surrogatepass"))
        return [
            link := xxh3_64_intdigest(prompt[start : start + size], link)
            for start in range(0, len(prompt) - size + 1, size)
        ]

    def match(self, chain: list[int], prompt_tokens: int) -> tuple[int, bool]:
        """The cached tokens, and whether any are corrupt. The last token is always computed."""
        found, corrupt = 0, False
        for link in chain[: (prompt_tokens - 1) // self.block_tokens]:
            if link not in self._blocks:
                break
            found += 1
            corrupt |= self._blocks[link]
        return found * self.block_tokens, corrupt

    def store(self, chain: list[int], corrupt: bool = False) -> None:
        # Backwards, so that a prompt loses its tail before its head.
        for link in reversed(chain):
            self._blocks.setdefault(link, corrupt)
            self._blocks.move_to_end(link)
        while len(self._blocks) > self._capacity_blocks:
            self._blocks.popitem(last=False)

    def spoil(self) -> None:
        self._blocks = OrderedDict.fromkeys(self._blocks, True)

    def clear(self) -> None:
        self._blocks.clear()


class Hit(NamedTuple):
    tokens: int = 0
    host_tokens: int = 0
    """Those of `tokens` that must first be loaded from host memory."""
    corrupt: bool = False


class Tiers:
    """One rank's GPU cache, and the host memory to which it writes a copy of every block."""

    def __init__(self, gpu_tokens: int, host_tokens: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.gpu = PrefixCache(gpu_tokens, block_tokens)
        self.host = PrefixCache(host_tokens, block_tokens) if host_tokens else None

    def match(self, chain: list[int], prompt_tokens: int) -> Hit:
        on_gpu, corrupt = self.gpu.match(chain, prompt_tokens)
        on_host, corrupt_on_host = self.host.match(chain, prompt_tokens) if self.host else (0, False)
        if on_host > on_gpu:
            return Hit(on_host, on_host - on_gpu, corrupt or corrupt_on_host)
        return Hit(on_gpu, 0, corrupt)

    def store(self, chain: list[int], corrupt: bool = False, host_tokens: int | None = None) -> None:
        """Only the first `host_tokens` are copied to host memory, if that is given."""
        self.gpu.store(chain, corrupt)
        if self.host:
            self.host.store(
                chain if host_tokens is None else chain[: host_tokens // self.block_tokens], corrupt
            )
