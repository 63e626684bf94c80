"""`pdsim demo` and `pdsim engine`, run as a user runs them."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

import pytest


@contextmanager
def pdsim(*arguments):
    command = [sys.executable, "-m", "pdsim", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def fetch(url, body=None):
    with urlopen(
        Request(url, body and body.encode(), {"content-type": "application/json"}), timeout=30
    ) as response:
        return response.read().decode()


@pytest.mark.parametrize(("engine", "send"), [("vllm", os.killpg), ("sglang", os.kill)])
def test_demo_with_busy_ports_plays_serves_and_stops(engine, send):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        busy = str(squatter.getsockname()[1])
        with pdsim("demo", "--engine", engine, "--speed", "20", "--port", busy, "--admin-port", busy) as demo:
            shown = ""
            while "Ctrl-C" not in shown:
                line = demo.stdout.readline()
                assert line, shown
                shown += line

            assert shown.count(f"Port {busy} is busy") == 2
            rows = re.findall(
                r"^(\w+) +(\d) +(prefill-\d) +decode-\d +(\d+) +(\d+)", shown.replace(",", ""), re.M
            )
            assert len(rows) == 12
            assert len({(session, prefill) for session, _, prefill, _, _ in rows}) == 4
            for _, turn, _, prompt, cached in rows:
                assert (int(cached) / int(prompt) > 0.5) == (turn != "1")

            curl = shlex.split(re.search(r"curl .*", shown)[0])
            assert fetch(curl[2], curl[-1]).endswith("data: [DONE]\n\n")
            admin = re.search(r"Status page: (\S+)", shown)[1]
            assert len(json.loads(fetch(admin + "admin/state"))["endpoints"]) == 4

            send(demo.pid, signal.SIGINT)
            assert (demo.stdout.read().strip(), demo.wait()) == ("Stopped.", 0)
            with pytest.raises(ProcessLookupError):
                os.killpg(demo.pid, 0)


def test_engine_serves_until_terminated():
    with pdsim("engine", "--port", "0", "--model", "m", "--no-reports-capacity") as engine:
        url = re.search(r"http://\S+", engine.stdout.readline())[0]
        assert json.loads(fetch(f"{url}/v1/models"))["data"][0]["id"] == "m"
        assert "cache_config_info" not in fetch(f"{url}/metrics")
        engine.terminate()
        assert engine.wait() == 0


def test_engine_names_a_bad_setting():
    with pdsim("engine", "--port", "0", "--speed", "0") as engine:
        assert (engine.stdout.read(), engine.wait()) == ("pdsim engine: speed must be above 0\n", 2)
