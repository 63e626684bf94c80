"""Unsplit engines, several models, aliases, adapters and shapes."""

import pytest

from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.support.rig import until

LONG = "The ferry leaves from the north quay. " * 120


def pool_of(pair, **more):
    return {"prefill": [pair[0].url], "decode": [pair[1].url], **more}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_unsplit_engines_get_the_body_as_it_came_in_one_call(site, dialect):
    engine = await site.engine("whole", dialect)
    replica = await site.replica(engine=dialect, unsplit=[engine.url])
    bodies = [
        (path, body_for(path, stream=stream))
        for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
        for stream in (False, True)
    ]
    for path, body in bodies:
        assert (await replica.call("POST", path, body)).text == expected_text(path, body)
    assert [(seen.path, seen.body) for seen in engine.requests] == bodies
    assert replica.endpoints[engine.url]["role"] == "unsplit"
    assert {(report.mode, report.prefill) for report in replica.reports} == {("whole", None)}


async def test_a_prompt_returns_to_the_unsplit_engine_that_holds_it(site):
    engines = [await site.engine("whole") for _ in range(3)]
    replica = await site.replica(unsplit=[engine.url for engine in engines])
    first = [await replica.chat(text=f"{number} {LONG}") for number in range(6)]
    again = [await replica.chat(text=f"{number} {LONG} And then?") for number in range(6)]
    assert [report.decode for report in again] == [report.decode for report in first]
    assert len({report.decode for report in first}) > 1
    assert all(report.usage.cached > 0.9 * report.usage.prompt for report in again)


async def test_each_model_reaches_its_own_pool_under_any_of_its_names(site):
    small, large = await site.pair(model="small"), await site.engine("whole", model="large")
    pools = {"a": pool_of(small), "b": {"unsplit": [large.url]}}
    replica = await site.replica(pools=pools, aliases={"GPT-5": "large", "gone": "absent"})
    assert (await replica.chat(model="small")).pool == "a"
    report = await replica.chat(model="GPT-5")
    assert (report.pool, report.model, large.requests[-1].body["model"]) == ("b", "large", "large")
    assert (await replica.post(model="gone")).status == 404
    listed = (await replica.call("GET", "/v1/models")).json["data"]
    assert sorted(model["id"] for model in listed) == ["GPT-5", "large", "small"]


async def test_a_model_goes_only_to_the_endpoints_that_list_it(site):
    ours, theirs = await site.pair(model="a"), await site.pair(model="b")
    replica = await site.replica(prefill=[ours[0].url, theirs[0].url], decode=[theirs[1].url, ours[1].url])
    for model, pair in (("a", ours), ("b", theirs)) * 3:
        report = await replica.chat(model=model)
        assert [report.prefill, report.decode, report.retries] == [pair[0].url, pair[1].url, []]


async def test_an_adapter_is_served_by_the_engines_that_have_loaded_it(site):
    plain, tuned = await site.engine("whole", "sglang"), await site.engine("whole", "sglang")
    listing = b'{"data":[{"id":"sim"},{"id":"sql","parent":"sim"},{"id":"stray","parent":"other"}]}'
    replica = await site.replica(unsplit=[plain.url, tuned.url], models=["sim"])
    assert (await replica.post(model="sql")).status == 404
    tuned.inject("refuse", path="/v1/models", status=200, body=listing, times=None)
    await until(lambda: list(replica.app.pools.models()) == ["sim", "sql"])
    for number, name in enumerate(["sql", "sim:sql"] * 3):
        report = await replica.chat(model=name, text=str(number))
        assert (report.decode, report.model) == (tuned.url, "sql")


async def test_the_shape_of_a_request_chooses_among_a_models_pools(site):
    engines = {name: await site.engine("whole") for name in ("reading", "writing", "rest")}
    shapes = {
        "reading": {"min_prompt_tokens": 500, "max_output_tokens": 10},
        "writing": {"max_prompt_tokens": 499, "min_output_tokens": 20},
    }
    pools = {name: {"unsplit": [each.url], "shape": shapes.get(name)} for name, each in engines.items()}
    replica = await site.replica(pools=pools)
    assert (await replica.chat(text=LONG, tokens=5)).pool == "reading"
    assert (await replica.chat(tokens=30)).pool == "writing"
    assert (await replica.chat(max_tokens=None)).pool == "writing"
    assert (await replica.chat(text=LONG, tokens=30)).pool == "rest"
    await engines["reading"].kill()
    await replica.using(engines["writing"], engines["rest"])
    assert (await replica.chat(text=LONG, tokens=5)).pool == "rest"
