"""Requests for the tests of what an operator sees, and ways to read it."""

import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"


def chat(text="Read this file. " * 100, **fields):
    messages = [{"role": "user", "content": text}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": "sim", "messages": messages, "max_tokens": 8, **streamed, **fields}


async def admin(rig, path):
    async with rig.http.get(rig.admin_url + path, raise_for_status=True) as response:
        return await response.text() if path == "/metrics" else await response.json()


async def families(rig):
    return list(text_string_to_metric_families(await admin(rig, "/metrics")))


async def read(replica, path):
    answer = await replica.admin("GET", path)
    assert answer.status == 200, answer.raw
    return json.loads(answer.raw)


async def once(replica, path, condition):
    """The first answer that meets the condition. On a loaded machine a replica can miss a round."""
    async with asyncio.timeout(30):
        while not condition(answer := await read(replica, path)):
            await asyncio.sleep(0.05)
    return answer


def covers(count):
    return lambda answer: answer["coverage"]["complete"] and answer["coverage"]["replicas"] == count


async def two_replicas(site, decodes=1, **settings):
    """Two replicas that see each other, then the engines, of which the first is the prefill."""
    engines = [await site.engine(role) for role in ("prefill", *["decode"] * decodes)]
    settings |= {"prefill": [engines[0].url], "decode": [each.url for each in engines[1:]]}
    replicas = [await site.replica(**settings, disaggregate="always") for _ in range(2)]
    for replica in replicas:
        await once(replica, "/admin/activity", covers(2))
    return *replicas, *engines
