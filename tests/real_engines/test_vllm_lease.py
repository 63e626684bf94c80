"""Decode legs are held up for longer than real vLLM keeps their KV, while other prompts take the blocks."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.real_engines.clients import STORY, Client, post, user
from tests.real_engines.cutter import cutter_before
from tests.real_engines.launches import LAUNCHES, MODEL, VLLM_BLOCK_TOKENS, VLLM_CACHE_TOKENS, vllm
from tests.real_engines.proxy import serving
from tests.real_engines.servers import running, wait_until

EXPIRED, LATE_READS = "vllm:nixl_num_kv_expired_reqs_total", "vllm:nixl_num_notifications_after_expiry_total"
QUESTION = [user(f"{STORY} {STORY} What is my dog called, and what does he do?")]
FREE_BLOCKS = VLLM_CACHE_TOKENS // VLLM_BLOCK_TOKENS - 1


@pytest.fixture(params=["default lease", "short lease"])
def pair(request, shared, monkeypatch):
    if request.param == "default lease":
        yield shared("vllm-prefill", "vllm-decode")
        return
    monkeypatch.setitem(
        LAUNCHES, "vllm-hasty", partial(vllm, "NixlConnector", "kv_producer", kv_lease_duration=3)
    )
    with running("vllm-hasty") as (prefill,):
        yield prefill, *shared("vllm-decode")


def test_kv_that_is_read_after_its_lease_reaches_no_client(pair):
    prefill, decode = pair
    salts = {stream: Client(prefill.url).extra for stream in (False, True)}

    def ask(url, stream):
        client = Client(url)
        client.extra = salts[stream]
        return client.ask("chat", QUESTION, limit=12, stream=stream).text

    right, expired, late_reads = ask(prefill.url, False), prefill.metric(EXPIRED), prefill.metric(LATE_READS)
    with cutter_before(decode) as network, ThreadPoolExecutor(2) as threads:
        flags = ("--prefill", prefill.url, "--decode", network.url, "--disaggregate=always")
        # The proxy would otherwise give up on the legs as hung, long before their leases end.
        with serving(*flags, config={"hang_timeout_s": 600}) as proxy:
            network.passes_posts.clear()
            answers = [threads.submit(ask, proxy.url, stream) for stream in salts]
            try:
                wait_until(lambda: prefill.metric(EXPIRED) == expired + 2, "the leases to end", 90)
                write_into_every_block(prefill)
            finally:
                network.passes_posts.set()
            assert [answer.result() for answer in answers] == [right, right]
            assert prefill.metric(LATE_READS) == late_reads + 2
            assert proxy.metric("pdproxy_retries_total", "lease") >= 2
            assert [ask(proxy.url, stream) for stream in salts] == [right, right]
    # Under the salts that they carried, the cache is indeed spoiled. With a short lease the blocks that were
    # overwritten first come free again, so the late legs' own may have been spared.
    for late_leg in network.posted[:2] if prefill.name == "vllm-prefill" else ():
        salts[False]["cache_salt"] = json.loads(late_leg)["cache_salt"]
        assert ask(decode.url, False) != right
    wait_until(lambda: not prefill.metric("vllm:kv_cache_usage_perc"), "prefill to free its blocks")


def write_into_every_block(prefill):
    """Each of these short prompts keeps a block to itself, since no decode fetches it."""
    body = {"model": MODEL, "prompt": ["Cats purr"] * FREE_BLOCKS, "max_tokens": 1}
    status, _ = post(
        f"{prefill.url}/v1/completions", body | {"kv_transfer_params": {"do_remote_decode": True}}
    )
    assert status == 200
