"""Proves that each vLLM prefill server with a peer tier can be pulled from."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from pdproxy.apis import APIS
from pdproxy.apis.answer import read_answer
from pdproxy.apis.body import EMPTY
from pdproxy.apis.events import EngineError
from pdproxy.apis.usage import UNKNOWN, Usage
from pdproxy.check.findings import Finding, ok, warn
from pdproxy.check.trial import COMPLETIONS, fresh_prompt, model_for
from pdproxy.common.ids import random_id
from pdproxy.engines.base import Leg, Request
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.aside import send_aside
from pdproxy.flow.pool_flow import Flow
from pdproxy.routing.claims import PREFILL

_FIX = (
    "Set `peer_port` to the port of its p2p tier. That tier's host must be an address that its peers reach, "
    "and all servers need the same block size and PYTHONHASHSEED."
)


async def examine(flow: Flow, endpoints: Iterable[Endpoint]) -> AsyncIterator[Finding]:
    """The servers of a pairing stand in a ring, and the one after each prefill pulls a new prompt from it."""
    rings = defaultdict[str, list[Endpoint]](list)
    for each in endpoints:
        if each.facts.peer_tier:
            rings[each.pairing].append(each)
    for ring in rings.values():
        for source, puller in zip(ring, ring[1:] + ring[:1], strict=True):
            if source is not puller and source.role is PREFILL:
                yield await _try(flow, source, puller)


async def _try(flow: Flow, source: Endpoint, puller: Endpoint) -> Finding:
    pulls, handshake, subject = flow.dispatcher.pulls, flow.pool.handshake, f"pull from {source.name}"
    body = EMPTY.edited({"model": model_for(flow, [source, puller]), "prompt": fresh_prompt()})
    first, second = (
        handshake.warming_leg(Request(APIS[COMPLETIONS], body, random_id()), each.peer)
        for each in (source, puller)
    )
    pulling = second and pulls.leg(second, puller, source)
    if not (first and pulling and source.name in pulls.sources()):
        text = "none is tried, since it shares its peer address, chooses its ranks, or has other weights."
        return warn(subject, text, "Give each server on a host its own `peer_port`, and leave `ranks` unset.")
    await _usage(flow, source, first)
    prompt, cached, _, _ = await _usage(flow, puller, pulling)
    if not prompt:
        return warn(subject, f"{puller.name} gave no answer, so moved conversations will be slow.", _FIX)
    if cached is None:
        return warn(
            subject, f"{puller.name} reports no cached tokens.", "Add --enable-prompt-tokens-details."
        )
    if cached < prompt / 2:
        return warn(subject, f"{puller.name} computed the prompt itself.", _FIX)
    return ok(subject, f"{puller.name} got {cached} of {prompt} tokens.")


async def _usage(flow: Flow, endpoint: Endpoint, leg: Leg) -> Usage:
    if exchange := await send_aside(endpoint, leg, flow.limits.request_timeout_s):
        with suppress(EngineError):
            return read_answer(APIS[leg.path], exchange.body)[1]
    return UNKNOWN
