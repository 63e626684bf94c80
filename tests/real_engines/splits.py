"""The real prefill and decode pairs that pdproxy is tested on, and what to expect of each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.real_engines import servers
from tests.real_engines.launches import VLLM_BLOCK_TOKENS
from tests.real_engines.proxy import Proxy, serving
from tests.real_engines.servers import Server

FOUR_APIS = ("chat", "completions", "responses", "messages")


def loaded_by_vllm(prefill: Server, decode: Server) -> float:
    return decode.metric("vllm:prompt_tokens_by_source_total", "external_kv_transfer")


def sent_by_sglang(prefill: Server, decode: Server) -> float:
    return prefill.metric("sglang:kv_transfer_total_mb_count")


def spared_to_llamacpp(prefill: Server, decode: Server) -> float:
    return prefill.metric("llamacpp:prompt_tokens_total") - decode.metric("llamacpp:prompt_tokens_total")


@dataclass(frozen=True)
class Split:
    engine: str
    """The value of `--engine`."""
    pair: str
    """The servers' names start with this."""
    single: str | None = None
    """The server that answers alone, for comparison, if the prefill server cannot."""
    transferred: Callable[[Server, Server], float] = loaded_by_vllm
    block_tokens: int = VLLM_BLOCK_TOKENS
    apis: tuple[str, ...] = FOUR_APIS
    """Those whose requests take both legs."""
    has_bootstrap_port: bool = False
    needs: tuple[str, ...] = ()
    """Servers that must be up before the pair starts."""
    flags: tuple[str, ...] = ()


SGLANG = {"transferred": sent_by_sglang, "block_tokens": 1, "apis": (*FOUR_APIS, "generate")}
LLAMACPP = {
    "transferred": spared_to_llamacpp,
    "block_tokens": 1,
    "apis": ("chat", "completions", "responses"),
}
DECLARED = Path(__file__).parents[2] / "config/engines/declared.yaml"
SPLITS = {
    "vllm": Split("vllm", "vllm"),
    "sglang": Split("sglang", "sglang", "sglang-unsplit", **SGLANG),
    "declared": Split("declared", "vllm", flags=("--config", str(DECLARED))),
    "push": Split("vllm-push", "push"),
    "llamacpp": Split("llamacpp", "llamacpp", "llamacpp-unsplit", **LLAMACPP),
    "mooncake-vllm": Split("vllm-mooncake", "mooncake", has_bootstrap_port=True),
    "mooncake-sglang": Split("sglang", "sglang-mooncake", "sglang-mooncake-unsplit", **SGLANG),
    "mooncake-store": Split("vllm-store", "store", needs=("store-master",)),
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
    names = f"{split.pair}-prefill", f"{split.pair}-decode", split.single or f"{split.pair}-prefill"
    with servers.running(*split.needs), servers.running(*names) as (prefill, decode, single):
        port = [str(prefill.ports["transfer"])] if split.has_bootstrap_port else []
        flags = ("--engine", split.engine, "--prefill", prefill.url, *port, "--decode", decode.url)
        with serving(*split.flags, *flags, "--disaggregate", "always") as proxy:
            yield Stack(split, proxy, prefill, decode, single)
