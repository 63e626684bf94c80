"""pdproxy finds and follows the KV events of real engines."""

import pytest

from tests.real_engines.clients import STORY, Client, assistant, post, user
from tests.real_engines.launches import MODEL, VLLM_CACHE_TOKENS
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.splits import FOUR_APIS

FLUSH = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}


def counted(proxy, kind):
    return proxy.metric("pdproxy_kv_events_total", f'kind="{kind}"')


def overfill(prefill):
    prompts = [[1000 + number] * 256 for number in range(VLLM_CACHE_TOKENS // 256 + 1)]
    body = {"model": MODEL, "max_tokens": 1, "prompt": prompts}
    assert post(f"{prefill.url}/v1/completions", body | Client(prefill.url).extra)[0] == 200


@pytest.mark.parametrize("engine", FLUSH)
def test_prompts_are_tied_to_blocks_and_their_loss_is_seen(shared_pair, engine):
    prefill, decode = shared_pair(engine)
    flags = (
        "--engine",
        engine,
        "--prefill",
        prefill.url,
        "--decode",
        decode.url,
        "--disaggregate=always",
    )
    with serving(*flags, config={"kv_events": {"enabled": True}}) as proxy:

        def flush_is_heard():
            post(prefill.url + FLUSH[engine], {})
            Client(proxy.url).ask("completions", [user("Hi")], limit=1)  # vLLM publishes only at a step
            return counted(proxy, "cleared")

        wait_until(flush_is_heard, "the subscription to carry events")
        for api in FOUR_APIS:
            client, turns = Client(proxy.url), []
            for _ in ("cold", "warm"):
                before = counted(proxy, "prefill_matched")
                turns.append(user(f"{STORY} " * 3))
                turns.append(assistant(client.ask(api, turns, limit=1).text))
                wait_until(
                    lambda was=before: counted(proxy, "prefill_matched") > was, f"a match on {api}", 10
                )
        assert counted(proxy, "evicted") == 0
        if engine == "vllm":  # SGLang's cache would take minutes to fill
            overfill(prefill)
            wait_until(lambda: counted(proxy, "evicted") >= len(FOUR_APIS), "evictions", 10)
        assert counted(proxy, "malformed") == counted(proxy, "gap_lost") == 0
