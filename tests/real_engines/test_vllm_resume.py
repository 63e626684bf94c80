"""A real decode server is killed in the middle of its streams."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.real_engines import servers
from tests.real_engines.clients import Client, user
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.splits import FOUR_APIS

QUESTION = [user("Write a long story about a lighthouse keeper and her dog.")]
LIMIT = 64


def test_streams_resume_on_the_other_decode_as_if_nothing_had_happened(vllm_pair):
    prefill, decode = vllm_pair
    undisturbed = {
        api: Client(prefill.url).ask(api, QUESTION, limit=LIMIT) for api in ("chat", "completions")
    }
    undisturbed["responses"] = undisturbed["messages"] = undisturbed["chat"]
    assert {answer.output_tokens for answer in undisturbed.values()} == {LIMIT}

    with servers.running("vllm-doomed") as (doomed,):
        flags = (
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
            "--decode",
            doomed.url,
            "--disaggregate=always",
        )
        with (
            serving(*flags, "--decode-policy=round_robin") as proxy,
            ThreadPoolExecutor(2 * len(FOUR_APIS)) as threads,
        ):
            streams = start_one_stream_of_each_api_on_each_decode(proxy, threads)
            assert proxy.endpoints()[doomed.url]["inflight_requests"] == len(FOUR_APIS)
            doomed.kill()

            for api, stream in streams:
                assert stream.result() == undisturbed[api], api
            wait_until(proxy.idle, "every booking to be released", 10)


def start_one_stream_of_each_api_on_each_decode(proxy, threads):
    def decoding():
        return sum(
            each["inflight_requests"] for each in proxy.endpoints().values() if each["role"] == "decode"
        )

    streams, speaking = [], []
    for api in FOUR_APIS:
        for _ in range(2):
            speaking.append(threading.Event())
            client = Client(proxy.url, on_text=lambda piece, spoke=speaking[-1]: spoke.set())
            streams.append((api, threads.submit(client.ask, api, QUESTION, stream=True, limit=LIMIT)))
        wait_until(lambda: decoding() == len(streams), "both streams to be placed")
    wait_until(lambda: all(spoke.is_set() for spoke in speaking), "text on every stream")
    return streams
