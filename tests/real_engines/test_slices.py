"""A coding agent's cold prompt, sliced on real engines: the same text, computed once, and an honest bill.

The servers' template keeps reasoning only after the last message from a person. A slice that was cut in the
wrong place would not be a prefix of the real prompt, and its tokens would be computed twice.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anthropic
import openai
import pytest

from tests.real_engines import features
from tests.real_engines.clients import STORY, Client, user
from tests.real_engines.launches import CONTEXT_TOKENS, VLLM_BLOCK_TOKENS
from tests.real_engines.proxy import Proxy, serving
from tests.real_engines.servers import Server, wait_until
from tests.support import agent_talk

PATHS = {"chat": agent_talk.CHAT, "responses": agent_talk.RESPONSES, "messages": agent_talk.MESSAGES}
OPENING_TOKENS = 5
"""`<|im_start|>assistant` and the like, which end a slice that is cut between turns."""
# These make pdproxy treat the engines as it would older or plainer ones, which saves starting those.
WITHOUT_RENDER = """
from pdproxy.flow import tokenizer
ask = tokenizer.ask
async def refusing(endpoint, leg):
    return None if leg.path.endswith("/render") else await ask(endpoint, leg)
tokenizer.ask = refusing
"""
SPLIT_SLICES = "from pdproxy.engines.sglang import Sglang; Sglang.slices_alone = lambda *_: False"
SETUPS = {
    "vllm": ("vllm", ""),
    "vllm without render routes": ("vllm", WITHOUT_RENDER),
    "sglang": ("sglang", ""),
    "sglang with split slices": ("sglang", SPLIT_SLICES),
}


class Site(NamedTuple):
    engine: str
    proxy: Proxy
    prefill: Server
    single: Server

    def computed(self):
        if self.engine == "vllm":
            return self.prefill.metric("vllm:prompt_tokens_by_source_total", "local_compute")
        return self.prefill.metric("sglang:prompt_tokens_total") - self.prefill.metric(
            "sglang:cached_tokens_total"
        )

    def slices(self):
        return self.proxy.metric("pdproxy_slices_total")

    def make_busy(self):
        """Only a pool with traffic slices."""
        for _ in range(2):
            Client(self.proxy.url).ask("completions", [user("Hi")], limit=1)
        wait_until(self.proxy.idle, "the short requests to be released", 10)


@pytest.fixture(scope="module", params=SETUPS)
def site(request, shared):
    engine, patch = SETUPS[request.param]
    single = "vllm-decode" if engine == "vllm" else "sglang-unsplit"
    prefill, decode, single = shared(f"{engine}-prefill", f"{engine}-decode", single)
    # Stating the speed spares the long prompts from which pdproxy would learn that this engine is slow.
    config = {
        "prefill": [{"url": prefill.url, "tokens_per_s": 60}],
        "decode": [decode.url],
        "step_tokens": 256,
    }
    with serving(f"--engine={engine}", "--disaggregate=always", config=config, patch=patch) as proxy:
        yield Site(engine, proxy, prefill, single)


def turns_of(api, text=STORY * 2, calls=(3, 1, 6)):
    (turns,) = agent_talk.talk(PATHS[api], text, calls).values()
    return turns


def ask(url, api):
    """The model goes on as the conversation did, with a thought about the next page."""
    turns = {"input" if api == "responses" else "messages": turns_of(api)}
    return features.ask(url, PATHS[api], features.request(PATHS[api], [], 10, stream=True) | turns)


@pytest.fixture(scope="module")
def unsliced():
    """One server's answer to each conversation, worked out once and beside the sliced one."""
    with ThreadPoolExecutor(1) as thread:
        answers = {}

        def start(site, api):
            if (site.engine, api) not in answers:
                answers[site.engine, api] = thread.submit(ask, site.single.url, api)
            return answers[site.engine, api]

        yield start


@pytest.mark.parametrize("api", PATHS)
def test_a_sliced_prompt_is_computed_once_and_not_billed_as_cached(site, unsliced, api):
    site.make_busy()
    expected, slices, computed = unsliced(site, api), site.slices(), site.computed()
    answer = ask(site.proxy.url, api)
    wait_until(lambda: site.slices() > slices and site.computed() > computed, "the metrics", 10)
    slices, computed = site.slices() - slices, site.computed() - computed
    print(f"{slices:.0f} slices computed {computed:.0f} tokens of {features.essence(answer)}")
    assert features.essence(answer) == features.essence(expected.result())
    assert answer.parts and answer.error is None and answer.counts.cached == 0
    assert slices >= 2
    overlap = VLLM_BLOCK_TOKENS if site.engine == "vllm" else OPENING_TOKENS
    assert answer.counts.prompt <= computed <= answer.counts.prompt + slices * overlap


@pytest.mark.parametrize("api", PATHS)
def test_a_prompt_that_is_too_long_gets_the_engines_400_before_any_slice(site, api):
    site.make_busy()
    computed = site.computed()
    # Each digit is a token, so the prompt is four times as long as pdproxy estimates.
    turns = turns_of(api, "7" * (CONTEXT_TOKENS // 10 - 20))
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=r"context length|too long"):
        Client(site.proxy.url).ask(api, turns, stream=True)
    assert site.computed() == computed
