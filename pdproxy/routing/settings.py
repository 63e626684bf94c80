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
    lend_prefill: Literal["proven", "always", "never"] = Field(
        default="proven",
        description="Whether a prefill server may write the answer too while decode is full. `proven`: only "
        "with evidence that it answers as decode does. It needs `disaggregate: auto`.",
    )
    ttft_target: float = Field(
        default=5.0, gt=0, description="The time to first token that routing aims at, in seconds."
    )
    tpot_target: float = Field(
        default=0.05, gt=0, description="The mean time per output token that routing aims at, in seconds."
    )
    slicing: bool = Field(
        default=True,
        description="Compute a long cold prompt in slices, so that short ones can pass.",
    )
    shared_store: bool = Field(
        default=False,
        description="The prefill endpoints share a KV store, so any of them can load a cached prefix. "
        "When this is off, a store is still recognised from the engines' reports and hits.",
    )
    cache_tokens: int | None = Field(
        default=None,
        gt=0,
        description="How many tokens the prefix cache of each endpoint that computes prompts holds, over all "
        "of its tiers. It is learned from reported hits when not set.",
    )
    engine_scheduling: Literal["auto", "arrival_order", "interleaved", "shortest_first"] = Field(
        default="auto",
        description="The order in which the engines compute prompts. Prompts are not sliced for "
        "`interleaved` engines. With `auto` it is read from the engine, if that reports it.",
    )
    step_tokens: int | None = Field(
        default=None,
        gt=0,
        description="The most prompt tokens that an endpoint computes in one step. Slices are a whole number "
        "of steps. It is read from the engine when not set.",
    )
    admission: bool = Field(
        default=True,
        description="Let each endpoint finish one cold conversation's prompt before it begins the next, "
        "so that the others stay cached. When this is off, their slices take turns.",
    )
    admission_wait_s: float | None = Field(
        default=None,
        gt=0,
        description="Refuse a cold conversation that has waited this many seconds for its turn at a full "
        "cache. When not set, only `max_wait_s` applies.",
    )
