"""What our own HTTP client and stringzilla save, against the libraries that could take their place."""

import asyncio
import statistics
import time

import aiohttp
import stringzilla

from bench.overhead import loads
from bench.overhead.client import Conversation
from bench.overhead.routers import stand_ins
from pdproxy.upstream.origin import Origin

PATH = "/v1/chat/completions"
SEARCHES = 200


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
    title = "A search of a 224 KB prompt, stringzilla against `bytes.find`"
    await _compare(title, _search_s, (stringzilla.find, bytes.find), rounds)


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
