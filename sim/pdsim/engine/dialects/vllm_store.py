"""vLLM over a shared store: every engine saves the blocks that it computes, and loads those that it finds."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import takewhile
from pathlib import Path

from pdsim.engine.calls import Call, Choice
from pdsim.engine.dialects.vllm import Vllm
from pdsim.engine.prompts import Json


class VllmStore(Vllm):
    def params(self, call: Call) -> Json:
        return {}

    @asynccontextmanager
    async def loaded(self, call: Call) -> AsyncIterator[None]:
        for choice in call.choices:
            await self._load(call, choice)
        async with super().loaded(call):
            for choice in call.choices:
                for file in self._files(call, choice):
                    file.touch()
            yield

    async def _load(self, call: Call, choice: Choice) -> None:
        cache, chain = self.gpu.caches[call.rank], self.gpu.chain(call, choice)
        found = len(list(takewhile(Path.exists, self._files(call, choice))))
        if (tokens := found * cache.block_tokens - cache.match(chain, choice.prompt_tokens + 1).tokens) > 0:
            await self.gpu.spend(tokens / self.settings.transfer_tokens_per_s)
            cache.store(chain[:found])
            self.counters.update(transferred_tokens=tokens, transfers=1)

    def _files(self, call: Call, choice: Choice) -> list[Path]:
        """An empty file stands for each full block. All ranks share them."""
        if not self.settings.shared_dir:
            return []
        return [Path(self.settings.shared_dir, f"{link:016x}") for link in self.gpu.chain(call, choice)]
