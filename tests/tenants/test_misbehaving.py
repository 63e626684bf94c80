"""One tenant misbehaves in random ways, and another's answers, bills, limits and failures stay the same."""

import asyncio
import json
import random
from contextlib import suppress

import aiohttp
import pytest

from pdproxy.flow import retry
from tests.billing.test_charges import Billed
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.tenants.test_auth import bearing, tenants
from tests.tenants.test_isolation import with_image
from tests.tenants.test_models import load_adapters

TURNS = 12
MEMORY_BYTES = 1_000_000
TENANTS = tenants(
    good={"requests_per_minute": TURNS, "tokens_per_minute": 40_000, "max_concurrent_requests": 1},
    bad={"models": ["sim*"]},
)
BAD = bearing("bad")


def script(seed):
    """The good tenant's requests, as (path, body, whether an engine fails it once)."""
    rng, texts = random.Random(seed), {}
    for turn in range(TURNS):
        path = rng.choice([CHAT, COMPLETIONS, RESPONSES, MESSAGES])
        texts[path] = texts.get(path, "") + f"Secret {seed}.{turn}. " * rng.randint(20, 100)
        yield path, body_for(path, texts[path], stream=rng.random() < 0.5, user="good"), turn % 3 == 2


class Mischief:
    """Each public method is one way to misbehave. It knows the good tenant's prompts, and its last id."""

    def __init__(self, rig, seed):
        self._rig, self._rng, self._guesses = rig, random.Random(seed), list(script(seed))
        self._ways = [way for name in dir(self) if name[0] != "_" and (way := getattr(self, name))]
        self._held = []

    async def __call__(self):
        await asyncio.gather(*(way() for way in self._rng.sample(self._ways, 4)))

    async def _post(self, body, path=CHAT, headers=None):
        with suppress(aiohttp.ClientError):  # A refusal can come while the body is still being sent.
            return await self._rig.post(path, body, BAD | (headers or {}))

    async def _hold(self, body):
        self._held.append(asyncio.create_task(self._post(body)))
        await asyncio.wait(self._held[-1:], timeout=0.01)

    async def _leave(self):
        for task in self._held:
            task.cancel()
        await asyncio.gather(*self._held, return_exceptions=True)

    async def guess_prompts(self):
        for path, body, _ in self._rng.sample(self._guesses, 3):
            await self._post(body | {"user": "bad"}, path, {"x-session-id": path})

    async def truncate_a_huge_prompt(self):
        await self._post(body_for(CHAT, "word " * 60_000, truncate_prompt_tokens=100))

    async def pad_a_prompt(self):
        raw = json.dumps(body_for(CHAT, "word " * 2000)).replace("[{", "[" + " " * 60_000 + "{")
        await self._post(raw.encode())

    async def get_refused_by_every_decode(self):
        await asyncio.gather(*(self._post(body_for(CHAT, "Refuse me.")) for _ in range(8)))

    async def fail_on_every_decode(self):
        await asyncio.gather(*(self._post(body_for(CHAT, "Fail me.")) for _ in range(3)))

    async def fill_the_memory(self):
        for size_bytes in (400_000, 400_000, 150_000, 40_000, 8_000):
            await self._hold(with_image(size_bytes) | {"user": "Hold me."})

    async def hang_up(self):
        await self._hold(body_for(CHAT, "Hold me.", stream=True))
        self._held[-1].cancel()

    async def send_nonsense(self):
        await self._post(self._rng.randbytes(100))
        await self._post(body_for(COMPLETIONS, ["a"] * 50_000), COMPLETIONS)
        await self._post(body_for(RESPONSES, previous_response_id="\ud83d"), RESPONSES)

    async def ask_for_anothers_adapter(self):
        answer = await self._post(body_for(CHAT, model="sim:private"))
        assert answer.status in (404, 503)


async def what_the_good_tenant_gets(folder, seed, *, alone):
    folder.mkdir()
    settings = {"tenants": TENANTS, "store_responses": True, "max_buffered_bytes": MEMORY_BYTES}
    async with Billed(folder, "vllm", 1, 2, disaggregate="always", probe_interval_s=0.02, **settings) as rig:
        await load_adapters(rig, "private")
        for decode in rig.decodes:
            decode.inject("refuse", status=400, times=None, containing="Refuse me.")
            decode.inject("refuse", status=500, times=None, containing="Fail me.")
            decode.inject("hold", times=None, containing="Hold me.")
        mischief, answers = Mischief(rig, seed), []
        for path, body, fails in script(seed):
            if fails:
                rig.prefill.inject("refuse", status=500, containing='"good"')
            asking = rig.post(path, body, bearing("good") | {"x-session-id": path})
            answer, *_ = await asyncio.gather(asking, *([] if alone else [mischief()]))
            answers.append((answer.status, answer.status == 200 and answer.text))
        await mischief._leave()
        assert not rig.pool.monitor.ejections
        async with rig.http.get(rig.admin_url + "/admin/activity") as activity:
            assert activity.status == 200
    assert alone or len({each.outcome for each in rig.reports if each.tenant == "bad"}) >= 6
    reports = [each for each in rig.reports if each.tenant == "good"]
    return {
        "answers": answers,
        "bills": [(each["cached_tokens"], each["cost"]) for each in rig.records if each["tenant"] == "good"],
        "reserved against its limit": [each.prompt and each.prompt.tokens for each in reports],
        "failures": [(each.outcome, each.retries) for each in reports],
    }


@pytest.mark.parametrize("seed", range(3))
async def test_a_tenant_gets_what_it_got_alone(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(retry, "_BUDGET_LIMIT", 5.0)
    alone = await what_the_good_tenant_gets(tmp_path / "alone", seed, alone=True)
    assert {status for status, _ in alone["answers"]} == {200}
    assert any(cached for cached, _ in alone["bills"]) and any(retries for _, retries in alone["failures"])
    assert await what_the_good_tenant_gets(tmp_path / "together", seed, alone=False) == alone
