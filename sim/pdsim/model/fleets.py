"""Named fleets, modelled on public deployments for agents. docs/planning.md gives their sources."""

from dataclasses import replace

from pdsim.model.scenario import PREFILL_H200, Hardware, Scenario
from pdsim.workloads import Workload

_WIDE_EP = Hardware(3_500, 261_000, step_s=0.040, host_tokens=2_190_000, ranks=8)
_WIDE_EP_GPU_ONLY = replace(_WIDE_EP, host_tokens=0)

# The step is MiniMax-M2's, as Dynamo's documentation gives it. The KV is ample, so that prefill is the limit.
_DECODE = Hardware(
    8_660,
    2_000_000,
    step_s=0.0064,
    step_per_request_s=0.000227,
    step_per_context_token_s=1.6e-8,
    prefix_cache=False,
)
_WIDE_DECODE = replace(_DECODE, prefill_tokens_per_s=3_500, ranks=8)

_AGENT_FLEET = Scenario(
    page_tokens=64,
    tokenize_tokens_per_s=250_000,
    tokenizers_per_rank=1,
    retries=10,
    max_context_tokens=142_000,
    disaggregate="auto",
    duration_s=2700,
    warm_up_share=1 / 3,
)
_WIDE_EP_FLEET = replace(
    _AGENT_FLEET,
    prefills=(_WIDE_EP,) * 2,
    decodes=(_WIDE_DECODE,) * 2,
    engine="sglang",
    batch_tokens=4096,
    reports_settings=True,
)

_TIERED = replace(PREFILL_H200, host_tokens=3_000_000)
_TIERED_FLEET = replace(_AGENT_FLEET, prefills=(_TIERED,) * 8, decodes=(_DECODE,) * 16, batch_tokens=8192)

FLEETS = {
    "small-cache": Scenario(),
    "tiered": _TIERED_FLEET,
    "balanced": replace(_TIERED_FLEET, prefills=(_TIERED,) * 7, decodes=(_DECODE,) * 5),
    "decode-bound": replace(_TIERED_FLEET, decodes=(_DECODE,) * 4),
    "hybrid": replace(
        _TIERED_FLEET,
        prefills=(replace(_TIERED, prefill_tokens_per_s=14_000, doubling_tokens=200_000),) * 4,
        decodes=(replace(_DECODE, tokens_per_step=2.0, max_requests=8),) * 4,
        page_tokens=2112,
        sparse_state=True,
        drafts=True,
    ),
    "wide-ep": _WIDE_EP_FLEET,
    "wide-ep-shortest": replace(_WIDE_EP_FLEET, shortest_first=True),
    "wide-ep-gpu-only": replace(_WIDE_EP_FLEET, prefills=(_WIDE_EP_GPU_ONLY,) * 2),
    "store": replace(
        _AGENT_FLEET,
        prefills=(_WIDE_EP_GPU_ONLY,) * 2,
        decodes=(replace(_WIDE_DECODE, ranks=16, prefix_cache=True),),
        batch_tokens=4096,
        long_prefill_tokens=1024,
        store_tokens=100_000_000,
    ),
}


def fleet_for(name: str, workload: Workload) -> Scenario:
    """A named fleet. Its length of run is for agents, so a workload that settles sooner keeps its own."""
    fleet = FLEETS[name]
    if workload.closed and workload.usual_duration_s >= (fleet.duration_s or 0):
        return fleet
    return replace(fleet, duration_s=None, warm_up_share=Scenario.warm_up_share)


def with_flag(scenario: Scenario, *, on: bool) -> Scenario:
    """The same fleet with or without its engine's flag that lets short prompts pass long ones."""
    if not on:
        return replace(scenario, shortest_first=False, long_prefill_tokens=None)
    scenario = replace(scenario, batch_tokens=scenario.batch_tokens or 8192)
    if scenario.engine == "sglang":
        return replace(scenario, shortest_first=True)
    return replace(scenario, long_prefill_tokens=scenario.long_prefill_tokens or 2048)


def with_engine(scenario: Scenario, engine: str) -> Scenario:
    """The same hardware and scheduling under the other engine. SGLang's decode keeps no prefix cache."""
    if engine == scenario.engine:
        return scenario
    if engine == "vllm":
        return replace(scenario, engine="vllm", reports_settings=False)
    decodes = tuple(replace(server, prefix_cache=not scenario.prefills) for server in scenario.decodes)
    return replace(scenario, engine="sglang", reports_settings=True, decodes=decodes)
