"""What routing believes about the size of a cache, against engines that hold more than they report."""

import math
import random
from collections import OrderedDict, defaultdict

import pytest

from tests.routing.rig import Rig, prompt_of, specs, text

PROMPT = 40_000


class Engines:
    """Least-recently-used caches of whole prompts, with a true size that routing is not told."""

    def __init__(self, rig, holds_tokens, reports_hits=True):
        self.rig, self.holds_tokens, self.reports_hits = rig, holds_tokens, reports_hits
        self.caches = defaultdict(OrderedDict)
        self.texts = [text(at, PROMPT) for at in range(40)]
        self.rng = random.Random(1)

    def turn(self, chat, named=True):
        placement = self.rig.place(self.texts[chat], session=str(chat) if named else None)
        cache = self.caches[placement.prefill]
        cached = cache.pop(chat, 0)
        cache[chat] = PROMPT - 16
        while len(cache) * PROMPT > self.holds_tokens:
            cache.popitem(last=False)
        self.rig.now += (PROMPT - cached) / 10_000
        self.rig.scheduler.prefilled(placement, PROMPT, cached if self.reports_hits else None, self.rig.now)
        self.rig.scheduler.finished(placement, self.rig.now)
        self.rig.now += 30
        return cached > 0

    def hits(self, turns, named=True):
        return sum(self.turn(self.rng.randrange(40), named) for _ in range(turns)) / turns


def believed(rig):
    return [each.cache.capacity_tokens for each in rig.scheduler.fleet.computing]


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("reports_hits", [True, False])
def test_sessions_stay_warm_in_a_tier_that_the_engine_does_not_report(named, reports_hits):
    rig = Rig(specs(4, capacity_tokens=100_000))
    engines = Engines(rig, 1_000_000, reports_hits)
    for chat in range(40):
        engines.turn(chat, named)
    assert engines.hits(120, named) == 1


@pytest.mark.parametrize("reported", [None, 100_000, 200_000])
def test_the_real_capacity_is_learned_from_misses(reported):
    rig = Rig(specs(4, capacity_tokens=reported))
    Engines(rig, 200_000).hits(200)
    assert believed(rig) == pytest.approx([200_000] * 4, rel=0.21)


def test_a_learned_capacity_recovers_when_the_cache_turns_out_larger():
    rig = Rig(specs(4, capacity_tokens=100_000))
    engines = Engines(rig, 120_000)
    engines.hits(150)
    assert max(believed(rig)) < math.inf
    engines.holds_tokens = 2_000_000
    engines.hits(200)
    assert engines.hits(100) > 0.95


def test_a_tenant_that_makes_its_own_prompts_miss_does_not_shrink_the_cache_of_another():
    rig = Rig(specs(1, 1, capacity_tokens=100_000))
    calm = [prompt_of(at, 20_000) for at in range(20)]
    sly = [prompt_of(f"sly{at}", 20_000) for at in range(5)]
    for prompt in calm * 2:
        rig.serve(prompt, tenant="calm")
    for prompt in sly * 6:
        rig.finish(rig.place(prompt, tenant="sly"), cached=0)
    assert believed(rig)[0] > 300_000
    rig.now += 600  # Old hits prove nothing, since the cache may really have shrunk.
    for prompt in sly * 6:
        rig.finish(rig.place(prompt, tenant="sly"), cached=0)
    assert believed(rig)[0] < 120_000


def test_a_cache_that_shrinks_for_two_tenants_is_believed_without_waiting_for_their_hits_to_age():
    rig = Rig(specs(1, 1, capacity_tokens=100_000))
    prompts = [(prompt_of(at, 20_000), "ab"[at % 2]) for at in range(20)]
    for prompt, tenant in prompts * 2:
        rig.serve(prompt, tenant=tenant)
    for prompt, tenant in prompts[:6] * 6:
        rig.finish(rig.place(prompt, tenant=tenant), cached=0)
    assert believed(rig)[0] < 140_000
