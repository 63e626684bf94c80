"""OpenTelemetry spans. They are made from a request's access record when it ends. Needs the `otel` extra."""

import asyncio
import os
import time
from collections.abc import Iterator
from functools import partial
from threading import Thread
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pdproxy import __version__
from pdproxy.flow.context import RequestContext, replace
from pdproxy.flow.record import AccessRecord

_FLUSH_TIMEOUT_S = 2.0


class Tracing:
    def __init__(self, url: str) -> None:
        """Sampling, batching and the collector's credentials come from the standard OTEL_* variables."""
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "pdproxy"}
        resource = Resource.create(service | {"service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("pdproxy", __version__)
        self._w3c = TraceContextTextMapPropagator()

    async def begin(self, context: RequestContext) -> RequestContext:
        """Open the request's span, and make it the parent of the engines' spans."""
        span = self._tracer.start_span(
            f"POST {context.route}",
            self._w3c.extract(context.headers),
            SpanKind.SERVER,
            start_time=_epoch_ns() + int(context.arrived_at * 1e9),
        )
        context.headers.pop("tracestate", None)  # It is void if the client's traceparent was.
        self._w3c.inject(context.headers, set_span_in_context(span))
        if not span.is_recording():
            return context
        context.progress.on_end.append(partial(self._end, span))
        return replace(context, trace_id=f"{span.get_span_context().trace_id:032x}")

    def _end(self, span: Span, record: AccessRecord) -> None:
        epoch_ns, parent = _epoch_ns(), set_span_in_context(span)
        for name, endpoint, began_at, ended_at in _stages(record):
            stage = self._tracer.start_span(
                name,
                parent,
                attributes={"pdproxy.endpoint": endpoint} if endpoint else None,
                start_time=epoch_ns + int(began_at * 1e9),
            )
            stage.end(epoch_ns + int(ended_at * 1e9))
        span.set_attributes(_attributes(record))
        if record.status >= 500:
            span.set_status(StatusCode.ERROR, record.outcome)
        span.end(epoch_ns + int(record.ended_at * 1e9))

    async def close(self) -> None:
        """Send what is left, but don't let a dead collector hold up the exit."""
        flush = Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_TIMEOUT_S)


def _epoch_ns() -> int:
    """The monotonic clock's zero on the wall clock."""
    return time.time_ns() - time.monotonic_ns()


def _stages(record: AccessRecord) -> Iterator[tuple[str, str | None, float, float]]:
    """Each stage's name, endpoint, start and end. They follow each other, and fill the request's span."""
    prefilled_at, first_token_at = record.prefilled_at, record.first_token_at
    if record.to_region or not record.mode:
        yield "region" if record.to_region else "waiting", None, record.arrived_at, record.ended_at
        return
    at = record.prefill_began_at
    yield "waiting", None, record.arrived_at, at
    if until := prefilled_at or first_token_at:
        yield "prefill", record.prefill or record.decode, at, until
        at = until
    if prefilled_at and first_token_at:
        yield "handover", record.decode, at, first_token_at
        at = first_token_at
    if until or record.prefill is None:
        yield "decode" if until else "engine", record.decode, at, record.ended_at
    else:
        yield "prefill", record.prefill, at, record.ended_at


def _attributes(record: AccessRecord) -> dict[str, Any]:
    attributes = {
        "http.request.method": "POST",
        "http.route": record.route,
        "http.response.status_code": record.status,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.usage.prompt,
        "gen_ai.usage.cache_read.input_tokens": record.usage.cached,
        "gen_ai.usage.output_tokens": record.usage.output,
        "pdproxy.request_id": record.id,
        "pdproxy.outcome": record.outcome,
        "pdproxy.pool": record.pool,
        "pdproxy.tenant": record.tenant,
        "pdproxy.session": record.session,
        "pdproxy.mode": record.mode,
        "pdproxy.placement": str(record.placement),
        "pdproxy.retries": [str(cause) for cause in record.retries],
        "pdproxy.to_region": record.to_region,
    }
    return {name: value for name, value in attributes.items() if value or value == 0}
