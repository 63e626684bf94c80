"""Sessions stay on their prefill server when its GPU cache is far too small, but a store holds the rest."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.real_engines import servers
from tests.real_engines.clients import STORY, Client, assistant, user
from tests.real_engines.launches import LAUNCHES, VLLM_BLOCK_TOKENS, vllm_store
from tests.real_engines.proxy import serving
from tests.real_engines.tiny_model import tiny

SESSIONS, TURNS = 8, 5
GPU_TOKENS = 8192


def converse(url, number):
    """The answer to each turn. The sessions differ in length, so the servers' loads keep changing places."""
    client, turns, answers = (
        Client(url),
        [user(f"Session {number}. " + f"{STORY} " * (120 + 10 * number))],
        [],
    )
    client.extra["prompt_cache_key"] = f"session-{number}"
    for turn in range(TURNS):
        answers.append(client.ask("chat", turns, limit=1))
        turns += [assistant("Noted."), user(f"Turn {turn}. " + f"{STORY} " * 8)]
    return answers


def test_sessions_stay_put_on_a_tiny_gpu_cache_over_mooncake_store(tmp_path, monkeypatch):
    # Decode has room for every session, so that no request waits for it.
    sizes = {"tier-prefill-1": GPU_TOKENS, "tier-prefill-2": GPU_TOKENS, "tier-decode": SESSIONS * GPU_TOKENS}
    for name, tokens in sizes.items():
        monkeypatch.setitem(LAUNCHES, name, lambda ports, size=tokens: tiny(vllm_store(ports), size))
    with servers.running("store-master"), servers.running(*sizes) as (*prefills, decode):
        config = {
            "prefill": [each.url for each in prefills],
            "decode": [decode.url],
            "disaggregate": "always",
        }
        log = tmp_path / "proxy.log"
        with (
            serving("--engine=vllm-store", config=config, log=log) as proxy,
            ThreadPoolExecutor(SESSIONS) as threads,
        ):
            sessions = list(threads.map(converse, [proxy.url] * SESSIONS, range(SESSIONS)))
            servers.wait_until(lambda: len(requests_in(log)) == SESSIONS * TURNS, "the log", 10)
        loaded = [
            each.metric("vllm:prompt_tokens_by_source_total", "external_kv_transfer") for each in prefills
        ]

    used = {}
    for request in requests_in(log):
        used.setdefault(request["session"], set()).add(request["prefill"])
    assert [len(endpoints) for endpoints in used.values()] == [1] * SESSIONS
    assert set.union(*used.values()) == {each.url for each in prefills}

    # The GPUs could not have held these sessions, and the hits came from the store.
    assert sum(answers[0].prompt_tokens for answers in sessions) > 1.5 * len(prefills) * GPU_TOKENS
    reusable = sum(each.prompt_tokens - VLLM_BLOCK_TOKENS for answers in sessions for each in answers[:-1])
    cached = sum(each.cached_tokens for answers in sessions for each in answers[1:])
    print(f"{cached} of {reusable} reusable tokens were cached, and {loaded} were loaded from the store")
    assert cached >= 0.9 * reusable
    assert sum(loaded) >= 0.3 * cached


def requests_in(log):
    events = [json.loads(line) for line in log.read_text().splitlines() if line.endswith("}")]
    return [event for event in events if event["event"] == "request"]
