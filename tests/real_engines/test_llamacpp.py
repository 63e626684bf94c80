"""Two replicas in front of one real llama.cpp pair, with more requests than slots."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.real_engines import servers
from tests.real_engines.clients import post
from tests.real_engines.launches import MODEL
from tests.real_engines.proxy import serving
from tests.support.redis import RedisServer

NAMES = ("Rex", "Max", "Bob", "Sam", "Tom", "Ben", "Leo", "Jack")


def test_replicas_never_take_each_others_slots():
    with servers.running("llamacpp-prefill", "llamacpp-decode") as (prefill, decode), RedisServer() as redis:
        flags = (
            "--engine=llamacpp",
            "--disaggregate=always",
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
        )
        # With a long wait, a slow machine cannot make a replica go ahead alone.
        flags += ("--redis-url", redis.url, "--redis-wait-s=5")
        with serving(*flags) as one, serving(*flags) as other, ThreadPoolExecutor(len(NAMES)) as threads:

            def ask(proxy, name):
                prompt = f"My dog is called {name}. Again: my dog is called"
                body = {"model": MODEL, "prompt": prompt, "max_tokens": 1, "temperature": 0}
                answer = json.loads(post(f"{proxy.url}/v1/completions", body)[1])
                return answer["choices"][0]["text"], answer["timings"]["prompt_n"]

            answers = list(threads.map(ask, [one, other] * len(NAMES), NAMES))
    # Decode computes the last token, and no other unless its slot was disturbed.
    assert answers == [(f" {name}", 1) for name in NAMES]
