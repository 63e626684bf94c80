"""A picture of the status page, in front of simulated engines under coding agents' traffic."""

import argparse
import asyncio
import itertools
import logging
import random

import structlog
import uvloop

from tests.observe.browser import chromium
from tests.support.rig import Rig


async def agent(rig, number):
    rng = random.Random(number)
    for task in itertools.count():
        session, text = f"{number}-{task}", "You are a coding agent. " * 400
        for turn in range(rng.randint(3, 9)):
            await asyncio.sleep(rng.uniform(0, 3))
            text += f"{session} reads file {turn}. " * (
                rng.randint(50, 400) if turn else rng.randint(300, 3000)
            )
            body = {
                "model": "coder",
                "messages": [{"role": "user", "content": text}],
                "max_tokens": rng.randint(40, 300),
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            await rig.post("/v1/chat/completions", body, {"x-session-affinity": session})


async def shoot(arguments):
    sim = {"speed": 1, "model": "coder", "answer_tokens": 300, "kv_tokens": 250_000, "log_size": 1}
    rig = Rig(prefills=arguments.endpoints, decodes=arguments.endpoints, sim=sim, probe_interval_s=2)
    async with rig, chromium() as browser:
        agents = [asyncio.create_task(agent(rig, number)) for number in range(arguments.agents)]
        await asyncio.sleep(arguments.seconds - 2)
        await rig.decodes[-1].kill()
        await asyncio.sleep(2)
        page = await browser.new_page(
            viewport={"width": arguments.width, "height": arguments.height}, color_scheme=arguments.scheme
        )
        await page.goto(rig.admin_url)
        await page.wait_for_selector("#requests tbody")
        await page.screenshot(path=arguments.file)
        for each in agents:
            each.cancel()
        await asyncio.wait(agents)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--scheme", choices=("light", "dark"), default="light")
    for flag, default in {"endpoints": 4, "agents": 24, "seconds": 75, "width": 1440, "height": 900}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    uvloop.run(shoot(parser.parse_args()))
