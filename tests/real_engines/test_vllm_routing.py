"""Slicing and `--disaggregate auto` on real vLLM change neither the text nor the bill."""

import pytest

from tests.real_engines.clients import STORY, Client, assistant, user
from tests.real_engines.launches import VLLM_BLOCK_TOKENS
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.splits import FOUR_APIS

LONG_TALK = [
    *(turn for day in range(12) for turn in (user(f"Day {day}. " + f"{STORY} " * 8), assistant("Noted."))),
    user("What is my dog called?"),
]


def finished(server):
    return server.metric("vllm:request_success_total")


def computed(server):
    return server.metric("vllm:prompt_tokens_by_source_total", "local_compute")


@pytest.fixture(scope="module")
def unsliced_answer(vllm_pair):
    return Client(vllm_pair[0].url).ask("chat", LONG_TALK)


# Chat is sliced by tokens, like completions; Messages by turns, like Responses.
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_sliced_prompt_is_computed_once_and_not_billed_as_cached(vllm_pair, unsliced_answer, api):
    prefill, decode = vllm_pair
    # Stating the speed spares the long prompts from which pdproxy would learn that this engine is slow.
    config = {"prefill": [{"url": prefill.url, "tokens_per_s": 150}], "decode": [decode.url]}
    with serving("--disaggregate=always", config=config) as proxy:
        for _ in range(3):  # only a busy pool slices
            Client(proxy.url).ask(api, [user("Hi")], limit=1)
        calls, work = finished(prefill), computed(prefill)
        answer = Client(proxy.url).ask(api, LONG_TALK, stream=True)
    steps = finished(prefill) - calls
    assert steps >= 2
    assert computed(prefill) - work <= answer.prompt_tokens + steps * 2 * VLLM_BLOCK_TOKENS
    assert answer == unsliced_answer
    assert answer.cached_tokens == 0


@pytest.mark.parametrize("api", FOUR_APIS)
def test_auto_appends_on_decode_and_bills_what_decode_had(vllm_pair, api):
    prefill, decode = vllm_pair
    flags = ("--prefill", prefill.url, "--decode", decode.url, "--disaggregate=auto", "--tpot-target=10")
    turns = [user(f"{STORY} " * 6 + "What is my dog called?")]
    with serving(*flags) as proxy:
        client = Client(proxy.url)
        first = client.ask(api, turns)
        wait_until(proxy.idle, "the first turn to be released")
        turns += [assistant(first.text), user("What does he steal?")]
        calls, work = finished(prefill), computed(decode)
        second = client.ask(api, turns, stream=True)
    assert finished(prefill) == calls
    assert first.cached_tokens == 0
    assert second.cached_tokens == second.prompt_tokens - (computed(decode) - work) > 0
    assert second.uncached() == Client(prefill.url).ask(api, turns)
