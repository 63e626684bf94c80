"""The fleets. They are slow, so that a small machine can run them in real time."""

from dataclasses import dataclass, replace

CONTEXT_TOKENS = 142_000
BATCH_TOKENS = 8192
PAGE_TOKENS = 128


@dataclass(frozen=True)
class Timing:
    """One server. The names are those of the simulator's `Hardware`."""

    prefill_tokens_per_s: float
    kv_tokens: int
    host_tokens: int = 0
    step_s: float = 0.025
    step_per_request_s: float = 0.0005
    max_requests: int = 64


@dataclass(frozen=True)
class Fleet:
    prefills: tuple[Timing, ...]
    decodes: tuple[Timing, ...]
    conversations: int
    rivals: tuple[str, ...] = ()
    """vllm-router and SMG, each with its best policy for this fleet."""
    peer_tiers: bool = False
    """The servers with a host tier can pull from each other."""
    drains: bool = False
    """The first prefill server is drained when the measured window begins."""
    flex_workers: int = 0
    """Clients that send one flex request after another during that window."""


PREFILL = Timing(2500, 686_000)
DECODE = Timing(2500, 1_370_000)
_PEERS = Fleet((Timing(4000, 200_000, host_tokens=1_600_000),) * 2, (DECODE,), 8, peer_tiers=True)

FLEETS = {
    "prefill-bound": Fleet((PREFILL,) * 2, (DECODE,), 20, ("vllm-router-sticky", "smg")),
    "host-tier": Fleet(
        (Timing(4000, 200_000, host_tokens=1_600_000),) * 2,
        (DECODE,),
        20,
        ("vllm-router-sticky", "smg-sticky"),
    ),
    "decode-bound": Fleet(
        (Timing(20_000, 3_000_000),),
        (replace(DECODE, prefill_tokens_per_s=20_000, step_s=0.04, max_requests=3),) * 2,
        24,
        ("vllm-router-sticky", "smg-least"),
    ),
    "peers": _PEERS,
    "peers-drain": replace(_PEERS, drains=True),
    "peers-flex": replace(_PEERS, flex_workers=8),
}
