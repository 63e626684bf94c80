"""The real prefill and decode pairs that pdproxy is tested on, and what to expect of each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tests.real_engines import servers
from tests.real_engines.launches import VLLM_BLOCK_TOKENS
from tests.real_engines.proxy import Proxy, serving
from tests.real_engines.servers import Server

FOUR_APIS = ("chat", "completions", "responses", "messages")


def loaded_by_vllm(prefill: Server, decode: Server) -> float:
    return decode.metric("vllm:prompt_tokens_by_source_total", "external_kv_transfer")


def sent_by_sglang(prefill: Server, decode: Server) -> float:
    return prefill.metric("sglang:kv_transfer_total_mb_count")


@dataclass(frozen=True)
class Split:
    engine: str
    """The value of `--engine`."""
    prefill: str
    decode: str
    single: str
    """The server that answers alone, for comparison."""
    transferred: Callable[[Server, Server], float] = loaded_by_vllm
    block_tokens: int = VLLM_BLOCK_TOKENS
    apis: tuple[str, ...] = FOUR_APIS


SGLANG = {"transferred": sent_by_sglang, "block_tokens": 1, "apis": (*FOUR_APIS, "generate")}
SPLITS = {
    "vllm": Split("vllm", "vllm-prefill", "vllm-decode", "vllm-prefill"),
    "sglang": Split("sglang", "sglang-prefill", "sglang-decode", "sglang-unsplit", **SGLANG),
}


@dataclass(frozen=True)
class Stack:
    split: Split
    proxy: Proxy
    prefill: Server
    decode: Server
    single: Server

    def transferred(self) -> float:
        """A count in the engines' own metrics that grows with each KV transfer."""
        return self.split.transferred(self.prefill, self.decode)


@contextlib.contextmanager
def stack_of(split: Split) -> Iterator[Stack]:
    with servers.running(split.prefill, split.decode, split.single) as (prefill, decode, single):
        flags = ("--engine", split.engine, "--prefill", prefill.url, "--decode", decode.url)
        with serving(*flags, "--disaggregate", "always") as proxy:
            yield Stack(split, proxy, prefill, decode, single)
