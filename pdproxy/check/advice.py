"""Engine flags that would let a working pool serve more. docs/results.md has the figures behind them."""

from collections.abc import Sequence

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.check.findings import Finding, tip
from pdproxy.common.words import some
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.tokenizer import tokenize

_QUESTION = Body({}).edited({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
_NO_TIER = (
    "reports no KV tier beyond the GPU. When the conversations outgrow that cache, most of their prompts "
    "are computed again."
)


_ADD_A_TIER = {
    "sglang": "Add --enable-hierarchical-cache, with the largest --hicache-ratio that host memory allows.",
    "vllm": "Unless it has a tier already, make its kv_connector a MultiConnector over the one that it has "
    "and OffloadingConnector. docs/engines/vllm.md has the config.",
}


async def examine(pool: Pool, prefills: Sequence[Endpoint]) -> list[Finding]:
    """`prefills` has one endpoint for each prefill server that works."""
    maker = pool.settings.engine.partition("-")[0]
    findings = []
    # A server that reports no capacity has told us nothing, so its defaults are no evidence.
    urls = [each.server.url for each in prefills if each.facts.capacity_tokens and not each.facts.offloads]
    if urls and maker in _ADD_A_TIER:
        findings.append(tip(f"prefill {some(urls)}", _NO_TIER, _ADD_A_TIER[maker]))
    if maker == "vllm" and (urls := [each.server.url for each in prefills if not await _renders(pool, each)]):
        text = (
            "gives no token ids for Messages and Responses. Their long prompts can be sliced only at a few "
            "turns, and each slice is tokenized anew."
        )
        findings.append(tip(f"prefill {some(urls)}", text, "Add --enable-scale-out."))
    return findings


async def _renders(pool: Pool, prefill: Endpoint) -> bool:
    body = _QUESTION.edited({"model": next(iter(prefill.models), "")})
    tokens = await tokenize(pool.handshake, prefill, APIS["/v1/messages"], body)
    return tokens is not None and tokens.ids is not None
