"""Users' text stays text and stays private, whatever an engine quotes back."""

import asyncio
import json
from time import process_time

import pytest

from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.flow.redact import MAX_REFUSAL_BYTES, refusal_for_client
from tests.sim.legs import CHAT, MESSAGES, RESPONSES, body_for
from tests.support.redis import RedisServer
from tests.support.rig import Rig, until

IMAGE = "https://files.example.com/cat.png?signature=s3cret"


async def admin_text(rig, path):
    async with rig.http.get(rig.admin_url + path) as response:
        assert response.status == 200
        return await response.text()


async def test_what_a_failing_engine_quotes_reaches_only_the_client_that_sent_it():
    async with Rig() as rig:
        error = {"error": {"message": f"Cannot read {IMAGE} for the prompt 'my diagnosis'"}}
        rig.prefill.inject("refuse", status=500, body=error, times=None, containing="cat.png")
        answer = await rig.post(CHAT, body_for(CHAT, f"my diagnosis {IMAGE}"))
        assert answer.json["error"]["code"] == "request_failed" and IMAGE in answer.json["error"]["message"]
        shown = repr(await rig.report()) + await admin_text(rig, "/admin/requests")
        assert "request_failed" in shown and "s3cret" not in shown and "diagnosis" not in shown


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_refusal_keeps_its_cause_and_loses_internal_addresses(path, in_stream):
    inside = ("10.2.0.7", "cache-0.media.svc.cluster.local", "minio:9000", "fd00::17", "/opt/vllm/chat.py")
    message = f"body.messages: cannot fetch {IMAGE} through {' '.join(inside)}"
    async with Rig(keep_alive_s=0.001 if in_stream else 60) as rig:
        body = {"error": {"message": message, "param": "messages", "hops": list(inside)}}
        rig.decode.inject("refuse", status=400, body=body)
        rig.prefill.inject("delay", seconds=0.02)
        answer = await rig.post(path, body_for(path, IMAGE, stream=True))
        assert answer.status == (200 if in_stream else 400)
        assert f"body.messages: cannot fetch {IMAGE} through [hidden]" in answer.raw.decode()
        assert not [each for each in inside if each in answer.raw.decode()]


@pytest.mark.parametrize("unit", ["a", "a.", "a:", "0:", "/a", "a-", "1."])
def test_hiding_addresses_takes_little_time_in_any_text(unit):
    text, began = (unit * MAX_REFUSAL_BYTES)[: MAX_REFUSAL_BYTES - 2], process_time()
    refusal_for_client(Refusal(400, "engine_refused", text, engine_body=json.dumps(text).encode()), Body({}))
    assert process_time() - began < 0.5


async def test_text_that_is_not_unicode_breaks_neither_the_admin_api_nor_the_shutdown():
    with RedisServer() as redis:
        async with Rig(redis_url=redis.url, store_responses=True) as rig:
            for odd in ("\ud83d", "\x1b[2J"):
                assert (
                    await rig.post(RESPONSES, body_for(RESPONSES, previous_response_id=odd))
                ).status == 400
                await rig.post(CHAT, body_for(CHAT, model=odd, prompt_cache_key=odd))
            for target, header in ((b"/\xff\xed\xa0\xbd", b"A: b"), (b"/%ff%1b", b"X-Request-Id: \xff")):
                reader, writer = await asyncio.open_connection("127.0.0.1", rig.app.port)
                writer.write(b"GET %b HTTP/1.1\r\nHost: x\r\n%b\r\n\r\n" % (target, header))
                assert (await reader.readline()).split()[1] in (b"400", b"404")
                writer.close()
            await until(lambda: len(rig.reports) >= 5)
            for path in ("/admin/activity", "/admin/requests", "/admin/requests?q=%ED%A0%BD", "/metrics"):
                assert "\\u001b" not in await admin_text(rig, path)
            assert "\\ud83d" in rig.reports[0].error_message
