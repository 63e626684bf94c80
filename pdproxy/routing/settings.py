"""The settings of one pool's routing."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Policy = Literal["kv_aware", "round_robin", "least_tokens", "session_hash"]


class RoutingSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prefill_policy: Policy = Field(
        default="kv_aware",
        description="How the endpoint that computes a prompt is chosen. Only `kv_aware` makes requests "
        "wait in the proxy, slices them, or follows `disaggregate: auto`.",
    )
    decode_policy: Policy = Field(default="kv_aware", description="How the decode endpoint is chosen.")
    disaggregate: Literal["always", "auto"] = Field(
        default="auto",
        description="`always`: every request that can takes both legs. `auto`: the decode endpoint "
        "computes the prompt itself when that is cheaper and its time per token stays in target.",
    )
    ttft_target: float = Field(
        default=5.0, gt=0, description="The time to first token that routing aims at, in seconds."
    )
    tpot_target: float = Field(
        default=0.05, gt=0, description="The mean time per output token that routing aims at, in seconds."
    )
    slicing: bool = Field(
        default=True,
        description="On a busy pool, compute a long cold prompt in steps so that short ones can pass.",
    )
    shared_store: bool = Field(
        default=False,
        description="The prefill endpoints share a KV store, so any of them can load a cached prefix.",
    )
