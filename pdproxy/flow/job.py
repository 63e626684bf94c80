"""A request as routing sees it."""

from pdproxy.fleet.pool import Pool
from pdproxy.flow.context import RequestContext
from pdproxy.routing.jobs import Job


def make_job(context: RequestContext, pool: Pool, split: bool) -> Job:
    api, body, prompt = context.api, context.body, context.read_prompt()
    limit = api.limit(body)
    job = Job(
        prompt,
        context.session,
        limit if limit is not None and 0 < limit < 2**31 else None,
        split,
        split and not prompt.media and pool.handshake.can_slice(api, body),
        context.avoid,
        context.group,
        context.tenant,
        context.priority,
        context.share,
        excluded=pool.lacking.get(context.model, frozenset()),
    )
    if (parent := context.parent_job) is not None:
        job.avoid, job.arrived_at, job.sliceable = parent.avoid, parent.arrived_at, False
        job.excluded |= parent.excluded
        job.reason = parent.reason
    return job
