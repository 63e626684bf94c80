"""Requests for the tests of what an operator sees, and ways to read it."""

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
