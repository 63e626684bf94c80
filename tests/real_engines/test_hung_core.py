"""Only an engine's core process is stopped, under traffic. Its HTTP server goes on answering 200."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.real_engines.clients import Client, user
from tests.real_engines.proxy import serving
from tests.real_engines.servers import answers, wait_until

QUESTION = [user("Name three colours.")]
LIMIT = 6
CORES = {"vllm": b"EngineCore", "sglang": b"sglang::scheduler"}
SPARES = {"vllm": "vllm-doomed", "sglang": "sglang-spare"}
HEALTH_ROUTES = {"vllm": "/health", "sglang": "/ready"}
IN_TURN = ("--disaggregate=always", "--decode-policy=round_robin")


@pytest.fixture(scope="module", params=CORES)
def fleet(request, shared):
    """One prefill and two decodes."""
    engine = request.param
    prefill, decode, spare = shared(f"{engine}-prefill", f"{engine}-decode", SPARES[engine])
    flags = ("--engine", engine, "--prefill", prefill.url, "--decode", decode.url, "--decode", spare.url)
    with serving(*flags, *IN_TURN) as proxy:
        warm = {Client(proxy.url).ask("chat", QUESTION, limit=LIMIT).text for _ in range(2)}
        yield engine, proxy, {"prefill": prefill, "decode": spare}, warm


@contextlib.contextmanager
def stopped_core(server, name):
    children = Path(f"/proc/{server.pid}/task").glob("*/children")
    pids = [int(pid) for each in children for pid in each.read_text().split()]
    (core,) = [pid for pid in pids if name in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(core, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(core, signal.SIGCONT)


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_stopped_core_is_out_within_15_s_and_costs_no_request(fleet, role):
    engine, proxy, by_role, right = fleet
    sick, enough, texts = by_role[role], threading.Event(), []

    def client(stream):
        while not enough.is_set():
            texts.append(Client(proxy.url).ask("chat", QUESTION, stream=stream, limit=LIMIT).text)

    def states():
        return {url: each["state"] for url, each in proxy.endpoints().items()}

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(client, stream) for stream in (True, False, False, True)]
        try:
            wait_until(lambda: len(texts) >= 2, "the first answers")
            with stopped_core(sick, CORES[engine]):
                stopped_at = time.monotonic()
                wait_until(lambda: states()[sick.url] == "hung", "the engine to be found hung", 15)
                print(f"{engine} {role}: hung after {time.monotonic() - stopped_at:.1f} s")
                assert answers(sick.url + HEALTH_ROUTES[engine])
                assert [state for url, state in states().items() if url != sick.url] == ["up", "up"]
                enough.set()
                # SGLang's decodes serve nothing alone, so without a second prefill its requests must wait.
                if (engine, role) != ("sglang", "prefill"):
                    for each in clients:
                        each.result(60)
        finally:
            enough.set()
        for each in clients:
            each.result()
    assert set(texts) == right
    wait_until(lambda: set(states().values()) == {"up"}, "the engine to come back", 30)
    wait_until(proxy.idle, "every booking to be released", 10)
