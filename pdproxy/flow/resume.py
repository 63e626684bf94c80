"""Planning how a broken stream goes on."""

from collections.abc import Awaitable, Callable

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.splice import Splice, Transcript
from pdproxy.apis.usage import Usage
from pdproxy.flow.errand import Errand
from pdproxy.flow.failure import broken_stream

Measure = Callable[[Body], Awaitable[Usage]]
"""Has the pool compute a request's prompt, and returns the usage."""


async def plan_resume(errand: Errand, original: Body, measure: Measure) -> None:
    """Set the errand up for its next attempt, or raise the Refusal that ends the stream."""
    api, transcript = errand.call.api, errand.stream.transcript
    if transcript is None or not errand.settings.resume or api.choices(original) * api.prompts(original) > 1:
        raise broken_stream()
    replay = Splice.replay(api, original, transcript)
    # A continuation would restart a seed's sequence, and a stop string may have cut the text inside a token.
    if replay is None or not (original.raw("seed") or original.raw("stop")):
        try:
            if await _continue(errand, original, transcript, measure):
                errand.call.report.resumes.append("continue")
                return
        except Refusal as refusal:
            if refusal.reason != "engine_refused":
                raise
    if replay is None:
        raise broken_stream()
    errand.splice, errand.body, errand.editor.tally.resumed_output = replay, original, 0
    errand.call.report.resumes.append("replay")


async def _continue(errand: Errand, original: Body, transcript: Transcript, measure: Measure) -> bool:
    api, tally = errand.call.api, errand.editor.tally
    splice = Splice.continuation(api, original, transcript)
    if splice is None or not splice.lead or not errand.dispatcher.pool.handshake.can_continue(api):
        return False
    # The engines count tokens and we cannot. The output so far is what the prompt has grown by.
    if tally.prefill is None:
        tally.add_prefill(await measure(original))
    before, after = tally.prefill and tally.prefill.prompt, (await measure(splice.body)).prompt
    if splice.lead[-1].isspace() and (padded := api.continued(original, splice.lead + " \n" * 8)):
        trimmed = (await measure(padded)).prompt == after
        splice = Splice.continuation(api, original, transcript, trimmed=trimmed)
    limit = api.limit(original)
    if splice is None or not before or not after or after < before or (limit and after - before >= limit):
        return False
    tally.resumed_output = after - before
    errand.splice = splice
    errand.body = splice.body if limit is None else api.with_limit(splice.body, limit - tally.resumed_output)
    return True
