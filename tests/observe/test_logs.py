"""The log's writer, and the request's line."""

import hashlib
import io
import json
import os
import select
import threading
from types import SimpleNamespace

from pdproxy.flow.record import AccessRecord
from pdproxy.observe import logs
from pdproxy.observe.request_log import log_request
from tests.observe.traffic import CHAT, chat
from tests.support.rig import Rig, until


class StuckFile(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.reached, self.release = threading.Event(), threading.Event()

    def write(self, data):
        self.reached.set()
        self.release.wait(30)
        return super().write(data)


async def test_lines_that_a_stuck_reader_leaves_no_room_for_are_a_metric(monkeypatch):
    file = StuckFile()
    writer = logs.LineWriter(file)
    monkeypatch.setattr(logs, "_writer", writer)
    writer.write(b"first")
    await until(file.reached.is_set)
    for _ in range(60_000):
        writer.write(b"more")
    async with Rig() as rig:
        assert await rig.metric("pdproxy_log_dropped_lines_total") == 10_000
    file.release.set()
    writer.close()
    assert file.getvalue().count(b"\n") == 50_001


def test_lines_for_a_reader_that_has_gone_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as file:
        writer = logs.LineWriter(file)
        for _ in range(3):
            writer.write(b"line")
        writer.close()
    assert writer.dropped == 3


def test_workers_write_whole_lines_in_pieces_that_a_pipe_keeps_together():
    writes = []
    writer = logs.LineWriter(
        SimpleNamespace(write=lambda data: writes.append(bytes(data)) or len(data)), shared=True
    )
    for _ in range(100):
        writer.write(b"x" * 300)
    writer.close()
    assert b"".join(writes) == (b"x" * 300 + b"\n") * 100
    assert all(len(each) <= select.PIPE_BUF and each.endswith(b"\n") for each in writes)


def test_a_request_is_one_line_of_json_whatever_its_id(monkeypatch):
    file = io.BytesIO()
    writer = logs.LineWriter(file)
    monkeypatch.setattr(logs, "_writer", writer)
    monkeypatch.setattr(logs, "_logs_info", True)
    for request_id in ('a"\n', "\udcff"):
        log_request(AccessRecord(request_id, "/v1/messages", 1.0, ended_at=1.5, retries=["busy"]))
    writer.close()
    first, second = map(json.loads, file.getvalue().splitlines())
    assert (first["event"], first["request_id"], first["retries"]) == ("request", 'a"\n', ["busy"])
    assert (second["request_id"], second["status"], second["duration_ms"]) == ("\\udcff", 200, 500)
    assert "resumes" not in first


async def test_a_line_says_who_called_where_the_time_went_and_which_endpoint_failed(monkeypatch):
    lines = []
    monkeypatch.setattr(logs, "write_info", lines.append)
    headers = {"x-api-key": "secret-key", "x-session-id": "secret-session"}
    async with Rig(api_keys=["secret-key"], disaggregate="always") as rig:
        for engine, fault in (
            (rig.prefill, {"kind": "delay", "seconds": 0.2}),
            (rig.decode, {"kind": "delay", "seconds": 0.2, "after_tokens": 2}),
            (rig.decode, {"kind": "refuse", "status": 503}),
        ):
            engine.inject(**fault, path=CHAT)
            await rig.post(CHAT, chat("a secret prompt"), headers)
        await rig.get("/v1/nothing?key=secret", headers)
        await until(lambda: len(lines) == 4)
    slow_prefill, slow_decode, retried, unknown = lines
    assert min(slow_prefill["phases_ms"]["prefill"], slow_decode["phases_ms"]["decode"]) >= 150
    failed, second = retried["attempts"]
    assert (failed["failed_endpoint"], failed["outcome"], failed["engine_status"]) == (
        rig.decode.url,
        "busy",
        503,
    )
    assert list(failed["phases_ms"]) == ["waiting", "prefill", "handover"]
    assert (second["outcome"], "attempts" in slow_decode) == ("ok", False)
    assert (unknown["status"], unknown["method"], unknown["path"]) == (404, "GET", "/v1/nothing")
    key_id = hashlib.sha256(b"secret-key").hexdigest()[:8]
    assert {(line["client"], line["key_id"]) for line in lines} == {("127.0.0.1", key_id)}
    assert "secret" not in str(lines)
