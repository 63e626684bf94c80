"""A real prefill server writes answers while decode is full, and they are decode's answers."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from pdproxy.engines.vllm_traits import read
from tests.real_engines import servers
from tests.real_engines.clients import STORY, Client, post, user
from tests.real_engines.launches import MODEL
from tests.real_engines.proxy import serving


def test_lent_answers_are_those_of_decode(vllm_pair):
    prefill, decode = vllm_pair
    questions = [
        [user(f"{STORY} Say {word} and then tell the story again.")] for word in ("one", "two", "three")
    ]
    expected = [Client(decode.url).ask("chat", each, limit=48) for each in questions]
    # To routing, one of these requests fills decode.
    small = {"url": decode.url, "capacity_tokens": round(1.3 * expected[0].prompt_tokens)}
    with serving(config={"prefill": [prefill.url], "decode": [small]}) as proxy, ThreadPoolExecutor() as pool:
        client = Client(proxy.url)

        def is_lent():
            answers = pool.map(lambda each: client.ask("chat", each, stream=True, limit=48), questions)
            assert [each.uncached() for each in answers] == [each.uncached() for each in expected]
            return proxy.metric("pdproxy_placements_total", "lent")

        servers.wait_until(is_lent, "a lent answer", 300)


async def test_a_real_server_shows_its_parsers(vllm_pair):
    server = vllm_pair[0]

    async def ask(leg):
        status, answer = post(server.url + leg.path, json.loads(leg.body.encode()))
        assert status == 200, answer
        return json.loads(answer)

    with urllib.request.urlopen(f"{server.url}/metrics", timeout=30) as metrics:
        traits = await read(MODEL, metrics.read(), ask)
    assert traits["--tool-call-parser"][0] and traits["--reasoning-parser"][0]
    assert traits["--chat-template"] > 10 and None not in traits["--generation-config"]
