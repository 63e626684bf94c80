"""What is simulated: the hardware, the fleet and the targets. The defaults are the reference fleet."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hardware:
    prefill_tokens_per_s: float
    kv_tokens: int
    step_s: float = 0.020
    """The fixed cost of any step, prefill or decode."""
    step_per_request_s: float = 0.00015
    tokens_per_step: float = 1.0
    """Above 1 with speculative decoding."""


PREFILL_H200 = Hardware(10_160, 686_000)
DECODE_H200 = Hardware(8_660, 1_370_000)


@dataclass(frozen=True)
class Scenario:
    prefills: tuple[Hardware, ...] = (PREFILL_H200,) * 8
    """None at all makes the decode endpoints unsplit engines."""
    decodes: tuple[Hardware, ...] = (DECODE_H200,) * 4
    batch_tokens: int | None = None
    """Prompts are chunked and batched into steps of this size. None: one whole prompt at a time."""
    long_prefill_tokens: int | None = None
    """The most that one prompt takes of a step, as with vLLM's `long_prefill_token_threshold`."""
    tokenize_tokens_per_s: float = 1_000_000
    """Every leg and slice is tokenized in full before it joins the engine's queue."""
    transfer_tokens_per_s: float = 700_000
    store_tokens: int = 0
    """The size of a KV store that all prefill endpoints share."""
    store_tokens_per_s: float = 100_000
    reports_capacity: bool = True
    reports_cached: bool = True
    sessions: bool = True
    """Clients send their session, where the workload has one."""
    replicas: int = 1
    lag_s: float = 0.002
    """A round trip to the ledger, and the time for one replica's change to reach the others."""
    disaggregate: str = "always"
    ttft_target_s: float = 5.0
    tpot_target_s: float = 0.05
    max_wait_s: float = 60.0
    """pdproxy refuses a request that has not started by then."""
    speed: float = 1.0
    """How much faster than stated the whole fleet, its users and the targets appear to pdproxy."""
    duration_s: float | None = None
    """The first fifth is not counted. None: the workload's own."""
    routing: dict[str, object] = field(default_factory=dict)
    """More of pdproxy's routing settings."""
