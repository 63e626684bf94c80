"""A request as routing sees it."""

from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.routing.jobs import Job


def make_job(context: RequestContext, pool: Pool) -> Job:
    api, body, prompt, split = context.api, context.body, context.read_prompt(), context.progress.splittable
    limit, parent = api.limit(body), context.job
    job = Job(
        prompt,
        context.session,
        limit if limit is not None and 0 < limit < 2**31 else None,
        split,
        split and not (prompt.media or context.is_helper) and pool.handshake.can_slice(api, body),
        parent.avoid,
        parent.group or context.group,
        context.tenant,
        context.priority,
        context.share,
        flex=context.flex,
        excluded=parent.excluded,
    )
    # A request that changes its pool keeps its place, and a helper call takes its parent's.
    before = context.progress.last_job or parent
    job.arrived_at, job.reason = before.arrived_at, parent.reason
    job.queued_s = 0.0 if context.is_helper else before.queued_s
    return job
