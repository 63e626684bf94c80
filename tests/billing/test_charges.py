"""One record a request, whatever happens to it."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from pdproxy import config
from pdproxy.billing import money
from pdproxy.billing.records import Charge, Tariff
from pdproxy.billing.settings import Price
from pdsim.engine import expected_prompt_tokens, expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import Rig, until

PRICES = {"sim": {"input": 0.6, "cached_input": "0.10", "output": 3}}
LONG = "A prompt of several blocks. " * 40


class Billed(Rig):
    def __init__(self, folder, *arguments, **settings):
        self.file = folder / "usage.jsonl"
        super().__init__(*arguments, **{"prices": PRICES, "usage_file": self.file} | settings)

    @property
    def records(self):
        """Complete once the proxy has stopped."""
        return [json.loads(line) for line in self.file.read_text().splitlines()]


def tokens(record):
    return record["input_tokens"], record["cached_tokens"], record["output_tokens"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_cached_tokens_cost_less(tmp_path, engine, path):
    async with Billed(tmp_path, engine, disaggregate="always") as rig:
        for stream in (False, True):
            answer = await rig.post(path, body_for(path, LONG, stream=stream), {"x-request-id": "same"})
    assert path not in (CHAT, COMPLETIONS) or not any(event.get("usage") for event in answer.events)
    cold, warm = rig.records
    prompt, cached = expected_prompt_tokens(path, body_for(path, LONG)), rig.prefill.counters["cached_tokens"]
    assert cached > 0
    assert (tokens(cold), tokens(warm)) == ((prompt, 0, 6), (prompt, cached, 6))
    assert Decimal(cold["cost"]) == (prompt * Decimal("0.6") + 18) / 10**6
    assert Decimal(cold["cost"]) - Decimal(warm["cost"]) == cached * Decimal("0.5") / 10**6
    assert not warm["estimated"]
    assert cold["request_id"] == warm["request_id"] and cold["id"] != warm["id"]


@pytest.mark.parametrize("after_tokens", [None, 5], ids=["retry", "resume"])
async def test_a_second_attempt_is_not_charged(tmp_path, after_tokens):
    body = body_for(CHAT, LONG, tokens=20, stream=True)
    async with Billed(tmp_path) as rig:
        rig.decode.inject("reset", after_tokens=after_tokens)
        assert (await rig.post(CHAT, body)).text == expected_text(CHAT, body)
        assert (await rig.report()).retries
    (record,) = rig.records
    assert (tokens(record), record["estimated"]) == ((expected_prompt_tokens(CHAT, body), 0, 20), False)


async def test_slices_are_neither_charged_nor_taken_for_a_cache_hit(tmp_path):
    body = body_for(CHAT, "Words and more words. " * 10_000)
    async with Billed(tmp_path) as rig:
        rig.prefill.inject("refuse", status=400)
        await rig.post(CHAT, body_for(CHAT))  # Only a pool with traffic slices.
        await rig.post(CHAT, body)
        assert (await rig.report()).slices
    assert [tokens(record) for record in rig.records[1:]] == [(expected_prompt_tokens(CHAT, body), 0, 6)]


async def test_choices_share_one_prompt(tmp_path):
    async with Billed(tmp_path, "sglang") as rig:
        await rig.post(CHAT, body_for(CHAT, LONG, n=3, stream=True))
    assert list(map(tokens, rig.records)) == [(expected_prompt_tokens(CHAT, body_for(CHAT, LONG)), 0, 18)]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_that_gave_nothing_is_free(tmp_path, stream):
    async with Billed(tmp_path) as rig:
        rig.decode.inject("refuse", status=500, times=None)
        assert (await rig.post(CHAT, body_for(CHAT, LONG, stream=stream))).status >= 500
        assert (await rig.report()).usage.prompt
    (record,) = rig.records
    assert (tokens(record), record["cost"]) == ((0, 0, 0), "0")


async def test_a_broken_stream_is_charged_for_what_it_gave(tmp_path):
    async with Billed(tmp_path, resume=False) as rig:
        rig.decode.inject("reset", after_tokens=5)
        await rig.post(COMPLETIONS, body_for(COMPLETIONS, LONG, tokens=50, stream=True))
    (record,) = rig.records
    assert (record["outcome"], record["estimated"]) == ("stream_broken", True)
    assert 5 <= record["output_tokens"] <= 6


@pytest.mark.parametrize(("role", "after_tokens"), [("prefill", None), ("decode", None), ("decode", 10)])
async def test_a_client_that_hangs_up_pays_for_what_was_done(tmp_path, role, after_tokens):
    body = body_for(COMPLETIONS, LONG, tokens=50, stream=True)
    async with Billed(tmp_path) as rig:
        hold = getattr(rig, role).inject("hold", after_tokens=after_tokens)
        if after_tokens:
            async with rig.http.post(rig.url + COMPLETIONS, json=body) as response:
                for _ in range(after_tokens):
                    await response.content.readuntil(b"\n\n")
        else:
            request = rig.start(COMPLETIONS, body)
            await hold.reached.wait()
            request.cancel()
        await until(lambda: rig.reports)
    (record,) = rig.records
    prompt = expected_prompt_tokens(COMPLETIONS, body) if role == "decode" else 0
    assert (record["outcome"], record["input_tokens"]) == ("client_closed", prompt)
    assert record["output_tokens"] == pytest.approx(after_tokens or 0, rel=0.3)
    assert record["estimated"] == bool(prompt)


async def test_what_is_refused_at_the_door_or_generates_nothing_has_no_record(tmp_path):
    async with Billed(tmp_path, api_keys="key") as rig:
        key = {"x-api-key": "key"}
        assert (await rig.post(CHAT, body_for(CHAT))).status == 401
        assert (await rig.post(CHAT, b"{", key)).status == 400
        assert (await rig.get("/v1/models", key)).status == 200
        await rig.post("/tokenize", body_for(COMPLETIONS), key)
    assert rig.records == []


async def test_a_made_up_model_is_not_free(tmp_path):
    async with Billed(tmp_path, "sglang") as rig:
        assert (await rig.post(CHAT, body_for(CHAT, model="free"))).status == 200
    assert [(record["model"], Decimal(record["cost"]) > 0) for record in rig.records] == [("sim", True)]


@pytest.mark.parametrize(("prices", "cost"), [({}, None), ({"*": {"input": 0, "output": 1e6}}, "6")])
async def test_a_model_without_a_price_of_its_own(tmp_path, prices, cost):
    async with Billed(tmp_path, prices=prices) as rig:
        await rig.post(CHAT, body_for(CHAT))
    assert rig.records[0]["cost"] == cost


async def test_nothing_runs_unless_it_is_configured():
    async with Rig() as rig:
        await rig.post(CHAT, body_for(CHAT, stream=True, priority=1))
        assert rig.decode.requests[0].body["priority"] == 1
        assert not [each for each in rig.app.observers if "Accounting" in repr(each)]
        async with rig.http.get(rig.admin_url + "/admin/usage") as response:
            assert (response.status, (await response.json())["error"]["code"]) == (404, "billing_off")


def test_costs_are_exact():
    rng = random.Random(1)
    for _ in range(500):
        texts = [f"{rng.randrange(10 ** rng.randint(1, 11))}.{rng.randrange(10**9):09d}" for _ in range(3)]
        tariff = Tariff.of(Price(input=texts[0], cached_input=texts[1], output=texts[2]))
        fresh, cached, output = counts = [rng.randrange(10 ** rng.randint(0, 12)) for _ in range(3)]
        amount = tariff.cost(Charge(fresh + cached, cached, output))
        exact = sum(Fraction(text) * count for text, count in zip(texts, counts, strict=True)) / 10**6
        assert Fraction(money.to_text(amount)) == exact
        assert money.from_text(money.to_text(amount)) == amount


@pytest.mark.parametrize("price", ["$0.60", "0,60", -1, "nan", "1e-12", True])
def test_a_price_that_cannot_be_meant_is_refused(price):
    settings = {"prefill": "http://127.0.0.1:1", "decode": "http://127.0.0.1:2"}
    with pytest.raises(config.ConfigError, match=r"price|greater|finite|decimal places"):
        config.load(settings | {"prices": {"m": {"input": price, "output": 1}}}, None)


async def test_a_reload_changes_the_currency_together_with_the_prices(tmp_path):
    async with Billed(tmp_path) as rig:
        await rig.post(CHAT, body_for(CHAT))
        await rig.app.reload(rig.app.settings.model_copy(update={"currency": "JPY"}))
        await rig.post(CHAT, body_for(CHAT))
    assert [each["currency"] for each in rig.records] == ["USD", "JPY"]
