"""What our own plumbing and stringzilla save, against the libraries that could take their place."""

import asyncio
import random
import statistics
import time
from functools import partial
from pathlib import Path

import aiohttp
import stringzilla
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from bench.overhead import loads
from bench.overhead.client import Conversation
from bench.overhead.routers import stand_ins
from pdproxy.engines.vitals import read_vitals
from pdproxy.front.listener import Listener
from pdproxy.front.settings import FrontSettings
from pdproxy.observe.metrics import BatchHistogram
from pdproxy.upstream.origin import Origin

PATH = "/v1/chat/completions"
SEARCHES = 200
METRICS = Path(__file__).parents[2] / "tests/captures/vllm-0.32.0/metrics.decode.txt"


async def plumbing(rounds):
    print("| CPU in µs, median | Ours | The alternative | Ours ÷ the alternative |\n|---|---|---|---|")
    with stand_ins(0, 0) as (port, _):
        url = f"http://127.0.0.1:{port}"
        origin = Origin(url, {}, None, 3)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def own_client(body):
                exchange = origin.post(PATH, {}, [body], lambda events: None)
                await exchange.wait()
                assert exchange.succeeded

            async def aiohttp_client(body):
                async with session.post(url + PATH, data=body, raise_for_status=True) as response:
                    async for _ in response.content.iter_any():
                        pass

            clients = own_client, aiohttp_client
            await _compare("A 1 KB request, against aiohttp's client", _request_s, clients, rounds)
            await _compare("A streamed token, against aiohttp's client", _token_s, clients, rounds)
        origin.close_idle()
    await _compare_servers(rounds)
    title = "A search of a 224 KB prompt, stringzilla against `bytes.find`"
    await _compare(title, _search_s, (stringzilla.find, bytes.find), rounds)
    await _compare_metrics(rounds)


async def _compare_metrics(rounds):
    def parse_all(raw):
        return list(text_string_to_metric_families(raw.decode()))

    title = "Reading vLLM's metrics, against prometheus_client's parser"
    readers = partial(read_vitals, "/metrics"), parse_all
    await _compare(title, partial(_call_s, METRICS.read_bytes()), readers, rounds)
    histogram = BatchHistogram("seconds", "", registry=None)

    def observe_all(values):
        histogram.observe_all(sorted(values))

    def observe_each(values):
        for value in values:
            histogram.observe(value)

    rng = random.Random(1)
    values = [rng.expovariate(1) for _ in range(128)]
    title = "Adding 128 values to a histogram at once, against one at a time"
    await _compare(title, partial(_call_s, values), (observe_all, observe_each), rounds)


async def _compare_servers(rounds):
    """Each reads the body and answers at once. Both figures include the client, which is our own."""

    async def own_answer(request, writer):
        await request.read()
        writer.reply(200, b"{}")

    async def aiohttp_answer(request):
        await request.read()
        return web.Response(body=b"{}", content_type="application/json")

    async def send(origin, body):
        assert (await origin.call(PATH, {}, [body])).succeeded

    listener = Listener(own_answer, FrontSettings(port=0))
    runner = web.ServerRunner(web.Server(aiohttp_answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    ports = await listener.start(), runner.addresses[0][1]
    clients = [partial(send, Origin(f"http://127.0.0.1:{port}", {}, None, 3)) for port in ports]
    await _compare("Serving a 1 KB request, against aiohttp's server", _request_s, clients, rounds)
    await listener.close()
    await runner.cleanup()


async def _compare(title, measure, ways, rounds):
    """The two take turns, because the machine's speed drifts."""
    pairs = [[await measure(way) * 1e6 for way in ways] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(own / other for own, other in pairs)
    ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ratio} |")


def _body(size, *script):
    return Conversation("plumbing", size).request(*script)[2].partition(b"\r\n\r\n")[2]


async def _request_s(send, connections=32, each=30):
    body = _body(loads.SMALL)

    async def keep_sending():
        for _ in range(each):
            await send(body)

    began = time.process_time()
    await asyncio.gather(*(keep_sending() for _ in range(connections)))
    return (time.process_time() - began) / (connections * each)


async def _token_s(send, streams=100, tokens=100):
    body, began = _body(loads.SMALL, tokens, 10), time.process_time()
    await asyncio.gather(*(send(body) for _ in range(streams)))
    return (time.process_time() - began) / (streams * tokens)


async def _search_s(find):
    prompt, began = _body(loads.AGENT), time.process_time()
    for _ in range(SEARCHES):
        assert find(prompt, b'"cache_control"') < 0
    return (time.process_time() - began) / SEARCHES


async def _call_s(argument, function, calls=20):
    began = time.process_time()
    for _ in range(calls):
        function(argument)
    return (time.process_time() - began) / calls
