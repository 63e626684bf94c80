"""`n` choices from an engine that can only split one at a time: a request for each, merged."""

import asyncio
from functools import partial
from time import monotonic

from pdproxy.apis.errors import Refusal
from pdproxy.apis.merge import StreamMerger, merge_answers
from pdproxy.flow.attempt import Attempt, Serve
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import AttemptRecord
from pdproxy.flow.writer import BufferWriter

MAX_CHOICES = 128


class FanOut(Attempt):
    """Each choice goes through the retry loop on its own. The first that gives up ends them all."""

    def __init__(self, context: RequestContext, serve: Serve) -> None:
        super().__init__(context, AttemptRecord("fanout", now := monotonic(), now))
        self._serve = serve
        self._choices = context.api.choices(context.body)
        if self._choices == 1:
            message = "This model's engines can neither split this request nor serve it whole."
            raise Refusal(400, "unsupported", message)
        if self._choices > MAX_CHOICES:
            raise Refusal(400, "unsupported", f"`n` may be at most {MAX_CHOICES}.")
        self._merger = StreamMerger(context.api, self._choices)

    async def _carry_out(self) -> None:
        context, writer = self.context, self.context.writer
        buffers = [BufferWriter(partial(self._pass_on, choice)) for choice in range(self._choices)]
        samples = [self._sample(choice, buffer) for choice, buffer in enumerate(buffers)]
        writer.on_congestion = partial(self._pass_congestion_on, buffers)
        try:
            async with asyncio.TaskGroup() as group:
                for sample in samples:
                    group.create_task(self._serve_sample(sample), name=f"choice of {context.id}")
        except* Refusal as refusals:
            raise refusals.exceptions[0] from None
        finally:
            context.meter.add_samples([sample.meter for sample in samples])
            context.progress.events_sent = sum(sample.progress.events_sent for sample in samples)
            context.progress.waited_s = max(sample.progress.waited_s for sample in samples)
            if writer.can_restart:
                context.meter.sent(0)
        usage = context.meter.reported()
        if context.stream:
            writer.write(self._merger.close(usage), last=True)
        else:
            writer.reply(200, merge_answers(context.api, [buffer.body for buffer in buffers], usage))

    def _end(self, error: BaseException | None) -> None:
        self.context.writer.on_congestion = None

    async def _serve_sample(self, sample: RequestContext) -> None:
        await self._serve(sample)
        sample.retry.a_choice_has_finished.set()

    def _sample(self, choice: int, buffer: BufferWriter) -> RequestContext:
        api, body = self.context.api, self.context.body
        sampling = api.sampling(body)
        # One seed would make all the choices equal.
        seeds = {
            key: seed + choice
            for key in ("seed", "sampling_seed")
            if (seed := sampling.integer(key)) is not None
        }
        return self.context.sample(api.with_sampling(body, {"n": 1, **seeds}), buffer)

    def _pass_on(self, choice: int, events: bytes) -> None:
        if merged := self._merger.feed(choice, events):
            self.context.writer.write(merged)

    def _pass_congestion_on(self, buffers: list[BufferWriter]) -> None:
        for buffer in buffers:
            buffer.congested = self.context.writer.congested
            if buffer.on_congestion is not None:
                buffer.on_congestion()
