"""`--disaggregate auto` on real vLLM changes neither the text nor the bill."""

from uuid import uuid4

import pytest

from pdproxy.apis import APIS
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.engines.base import Facts, Peer, Request
from pdproxy.engines.vllm import Vllm
from tests.real_engines.clients import STORY, Client, assistant, post, user
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.splits import FOUR_APIS


def finished(server):
    return server.metric("vllm:request_success_total")


def computed(server):
    return server.metric("vllm:prompt_tokens_by_source_total", "local_compute")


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


def test_decode_answers_the_same_from_prefills_token_ids(vllm_pair):
    prefill, decode = vllm_pair
    turns = [user(f"{STORY} What is my dog called?") | {"name": "x" * 20_000}]  # Long, but not in tokens.
    request = Request(
        APIS["/v1/chat/completions"],
        Body.parse(dumps({"messages": turns, "max_tokens": 8, "temperature": 0})),
        uuid4().hex,
    )
    handshake, peer = Vllm(), Peer("127.0.0.1", None, Facts())

    def send(server, body):
        return loads(post(server.url + request.api.path, loads(body.encode()))[1].encode())

    leg = handshake.decode_leg(
        request, peer, peer, send(prefill, handshake.prefill_leg(request, peer, peer).body)
    )
    # With other messages in the leg, only the ids can give decode the prompt.
    answer, alone = send(decode, leg.body.edited({"messages": [user("Hi")]})), send(prefill, request.body)
    assert answer["choices"][0]["message"] == alone["choices"][0]["message"]
    assert answer["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
