"""The real process under SIGTERM."""

import asyncio
import json
import signal
import sys

import aiohttp

from pdsim.engine import SimEngine, expected_text
from tests.sim.legs import CHAT, Answer, body_for

BODY = body_for(CHAT, stream=True)


async def test_sigterm_fails_readiness_finishes_open_work_and_cuts_the_rest_at_the_limit():
    async with (
        SimEngine("vllm", "prefill") as prefill,
        SimEngine("vllm", "decode") as decode,
        aiohttp.ClientSession() as http,
    ):
        flags = [
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
            "--disaggregate",
            "always",
            "--drain-timeout-s",
            "3",
        ]
        proxy = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "pdproxy", "serve", "--port", "0", "--admin-port", "0", *flags, stderr=-1
        )
        try:
            while (line := json.loads(await proxy.stderr.readline()))["event"] != "listening":
                pass
            url = f"http://127.0.0.1:{line['port']}"

            async def until_ready_is(status):
                while (await http.get(url + "/ready")).status != status:
                    await asyncio.sleep(0.01)

            async def ask():
                async with http.post(url + CHAT, json=BODY) as response:
                    return Answer(response.status, await response.read())

            await until_ready_is(200)
            holds, requests = [], []
            for engine, after_tokens in ((decode, 2), (decode, 2), (prefill, None)):
                holds.append(engine.inject("hold", after_tokens=after_tokens))
                requests.append(asyncio.create_task(ask()))
                await holds[-1].reached.wait()
            proxy.send_signal(signal.SIGTERM)
            await until_ready_is(503)
            for hold in holds[1:]:
                hold.release.set()
            long, short, prefilling = await asyncio.gather(*requests)
            assert short.text == prefilling.text == expected_text(CHAT, BODY)
            assert long.events[-1]["error"]["code"] == "shutting_down"
            assert await proxy.wait() == 0
            outcomes = [json.loads(line).get("outcome") for line in (await proxy.stderr.read()).splitlines()]
            assert list(filter(None, outcomes)) == ["ok", "ok", "shutting_down"]
        finally:
            if proxy.returncode is None:
                proxy.kill()
