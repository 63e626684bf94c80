"""Silences share timers, and each keeps its own limit."""

import asyncio
import random
from time import monotonic

from pdproxy.flow.silence import Silence
from pdproxy.flow.writer import BufferWriter
from tests.support.rig import until


def watch(limit_s, later_limit_s, heard, activity=lambda: 0):
    """Notes in `heard` by how much the limit had been passed when that was first noticed."""

    def on_silent():
        heard.setdefault(silence, monotonic() - began - silence.limit_s)
        asyncio.get_running_loop().call_soon(silence.cancel)

    began = monotonic()
    silence = Silence(limit_s, later_limit_s, activity, BufferWriter(), on_silent)
    return silence


async def test_each_is_noticed_and_none_early_or_after_it_is_cancelled():
    rng, heard, never = random.Random(0), {}, {}
    for number in range(1000):
        watch(rng.choice([0.02, 0.03, rng.uniform(0.01, 0.2)]), rng.choice([0.02, 600]), heard)
        watch(0.02, 600, never).cancel()
        watch_long = watch(600, 0.02, never)
        asyncio.get_running_loop().call_later(0.5, watch_long.cancel)
        if number % 50 == 0:
            await asyncio.sleep(0.002)
    await until(lambda: len(heard) == 1000)
    assert min(heard.values()) >= 0 and not never


async def test_a_shorter_limit_holds_from_the_first_activity_on():
    heard, events = {}, []
    silence = watch(600, 0.05, heard, events.__len__)
    await asyncio.sleep(0.1)
    events.append("a token")
    silence.limit_s = 0.05
    await until(lambda: heard)
    assert heard[silence] >= 0.1


async def test_a_callback_that_raises_does_not_silence_the_others():
    heard, errors = {}, []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    for _ in range(20):
        Silence(0.02, 600, lambda: 0, BufferWriter(), lambda: 1 / 0)
        watch(0.02, 600, heard)
    await until(lambda: len(heard) == len(errors) == 20)
