"""`n` choices from an engine that can only split one at a time: a request for each, merged."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial

from msgspec.structs import replace

from pdproxy.apis.errors import Refusal
from pdproxy.apis.merge import StreamMerger, merge_answers, merged_usage
from pdproxy.apis.usage import UNKNOWN
from pdproxy.flow.call import Call, Collector, Sink

MAX_CHOICES = 128


async def fan_out(call: Call, sink: Sink, serve: Callable[[Call, Sink], Coroutine[None, None, None]]) -> None:
    api, report = call.api, call.report
    samples = api.choices(call.body)
    if samples == 1:
        raise Refusal(
            400, "unsupported", "This model's engines can neither split this request nor serve it whole."
        )
    if samples > MAX_CHOICES:
        raise Refusal(400, "unsupported", f"`n` may be at most {MAX_CHOICES}.")
    merger = StreamMerger(api, samples)

    def forward(sample: int, events: bytes) -> None:
        if merged := merger.feed(sample, events):
            sink.write(merged)

    def pass_congestion_on() -> None:
        for collector in collectors:
            collector.congested = sink.congested
            if collector.on_congestion is not None:
                collector.on_congestion()

    children = [_child(call, sample) for sample in range(samples)]
    collectors = [Collector(partial(forward, sample)) for sample in range(samples)]
    sink.on_congestion = pass_congestion_on
    try:
        async with asyncio.TaskGroup() as group:
            for child, collector in zip(children, collectors, strict=True):
                group.create_task(serve(child, collector), name=f"sample of {report.id}")
    except* Refusal as refusals:
        raise refusals.exceptions[0] from None
    finally:
        sink.on_congestion = None
        first = children[0].report
        report.prefill, report.decode, report.mode = first.prefill, first.decode, first.mode
        report.placement, report.first_token_at = first.placement, first.first_token_at
        report.usage = merged_usage([child.report.usage for child in children])
        report.usage_is_estimate = any(child.report.usage_is_estimate for child in children)
    if report.stream:
        sink.write(merger.close(report.usage), last=True)
    else:
        sink.reply(200, merge_answers(api, [collector.body for collector in collectors], report.usage))


def _child(call: Call, sample: int) -> Call:
    """The reports share their lists, so that retries and the like are counted for the whole request."""
    sampling = call.api.sampling(call.body)
    # One seed would make all the samples equal.
    seeds = {
        key: seed + sample for key in ("seed", "sampling_seed") if (seed := sampling.integer(key)) is not None
    }
    body = call.api.with_sampling(call.body, {"n": 1, **seeds})
    return replace(call, body=body, report=replace(call.report, usage=UNKNOWN))
