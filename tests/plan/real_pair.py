"""Fits a profile to one recording of a real vLLM pair, and checks it against another that it has not seen.

python -m tests.plan.real_pair PREFILL_URL DECODE_URL MODEL FOLDER
"""

import asyncio
import random
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from pdproxy.app import App
from pdproxy.observe import logs
from pdproxy.settings import Settings
from pdsim import cli
from pdsim.plan.profiles import read_profile
from tests.support.rig import until

SECONDS = 50
LONGEST = 300
WORDS = ["river", "stone", "light", "house", "green", "water", "small", "north", "paper", "field"]
rng = random.Random()  # Unseeded, or a second run would find its prompts cached.


def words(most):
    return " ".join(rng.choices(WORDS, k=rng.randint(20, most)))


@asynccontextmanager
async def recording(prefill, decode, model, file):
    file.unlink(missing_ok=True)
    settings = Settings(
        prefill=[prefill], decode=[decode], port=0, admin_port=0, record=file, disaggregate="always"
    )
    async with App(settings) as app, aiohttp.ClientSession(f"http://127.0.0.1:{app.port}") as http:

        async def ask(prompt, after_s=0.0):
            await asyncio.sleep(after_s)
            body = {"model": model, "prompt": prompt, "max_tokens": 4, "ignore_eos": True, "stream": True}
            async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
                await response.read()

        await until(lambda: app.clients.ready)
        yield ask


async def one_at_a_time(ask):
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        await ask(words(LONGEST))


async def at_random(ask, tokens_per_s):
    """Enough to keep prefill busy for a third of the time. Half of the prompts extend an earlier one."""
    at_s, prompts = 0.0, []
    async with asyncio.TaskGroup() as requests:
        while (at_s := at_s + rng.expovariate(tokens_per_s / 3 / (LONGEST / 2))) < SECONDS * 1.4:
            earlier = prompts.pop(0) + " " if len(prompts) > 2 and rng.random() < 0.5 else ""
            prompt = earlier + (words(LONGEST // 2) if earlier else words(LONGEST))
            prompts += [] if earlier else [prompt]
            requests.create_task(ask(prompt, at_s))


async def main(prefill, decode, model, folder):
    logs.configure_unbuffered("warning")
    first, second, profile = (Path(folder, name) for name in ("first.jsonl", "second.jsonl", "fitted.yaml"))
    async with recording(prefill, decode, model, first) as ask:
        await one_at_a_time(ask)
    if cli.main(["plan", str(first), "--fit", str(profile), "--gpus", "1"]):
        return 1
    async with recording(prefill, decode, model, second) as ask:
        await at_random(ask, read_profile(profile).prefill_tokens_per_s)
    print("\nOn traffic that the fit has not seen:")
    return cli.main(["plan", str(second), "--check", "--profile", str(profile), "--disaggregate", "always"])


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
