"""Takes a picture of the status page, with two replicas and simulated engines under agents' traffic."""

import argparse
import asyncio
import itertools
import logging
import random
from unittest.mock import patch

import structlog
import uvloop

from tests.fleet.site import Site
from tests.observe.browser import chromium
from tests.observe.traffic import CHAT, chat
from tests.support.redis import RedisServer


async def agent(replicas, number):
    rng = random.Random(number)
    for task in itertools.count():
        session, text = f"{number}-{task}", "You are a coding agent. " * 400
        for turn in range(rng.randint(3, 9)):
            await asyncio.sleep(rng.uniform(0, 3))
            lines = rng.randint(50, 400) if turn else rng.randint(300, 3000)
            text += f"{session} reads file {turn}. " * lines
            body = chat(text, model="coder", max_tokens=rng.randint(40, 300))
            await rng.choice(replicas).call("POST", CHAT, body, {"x-session-affinity": session})


async def shoot(arguments):
    sim = {"speed": 1, "model": "coder", "answer_tokens": 300, "kv_tokens": 250_000, "log_size": 1}
    async with Site() as site, chromium() as browser:
        redis = site.enter_context(RedisServer())
        site.enter_context(patch("socket.gethostname", lambda: "gateway"))
        engines = {
            role: [await site.engine(role, **sim) for _ in range(arguments.endpoints)]
            for role in ("prefill", "decode")
        }
        urls = {role: [each.url for each in members] for role, members in engines.items()}
        replicas = [await site.replica(**urls, redis_url=redis.url, probe_interval_s=2) for _ in range(2)]
        agents = [asyncio.ensure_future(agent(replicas, number)) for number in range(arguments.agents)]
        await asyncio.sleep(arguments.seconds - 4)
        await engines["decode"][-1].kill()
        await asyncio.sleep(4)
        page = await browser.new_page(
            viewport={"width": arguments.width, "height": arguments.height}, color_scheme=arguments.scheme
        )
        await page.goto(f"http://127.0.0.1:{replicas[0].app.admin_port}")
        retried = page.locator("#requests tr:has(.prose .warn:not(:empty)) .opener")
        await page.wait_for_selector("#requests tbody")
        if await retried.count():
            await retried.first.click()
            await page.evaluate("scrollTo(0, 0)")
        await page.screenshot(path=arguments.file)
        for each in agents:
            each.cancel()
        await asyncio.wait(agents)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--scheme", choices=("light", "dark"), default="light")
    for flag, default in {"endpoints": 4, "agents": 24, "seconds": 75, "width": 1440, "height": 1100}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    uvloop.run(shoot(parser.parse_args()))
