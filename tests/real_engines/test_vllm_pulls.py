"""A drained prefill server hands its conversation to another, through vLLM's peer tier."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from pdproxy.apis.body import Body
from pdproxy.engines.base import Leg
from pdproxy.engines.vllm import Vllm
from tests.real_engines import servers
from tests.real_engines.clients import STORY, Client, assistant, post, user
from tests.real_engines.launches import MODEL, VLLM_BLOCK_TOKENS
from tests.real_engines.proxy import serving

# On a CPU a prompt of a few hundred tokens is already worth a pull.
PULL_ANYTHING = "from pdproxy.routing import tuning; tuning.PULL_TOKENS = 64"


@pytest.fixture(scope="module")
def fleet():
    with servers.running("peer-prefill-1", "peer-prefill-2", "vllm-decode") as (*prefills, decode):
        entries = [{"url": each.url, "peer_port": each.ports["peer"]} for each in prefills]
        yield prefills, decode, {"prefill": entries, "decode": [decode.url], "disaggregate": "always"}


def pulled_tokens(server):
    return server.metric("vllm:prompt_tokens_cached_by_source_total", "p2p")


@pytest.mark.parametrize("frozen", [False, True], ids=["sound", "frozen"])
def test_a_conversation_leaves_a_drained_server(fleet, frozen):
    prefills, decode, config = fleet
    turns = [user(f"{STORY} " * 10 + "What is my dog called?")]
    # Rare health checks leave a frozen source unnoticed, as a stuck peer tier would be.
    with serving("--probe-interval-s=600", "--no-slicing", config=config, patch=PULL_ANYTHING) as proxy:
        client = Client(proxy.url)
        client.extra["prompt_cache_key"] = "dog"
        before = {each.name: each.metric("vllm:prompt_tokens_total") for each in prefills}
        first = client.ask("chat", turns, limit=8)
        other, source = sorted(
            prefills, key=lambda each: each.metric("vllm:prompt_tokens_total") - before[each.name]
        )
        assert post(f"{proxy.admin_url}/admin/drain", {"url": source.url})[0] == 200
        turns += [assistant(first.text), user("Where does he sleep?")]
        pulled = pulled_tokens(other)
        os.killpg(source.pid, signal.SIGSTOP if frozen else signal.SIGCONT)
        try:
            moved = client.ask("chat", turns, stream=True, limit=12)
        finally:
            os.killpg(source.pid, signal.SIGCONT)
        servers.wait_until(lambda: proxy.metric("pdproxy_pulls_total"), "the pull's metric", 10)
        assert proxy.metric("pdproxy_pulls_total", "failed" if frozen else "ok") == 1
    print(f"{moved}, of which {pulled_tokens(other) - pulled} tokens were pulled")
    assert moved.uncached() == Client(decode.url).ask("chat", turns, limit=12)
    if not frozen:
        assert moved.cached_tokens == pulled_tokens(other) - pulled > first.prompt_tokens - VLLM_BLOCK_TOKENS


def test_check_proves_the_pulls(fleet, tmp_path):
    (file := tmp_path / "pdproxy.yaml").write_text(json.dumps(fleet[2] | {"request_timeout_s": 120}))
    command = [Path(sys.executable).with_name("pdproxy"), "check", "--config", file]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("ok    pull from") == 2, printed


def test_a_prompt_that_skips_the_host_tier_is_not_stored_there(fleet):
    server = fleet[0][0]

    def stored_bytes(change):
        before = server.metric("vllm:kv_offload_tiering_write_bytes_total")
        body = Body({}).edited({"model": MODEL, "prompt": f"{uuid.uuid4()} {STORY * 4}", "max_tokens": 3})
        leg = change(Leg("/v1/completions", body))
        assert post(server.url + leg.path, json.loads(leg.body.encode()))[0] == 200
        return server.metric("vllm:kv_offload_tiering_write_bytes_total") - before

    assert stored_bytes(Vllm().skipping_host) == 0 < stored_bytes(lambda leg: leg)
