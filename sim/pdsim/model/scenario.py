"""What is simulated: the hardware, the engines, the clients and the targets.

The defaults describe the `small-cache` fleet. `fleets.py` names the others.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Hardware:
    """One server. Speeds and sizes are those of each of its ranks, and each rank is an endpoint."""

    prefill_tokens_per_s: float
    kv_tokens: int
    """The KV cache on the GPU, which holds both running requests and cached prefixes."""
    step_s: float = 0.020
    """The fixed cost of a step."""
    step_per_request_s: float = 0.00015
    """What each decoding request adds to a step."""
    tokens_per_step: float = 1.0
    """Above 1 with speculative decoding."""
    step_per_context_token_s: float = 0.0
    """What each token in the context of a decoding request adds to a step."""
    host_tokens: int = 0
    """The size of the cache in host memory. It also holds a copy of what is on the GPU."""
    ranks: int = 1
    """Data-parallel ranks. They run in lockstep: every step ends at the same moment on all of them."""
    prefix_cache: bool = True
    max_requests: int | None = None
    """The most requests in a decode batch, as with vLLM's `--max-num-seqs`."""
    doubling_tokens: int | None = None
    """A prompt token at this position takes twice as long as the first. With None, all take equally long."""

    @property
    def cache_tokens(self) -> int:
        return max(self.kv_tokens, self.host_tokens) if self.prefix_cache else 0


PREFILL_H200 = Hardware(10_160, 686_000)
DECODE_H200 = Hardware(8_660, 1_370_000)


@dataclass(frozen=True)
class Scenario:
    prefills: tuple[Hardware, ...] = (PREFILL_H200,) * 8
    """With none at all, the decode servers compute prompts too."""
    decodes: tuple[Hardware, ...] = (DECODE_H200,) * 4

    engine: Literal["vllm", "sglang"] = "vllm"
    """vLLM gets its two legs one after the other. SGLang gets both at once, and serves nothing whole."""
    batch_tokens: int | None = None
    """The most prompt tokens that a rank computes in a step. With None, a step is one whole prompt."""
    long_prefill_tokens: int | None = None
    """The most that one prompt takes of a step, as with vLLM's `--long-prefill-token-threshold`."""
    shortest_first: bool = False
    """SGLang's `--schedule-policy shortest-prefill-first`, in place of arrival order."""
    page_tokens: int = 512
    """Caches hold whole pages of this many tokens. It is a multiple of 64."""
    overlap: bool = True
    """The engine fixes its next step while one runs, as both engines do on GPUs. It needs `batch_tokens`."""
    sparse_state: bool = False
    """A hit can end only where a prompt has ended or branched, as on hybrid and sliding-window models."""
    drafts: bool = False
    """A page is cached only if a token follows it, as with EAGLE and MTP."""
    tokenize_tokens_per_s: float = 1_000_000
    tokenizers_per_rank: int | None = None
    """How many prompts a server can tokenize at once, for each of its ranks. With None, any number."""
    transfer_tokens_per_s: float = 700_000
    """From prefill to decode."""
    host_tokens_per_s: float = 850_000
    """From host memory to the GPU. llm-d measured 59 ms for 50,000 tokens."""
    store_tokens: int = 0
    """The size of a KV store that all prefill endpoints share."""
    store_tokens_per_s: float = 100_000
    """From that store, or from a peer's host memory, to one rank."""
    peer_tiers: bool = False
    """A rank with a host tier can pull a prefix from another's, as with vLLM's peer tier."""
    pull_s: float = 0.7
    """What a pull takes besides its tokens. llm-d measured at least 1.2 s in all."""

    reports_capacity: bool = True
    """Engines report the size of their cache on the GPU."""
    reports_settings: bool = False
    """They also report their host cache's size and how they schedule, as SGLang does."""
    reports_cached: bool = True
    answer_alike: bool = True
    """The prefill servers have the decode servers' parsers, and pdproxy has evidence of that."""

    sessions: bool = True
    """Clients send their session, where the workload has one."""
    retries: int = 0
    """How often a client in a conversation sends a refused request again before it gives up."""
    flex_tenant: str | None = None
    """All of this tenant's requests are flex."""
    max_context_tokens: int | None = None
    """A conversation ends before its first prompt that is longer than this."""

    replicas: int = 1
    """Of pdproxy. A rival always runs as one process, which is its best case."""
    lag_s: float = 0.002
    """A round trip to the ledger, and the time for one replica's change to reach the others."""
    disaggregate: str = "always"
    ttft_target_s: float = 5.0
    tpot_target_s: float = 0.05
    max_wait_s: float = 3600.0
    """pdproxy refuses a request that has not started by then."""
    routing: dict[str, object] = field(default_factory=dict)
    """More of pdproxy's routing settings."""

    speed: float = 1.0
    """How much faster than stated the whole fleet, its users and the targets appear to pdproxy."""
    duration_s: float | None = None
    """How long traffic is played. With None, the workload decides."""
    warm_up_share: float = 0.2
    """The part of that time, at its start, whose requests are not counted."""
    lose_prefill_at_s: float | None = None
    """From this time on, the last prefill server takes no more requests."""
    drain_s: float = 0.0
    """For this long after that, its peers can still pull from it."""

    @property
    def prefill_endpoints(self) -> int:
        return sum(server.ranks for server in self.prefills)

    @property
    def decode_endpoints(self) -> int:
        return sum(server.ranks for server in self.decodes)
