"""The fleet, the config or the models change while a request waits."""

import asyncio
from time import monotonic

from pdproxy.flow.history import WARM_S
from tests.fleet.test_regions import LONG, homed
from tests.fleet.world import World
from tests.sim.legs import CHAT
from tests.support.rig import until


def dispatcher_of(replica, pool="default"):
    return replica.app.pools.flows[pool].dispatcher


async def waiting(dispatcher, request):
    """The request's task, once it waits in a queue that does not move, and a function that lets it move."""
    dispatcher.scheduler.commands = lambda now: []
    task, before = asyncio.create_task(request), len(dispatcher._waiters)
    await until(lambda: len(dispatcher._waiters) > before)

    def go_on():
        del dispatcher.scheduler.commands
        dispatcher._run()

    return task, go_on


def of_sglang(engine, **more):
    return {"url": engine.url, "bootstrap_port": engine.bootstrap_port or None, **more}


async def test_a_waiting_request_moves_to_the_pool_that_a_reload_has_made_and_keeps_its_age(site):
    old, new = await site.pair(), await site.pair()
    replica = await site.replica(prefill=[old[0].url], decode=[old[1].url])
    request, _ = await waiting(dispatcher_of(replica), replica.chat())
    (before,) = dispatcher_of(replica)._waiters
    await replica.reload(prefill=[new[0].url], decode=[new[1].url], ttft_target=7)
    scheduler, jobs = dispatcher_of(replica).scheduler, []
    submit, scheduler.submit = scheduler.submit, lambda job, *more: (jobs.append(job), submit(job, *more))
    report = await asyncio.wait_for(request, 10)
    assert (report.decode, report.retries) == (new[1].url, [])
    assert jobs[0].arrived_at == before.arrived_at and jobs[0].queued_s > 0


async def test_a_waiting_request_stays_in_a_removed_pool_if_no_other_has_its_model(site):
    engines = {name: await site.engine("whole", model=name) for name in ("sim", "other")}
    pools = {name: {"unsplit": [engine.url]} for name, engine in engines.items()}
    replica = await site.replica(pools=pools)
    await replica.using(*engines.values())
    request, go_on = await waiting(dispatcher_of(replica, "sim"), replica.chat())
    await replica.reload(pools={"other": pools["other"]})
    go_on()
    assert (await request).pool == "sim"


async def test_a_retry_does_not_move_to_a_successor_that_has_been_removed_since(site):
    engines = {name: await site.engine("whole", model=name) for name in ("sim", "other")}
    pools = {name: {"unsplit": [engine.url]} for name, engine in engines.items()}
    replica = await site.replica(pools=pools)
    await replica.using(*engines.values())
    hold = engines["sim"].inject("hold")
    request = asyncio.create_task(replica.chat())
    await hold.reached.wait()
    await replica.reload(pools=pools, ttft_target=7)
    await replica.reload(pools={"other": pools["other"]}, ttft_target=7)
    await engines["sim"].restart()
    assert (await request).pool == "sim"


async def test_requests_that_wait_in_their_home_region_stay_there_through_a_reload(site):
    world = await World.start(site)
    session, (home, *_) = await homed(world, "eu")
    replica = world[home]
    requests = [(await waiting(dispatcher_of(replica), replica.chat(session)))[0] for _ in range(3)]
    for job in dispatcher_of(replica)._waiters:
        job.arrived_at -= 60
    await replica.reload(**world.settings(home), ttft_target=7)
    dispatcher_of(replica).scheduler.commands = lambda now: []
    await until(lambda: len(dispatcher_of(replica)._waiters) == 3, timeout_s=5)
    del dispatcher_of(replica).scheduler.commands
    dispatcher_of(replica)._run()
    assert [each.to_region for each in await asyncio.gather(*requests)] == [""] * 3


async def test_a_stream_that_outlasts_its_pool_can_be_resumed_on_an_endpoint_added_since(site):
    (prefill, first), others = await site.pair(), [await site.engine("decode") for _ in range(2)]
    settings = {"prefill": [prefill.url], "decode": [first.url, others[0].url]}
    replica = await site.replica(**settings)
    await replica.admin("POST", "/admin/drain", {"url": others[0].url})
    hold = first.inject("hold", after_tokens=2)
    request = asyncio.create_task(replica.chat(stream=True, temperature=0))
    await hold.reached.wait()
    await replica.reload(**settings, ttft_target=7)
    await replica.admin("POST", "/admin/endpoints", {"url": others[1].url, "role": "decode"})
    await first.kill()
    assert (await request).decode == others[1].url


async def test_a_replaced_pool_does_not_blind_the_new_one_to_a_new_endpoint(site):
    (prefill, decode), added = await site.pair(), await site.engine("decode")
    replica = await site.replica(prefill=[prefill.url], decode=[decode.url])
    old, finish = dispatcher_of(replica), await replica.held_stream(decode)
    await replica.reload(prefill=[prefill.url], decode=[decode.url, added.url], ttft_target=7)
    old.scheduler.fleet.prune(monotonic())
    await finish()
    await replica.admin("POST", "/admin/drain", {"url": decode.url})
    finish = await replica.held_stream(added)
    assert dispatcher_of(replica).scheduler.fleet.endpoints[added.url].load.requests == 1
    await finish()


