"""The simulated engines' prefill steps and host tier."""

import asyncio

import pytest

from pdsim.engine import SimEngine
from pdsim.engine.cache import Tiers
from pdsim.engine.settings import Settings
from pdsim.engine.steps import Prefill, Steps
from tests.sim.legs import COMPLETIONS, body_for, get, post


async def steps_until_done(prompts, ranks=1, **settings):
    """The engine seconds of each step, and after how many steps each of the (rank, tokens) was done."""
    lengths, done = [], {}

    class Timed(Steps):
        async def _take(self, step_s):
            lengths.append(step_s)

    settings = Settings(prefill_tokens_per_s=1000, prefill_overhead_s=0, **settings)
    steps, cache = Timed(settings, ranks, lambda: None), Tiers(0, 0, 16)
    prefills = [Prefill(cache, [], tokens, use_cache=True) for _, tokens in prompts]
    for prefill in prefills:
        prefill.keep = lambda prefill=prefill: done.setdefault(prefill, len(lengths))
    await asyncio.gather(
        *(steps.compute(each, rank) for each, (rank, _) in zip(prefills, prompts, strict=True))
    )
    return lengths, [done[prefill] for prefill in prefills]


@pytest.mark.parametrize(
    ("settings", "finished_after"),
    [
        ({}, [1, 2]),
        ({"step_tokens": 1000}, [4, 5]),
        ({"step_tokens": 1000, "scheduling": "shortest"}, [5, 1]),
        ({"step_tokens": 1000, "scheduling": "capped", "prompt_step_tokens": 250}, [5, 1]),
    ],
)
async def test_a_short_prompt_behind_a_long_one(settings, finished_after):
    lengths, done = await steps_until_done([(0, 4000), (0, 100)], **settings)
    assert done == finished_after
    assert sum(lengths) == pytest.approx(4.1)


async def test_ranks_in_lockstep_wait_for_the_busiest():
    lengths, done = await steps_until_done([(0, 1000), (1, 10)], ranks=2, step_tokens=1000)
    assert (done, lengths) == ([1, 1], [pytest.approx(0.7 + 0.3 * 0.505)])


async def test_an_aborted_prompt_ends_its_step():
    async with SimEngine(speed=1, prefill_tokens_per_s=1000) as engine:
        long = asyncio.create_task(post(engine, COMPLETIONS, body_for(COMPLETIONS, "x" * 400_000)))
        await engine.until(lambda: engine.open_requests)
        long.cancel()
        async with asyncio.timeout(30):  # The step would have lasted 100 s.
            assert (await post(engine, COMPLETIONS, body_for(COMPLETIONS, tokens=1))).status == 200


@pytest.mark.parametrize("reports_tiers", [True, False])
async def test_the_host_tier_keeps_what_the_gpu_evicts(reports_tiers):
    async with SimEngine(kv_tokens=32, host_kv_tokens=64, reports_tiers=reports_tiers) as engine:

        async def cached(letter):
            answer = await post(engine, COMPLETIONS, body_for(COMPLETIONS, letter * 33 * 4))
            return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [await cached(letter) for letter in "abacb"] == [0, 0, 32, 0, 0]
        assert engine.counters["host_tokens"] == 32
        assert (b'source="external_kv_transfer"} 32' in (await get(engine, "/metrics")).raw) == reports_tiers
