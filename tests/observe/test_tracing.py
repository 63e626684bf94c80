"""Spans as a collector receives them over OTLP, and the traceparent as the engines receive it."""

import subprocess
import sys
from itertools import pairwise

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pdproxy.settings import Settings
from tests.observe.traffic import CHAT, chat
from tests.support.rig import Rig, until

TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture
async def collector(monkeypatch):
    async def receive(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            server.spans.update({span.name: span for scope in resource.scope_spans for span in scope.spans})
        return web.Response(content_type="application/x-protobuf")

    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    async with Server(app) as server:
        server.spans, server.url = {}, f"127.0.0.1:{server.port}"
        yield server


async def root_span(collector):
    await until(lambda: f"POST {CHAT}" in collector.spans)
    return collector.spans.pop(f"POST {CHAT}")


def traceparents(rig):
    return [engine.requests[-1].headers.get("traceparent") for engine in rig.engines]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_both_legs_join_the_clients_trace_under_the_proxys_span(collector, engine):
    async with Rig(engine, otel_url=collector.url) as rig:
        await rig.post(CHAT, chat("a secret prompt"), {"traceparent": f"00-{TRACE}-{PARENT}-01"})
        root = await root_span(collector)
        assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
        assert traceparents(rig) == [f"00-{TRACE}-{root.span_id.hex()}-01"] * 2
        assert (await rig.report()).trace_id == TRACE
        attributes = {each.key: each.value for each in root.attributes}
        assert attributes["gen_ai.usage.output_tokens"].int_value == 8
        assert "secret" not in str(root)
        assert {"waiting", "prefill", "decode"} <= collector.spans.keys()


@pytest.mark.parametrize("stream", [True, False])
async def test_the_stages_fill_the_request(collector, stream):
    async with Rig(otel_url=collector.url) as rig:
        await rig.post(CHAT, chat(stream=stream, stream_options=None), {"traceparent": "nonsense"})
        root = await root_span(collector)
        stages = list(collector.spans.values())
        assert [each.name for each in stages] == ["waiting", "prefill", *["handover"] * stream, "decode"]
        assert {each.parent_span_id for each in stages} == {root.span_id}
        assert all(one.end_time_unix_nano == other.start_time_unix_nano for one, other in pairwise(stages))
        assert stages[-1].end_time_unix_nano == root.end_time_unix_nano
        assert stages[1].attributes[0].value.string_value == rig.prefill.url
        assert root.trace_id.hex() in traceparents(rig)[1]


async def test_an_unstreamed_request_that_one_endpoint_served_has_the_phase_that_the_log_names(collector):
    async with Rig("vllm", 0, 0, wholes=1, otel_url=collector.url) as rig:
        await rig.post(CHAT, chat(stream=False, stream_options=None))
        await root_span(collector)
        assert list(collector.spans) == ["waiting", "engine"]


async def test_a_failure_marks_the_span_and_an_unsampled_request_has_none(collector):
    async with Rig(otel_url=collector.url, max_attempts=1, disaggregate="always") as rig:
        await rig.post(CHAT, chat(), {"traceparent": f"00-{TRACE}-{PARENT}-00"})
        assert all(each.startswith(f"00-{TRACE}-") and each.endswith("-00") for each in traceparents(rig))
        assert (await rig.report()).trace_id is None
        rig.prefill.inject("refuse", status=500, path=CHAT)
        await rig.post(CHAT, chat())
        root = await root_span(collector)
        assert root.trace_id.hex() != TRACE
        assert root.status.message == "engine_failed"


async def test_without_a_collector_the_clients_traceparent_passes_unchanged():
    async with Rig() as rig:
        await rig.post(CHAT, chat(), {"traceparent": f"00-{TRACE}-{PARENT}-01"})
        assert traceparents(rig) == [f"00-{TRACE}-{PARENT}-01"] * 2


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("pdproxy.observe.settings._EXPORTER", "absent")
    with pytest.raises(ValueError, match="need OpenTelemetry: pip install absent"):
        Settings(start_empty=True, otel_url="collector:4318")


def test_start_up_imports_nothing_optional():
    code = "import sys, pdproxy.cli, pdproxy.process.serve; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "pdproxy.app.observing" in modules
    optional = ("opentelemetry.exporter", "pdproxy.observe.tracing", "pdproxy.check")
    assert not [name for name in modules if name.startswith(optional)]