async def test_a_waiting_request_moves_to_its_models_other_pool_when_its_own_is_lost(site):
    pairs = {name: await site.pair() for name in "ab"}
    pools = {name: {"prefill": [one.url], "decode": [other.url]} for name, (one, other) in pairs.items()}
    pools["a"]["shape"] = {"max_prompt_tokens": 1000}
    replica = await site.replica(pools=pools, outage_wait_s=0)
    await replica.using(*pairs["a"], *pairs["b"])
    request, _ = await waiting(dispatcher_of(replica, "a"), replica.chat())
    (before,) = dispatcher_of(replica, "a")._waiters
    drain = replica.admin("POST", "/admin/drain", {"url": pairs["a"][1].url})
    _, go_on = await waiting(dispatcher_of(replica, "b"), drain)
    assert [job.arrived_at for job in dispatcher_of(replica, "b")._waiters] == [before.arrived_at]
    go_on()
    assert (await request).pool == "b"


async def test_several_choices_leave_a_group_that_is_lost_before_any_output(site):
    groups = {name: await site.pair("sglang") for name in ("stable", "canary")}
    roles = {
        role: [of_sglang(pair[at], group=name) for name, pair in groups.items()]
        for at, role in enumerate(("prefill", "decode"))
    }
    shares = {"stable": 0, "canary": 100}
    replica = await site.replica(engine="sglang", outage_wait_s=0, groups=shares, **roles)
    await replica.using(*groups["stable"], *groups["canary"])
    hold = groups["canary"][1].inject("hold", times=None)
    request = asyncio.create_task(replica.post(n=2))
    await hold.reached.wait()
    await groups["canary"][1].kill()
    answer = await request
    assert (answer.status, answer.json["usage"]["completion_tokens"]) == (200, 12)


async def test_a_request_gets_the_adapter_that_engines_list_only_while_it_waits(site):
    prefill, decode = await site.pair("sglang")
    replica = await site.replica(ready=False, engine="sglang", start_empty=True)
    request = asyncio.create_task(replica.post(model="sql"))
    await until(lambda: dispatcher_of(replica)._waiters)
    for engine in (prefill, decode):
        engine.adapters.append("sql")
        await replica.admin("POST", "/admin/endpoints", of_sglang(engine, role=engine.role))
    assert (await request).status == 200
    assert decode.requests[-1].body["model"] == "sim:sql"


async def test_a_request_that_came_before_any_model_was_listed_has_one_for_its_bill(site):
    engine = await site.engine("whole")
    replica = await site.replica(ready=False, engine="unsplit", start_empty=True)
    request = asyncio.create_task(replica.call("POST", "/v1/embeddings", {"model": "sim", "input": "Hi"}))
    await until(lambda: replica.app.clients.drain.open)
    await replica.admin("POST", "/admin/endpoints", {"url": engine.url})
    assert (await request).status == 200
    await until(lambda: replica.reports)
    assert replica.reports[0].base_model == "sim"


async def test_a_request_whose_adapter_leaves_while_it_waits_is_told_to_come_back(site):
    holders, others = await site.pair(), await site.pair()
    for engine in holders:
        engine.adapters.append("sql")
    replica = await site.replica(prefill=[holders[0].url], decode=[holders[1].url], outage_wait_s=0.3)
    await replica.reload(prefill=[holders[0].url, others[0].url], decode=[holders[1].url, others[1].url])
    await replica.using(*holders, *others)
    request, go_on = await waiting(dispatcher_of(replica), replica.post(model="sql"))
    await replica.reload(prefill=[others[0].url], decode=[others[1].url], outage_wait_s=0.3)
    go_on()
    assert (await request).status == 503
    assert not others[1].requests


async def test_a_long_wait_does_not_shorten_the_time_for_which_a_prompt_counts_as_cached(site):
    replica = await site.replica(unsplit=[(await site.engine("whole")).url])
    request, go_on = await waiting(dispatcher_of(replica), replica.chat(text=LONG))
    (context,) = replica.app.clients.drain.open.values()
    waited_until = monotonic()
    go_on()
    await request
    assert replica.app.pools.history.expected_hit(context.progress.prompt, waited_until + WARM_S).tokens


async def test_a_flex_requests_wait_in_another_region_does_not_use_up_its_time_here(site):
    world = await World.start(site, lambda name: {"request_timeout_s": 1.5})
    session, (home, entry, _) = await homed(world, "eu")
    asking = world[entry].post({"x-session-id": session}, service_tier="flex")
    request, _ = await waiting(dispatcher_of(world[home]), asking)
    (context,) = world[entry].app.clients.drain.open.values()
    context.deadlines.arrived_at -= 60
    world.engines[entry][1].inject("delay", seconds=0.05, path=CHAT)
    await world[home].admin("POST", "/admin/drain", {"url": world.engines[home][1].url})
    assert (await request).status == 200
