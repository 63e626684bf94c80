"""What happens during the measured window, besides aiperf's load: a drain, or endless flex work."""

import asyncio
import random
from collections import Counter

import aiohttp

from bench.agentx.fleets import Fleet
from bench.agentx.servers import Server
from tests.real_engines.launches import MODEL

_FLEX_WORDS = 8000
_WORDS = ["red", "old", "sea", "map", "light", "stone", "river", "house", "night", "field"]


async def play(fleet: Fleet, servers: list[Server], url: str, admin_url: str, flex: Counter[str]) -> None:
    """It runs until it is cancelled. `flex` counts the flex answers and their prompt tokens."""
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as client:
        if fleet.drains:
            await client.post(f"{admin_url}/admin/drain", json={"url": servers[0].url})
        await asyncio.gather(*(_ask_for_ever(client, url, seed, flex) for seed in range(fleet.flex_workers)))


async def _ask_for_ever(client: aiohttp.ClientSession, url: str, seed: int, flex: Counter[str]) -> None:
    rng = random.Random(seed)
    while True:
        messages = [{"role": "user", "content": " ".join(rng.choices(_WORDS, k=_FLEX_WORDS))}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 16, "service_tier": "flex"}
        async with client.post(f"{url}/v1/chat/completions", json=body) as response:
            answer = await response.json()
        assert answer["service_tier"] == "flex"
        flex.update(answers=1, tokens=answer["usage"]["prompt_tokens"])
