"""Reads the timing and the token counts of an answer that passes by. It never fails the answer."""

from contextlib import suppress
from time import monotonic

from pdproxy.apis import sse
from pdproxy.apis.answer import SHAPE_ERRORS, read_answer
from pdproxy.apis.body import HUGE_BYTES
from pdproxy.apis.events import FINISH, TOKENS, EngineError, raise_if_error
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import UNKNOWN
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import AttemptRecord


class Tap:
    def __init__(self, context: RequestContext, record: AttemptRecord, *, is_stream: bool) -> None:
        self.saw_error = False
        self.saw_end = False
        """A client may hang up as soon as it has the finish reason."""
        self._context = context
        self._record = record
        self._splitter = sse.Splitter() if is_stream else None
        self._whole = bytearray()
        self._usage = UNKNOWN

    def feed(self, data: bytes) -> None:
        if self._splitter is None:
            self._whole += data[: HUGE_BYTES - len(self._whole)]
            return
        try:
            for event in self._splitter.feed(data):
                with suppress(*SHAPE_ERRORS):
                    self._read(sse.parse(event)[1] or b"")
        except EngineError:
            self.saw_error, self._splitter = True, sse.Splitter()

    def close(self, *, trusts_hits: bool) -> bool:
        """Put the counts on the request's meter. Returns whether cache hits can be trusted from now on.

        A router may pass on decode's count, which has all the KV that decode was handed. So a hit of a whole
        prompt counts only once a smaller one has been seen.
        """
        meter, usage = self._context.meter, self._usage
        if self._whole:
            with suppress(EngineError):
                answer, usage = read_answer(self._context.api, bytes(self._whole))
                meter.keep_answer(answer)
        trusts_hits |= usage.cached is not None and usage.cached < (usage.prompt or 0) - 1
        meter.sent(self._context.progress.events_sent)
        meter.add_answer(usage if trusts_hits else usage._replace(cached=None))
        return trusts_hits

    def _read(self, data: bytes) -> None:
        api, payload = self._context.api, loads(data)
        raise_if_error(payload)
        if (usage := api.find_usage(payload)) is not None:
            self._usage = self._usage.updated(api.read_usage(usage))
        kind = api.read_event(payload).kind
        self.saw_end |= kind is FINISH or payload.get("type") == "response.completed"
        if kind is TOKENS or kind is FINISH:
            self._record.first_token_at = self._record.first_token_at or monotonic()
            self._context.progress.events_sent += kind is TOKENS
