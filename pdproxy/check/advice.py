"""Engine flags that would let a working pool serve more. docs/results.md has the figures behind them."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.check.findings import Finding, ok, tip, warn
from pdproxy.common.words import some
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.pool_flow import Flow
from pdproxy.flow.specs import can_lend
from pdproxy.flow.tokenizer import tokenize

_QUESTION = Body({}).edited({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
_NO_TIER = (
    "reports no KV tier beyond the GPU. When the conversations outgrow that cache, most of their prompts "
    "are computed again."
)


_ADD_A_TIER = {
    "sglang": "Add --enable-hierarchical-cache, with the largest --hicache-ratio that host memory allows.",
    "vllm": "Unless it has a tier already, make its kv_connector a MultiConnector over the one that it has "
    "and OffloadingConnector. docs/engines.md has the config.",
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


async def on_lending(flow: Flow, prefills: Sequence[Endpoint]) -> list[Finding]:
    settings = flow.pool.settings
    if not can_lend(flow.pool) or settings.lend_prefill == "never":
        return []
    differing = defaultdict[str | None, list[str]](list)
    likeness = flow.dispatcher.likeness
    with suppress(TimeoutError):
        async with asyncio.timeout(flow.limits.request_timeout_s):
            await likeness.examine(prefills)
    for each in prefills:
        flags = likeness.differences(each)
        differing[None if flags is None else " and ".join(flags)].append(each.server.url)
    return [
        _on_likeness(f"prefill {some(urls)}", flags, settings.lend_prefill)
        for flags, urls in differing.items()
    ]


def _on_likeness(subject: str, flags: str | None, setting: str) -> Finding:
    if flags == "":
        return ok(subject, "answers as decode does, so it can be lent while decode is full.")
    if flags is None:
        text = "gives no evidence that it answers as decode does."
        return tip(subject, text, "If it does, `lend_prefill: always` lends it while decode is full.")
    if setting == "always":
        text = f"differs from decode in {flags}, so its lent answers will differ too."
        return warn(subject, text, "Give it decode's flags, or remove `lend_prefill`.")
    text = f"differs from decode in {flags}, so it is not lent while decode is full."
    return tip(subject, text, "Give it decode's flags.")


async def _renders(pool: Pool, prefill: Endpoint) -> bool:
    body = _QUESTION.edited({"model": next(iter(prefill.models), "")})
    tokens = await tokenize(pool.handshake, prefill, APIS["/v1/messages"], body)
    return tokens is not None and tokens.ids is not None
