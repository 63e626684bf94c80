"""The usage file under several writers, a full disk and rotation."""

import asyncio
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest

from pdproxy.billing import journal, usage_file
from pdproxy.billing.journal import Journal
from pdproxy.config import ConfigError
from pdproxy.observe import logs
from pdsim.engine import SimEngine
from tests.sim.legs import CHAT, body_for
from tests.support.redis import RedisServer, wait_for
from tests.support.rig import Rig, until


def lines_of(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@asynccontextmanager
async def serving(*flags, workers=1):
    """`pdproxy serve` as a process. Its log is complete after the block."""
    async with (
        SimEngine("vllm", "prefill") as prefill,
        SimEngine("vllm", "decode") as decode,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http,
    ):
        command = ["-m", "pdproxy", "serve", "--prefill", prefill.url, "--decode", decode.url, *flags]
        command += ["--port", 0, "--admin-port", 0, "--workers", workers]
        process = await asyncio.create_subprocess_exec(
            sys.executable, *map(str, command), stderr=subprocess.PIPE
        )
        log = []

        async def read_log():
            async for line in process.stderr:
                log.append(json.loads(line))

        async def ask(count, text="Hello"):
            for _ in range(count):
                async with http.post(
                    f"http://127.0.0.1:{ports['port']}{CHAT}", json=body_for(CHAT, text)
                ) as r:
                    assert r.status == 200

        async def admin(path):
            async with http.get(f"http://127.0.0.1:{ports['admin_port']}{path}") as response:
                return await response.text()

        def logged(event):
            return [line for line in log if line["event"] == event]

        reader = asyncio.create_task(read_log())
        try:
            await until(lambda: len(logged("listening")) == workers, 60)
            ports = logged("listening")[0]
            yield SimpleNamespace(pid=process.pid, ask=ask, admin=admin, logged=logged)
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            await reader


async def test_workers_share_the_files_and_the_totals(tmp_path):
    usage, trace = tmp_path / "usage", tmp_path / "trace"
    with RedisServer() as redis:
        flags = ("--usage-file", usage, "--record", trace, "--redis-url", redis.url)
        async with serving(*flags, workers=2) as proxy:
            await proxy.ask(40, "The same prompt each time. " * 20)
        async with Rig(redis_url=redis.url, usage_file=usage) as rig:
            response = await rig.http.get(rig.admin_url + "/admin/usage?from=2000-01-01")
            assert sum(row["requests"] for row in (await response.json())["totals"]) == 40
    ids = [record["id"] for record in lines_of(usage)]
    assert len(set(ids)) == len(ids) == 40
    assert len({each.partition("-")[0] for each in ids}) == 2
    assert len({entry["blocks"] for entry in lines_of(trace)}) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits another process's file size")
async def test_a_full_disk_loses_no_record_and_fails_no_request(tmp_path):
    file = tmp_path / "usage"
    async with serving("--usage-file", file) as proxy:

        def leave_room(size):
            resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        leave_room(1000)  # The write that crosses it stops in mid-line.
        await proxy.ask(10)
        await until(lambda: proxy.logged("journal_failing"))
        assert 'pdproxy_journal_failing{file="usage"} 1' in await proxy.admin("/metrics")
        leave_room(10**9)
        await until(lambda: proxy.logged("journal_caught_up") and file.read_bytes().count(b"\n") == 10)
        leave_room(file.stat().st_size + 50)
        await proxy.ask(2)
        os.kill(proxy.pid, signal.SIGKILL)
    logged = [json.loads(line["record"]) for line in proxy.logged("usage_unwritten")]
    whole_lines = [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
    assert {int(record["id"].partition("-")[2]) for record in whole_lines + logged} == set(range(1, 13))


async def test_every_answer_that_a_client_has_is_in_the_file_after_a_kill(tmp_path):
    async with serving("--usage-file", tmp_path / "usage") as proxy:
        await asyncio.gather(*(proxy.ask(3) for _ in range(10)))
        os.kill(proxy.pid, signal.SIGKILL)
    assert len(lines_of(tmp_path / "usage")) == 30


@pytest.mark.parametrize("stream", [False, True])
async def test_a_slow_disk_delays_only_the_end_of_an_answer(tmp_path, stream):
    file = tmp_path / "usage"
    async with Rig(usage_file=file) as rig:
        with file.open() as locked:
            fcntl.flock(locked, fcntl.LOCK_EX)
            first = rig.start(CHAT, body_for(CHAT, stream=stream))
            await until(lambda: rig.reports)
            other = await rig.http.post(rig.url + CHAT, json=body_for(CHAT, tokens=20, stream=True))
            for _ in range(20):
                await other.content.readuntil(b"\n\n")
            assert not first.done()
        assert (await first).status == 200 and (await other.read()).endswith(b"[DONE]\n\n")
        assert len(lines_of(file)) == 2


async def test_no_answer_is_completed_while_neither_the_disk_nor_the_log_takes_its_record(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(usage_file, "DISK_TIMEOUT_S", 0.01)
    monkeypatch.setattr(usage_file, "KEEP_TIMEOUT_S", 0.2)
    log_is_read = asyncio.Event()
    monkeypatch.setattr(logs, "error_surely", lambda *_: log_is_read.wait())
    file = tmp_path / "usage"
    async with Rig(usage_file=file) as rig:
        with file.open() as locked:
            fcntl.flock(locked, fcntl.LOCK_EX)
            for _ in range(3):
                assert (await rig.post(CHAT, body_for(CHAT))).json["error"]["code"] == "usage_unwritable"
                await asyncio.sleep(0.02)
            assert len(rig.decode.requests) == 1
            log_is_read.set()
            await asyncio.sleep(0)
            assert (await rig.post(CHAT, body_for(CHAT))).status == 200


def test_lines_of_many_writers_stay_whole_and_in_order(tmp_path):
    file = tmp_path / "file"

    def write(writer):
        own = Journal(file)
        for number in range(5000):
            own.append(json.dumps([writer, number, "x" * (number % 700)]).encode() + b"\n")
        own.close()

    threads = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    lines = lines_of(file)
    for writer in range(4):
        assert [number for who, number, _ in lines if who == writer] == list(range(5000))


def test_a_line_torn_by_a_crash_spoils_no_other_and_renaming_rotates(tmp_path):
    file, old = tmp_path / "file", tmp_path / "file.1"
    file.write_bytes(b'{"cut')
    own = Journal(file)
    own.append(b"1\n")
    wait_for(lambda: not own.waiting_lines, "the line")
    file.rename(old)
    own.append(b"2\n")
    own.close()
    assert (old.read_bytes(), file.read_bytes()) == (b'{"cut\n1\n', b"2\n")


def test_memory_is_bounded_while_writes_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_WAITING_BYTES", 5)
    file = tmp_path / "file"
    own = Journal(file)
    file.unlink()
    file.mkdir()
    for number in range(5):
        own.append(b"%d\n" % number)
    assert (own.waiting_lines, own.dropped_lines) == (3, 2)
    file.rmdir()
    own.close()
    assert lines_of(file) == [0, 1, 2]


@pytest.mark.parametrize("setting", ["usage_file", "record"])
async def test_a_file_that_cannot_be_written_stops_the_start(tmp_path, setting):
    rig = Rig(**{setting: tmp_path / "no such folder" / "file"})
    async with rig._stack:
        with pytest.raises(ConfigError, match=f"{setting}: cannot append to .*No such file"):
            await rig.__aenter__()
