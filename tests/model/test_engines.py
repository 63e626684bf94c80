"""The modelled engines and clients, against figures worked out by hand."""

import random
from collections import OrderedDict
from dataclasses import replace

import pytest

from pdproxy.routing.claims import Role
from pdsim.model.autoscaler import Autoscaler, Behavior
from pdsim.model.cache import PrefixCache
from pdsim.model.fleets import FLEETS
from pdsim.model.runs import Runs
from pdsim.model.scenario import Hardware, Scenario
from pdsim.model.simulation import Simulation, simulate
from pdsim.workloads import BUILT_IN, Request, Turn, Workload
from pdsim.workloads.requests import clip, merged

RANK = Hardware(1024, 20_480, step_s=0, step_per_request_s=0)
DECODE = Hardware(1024, 10**6, step_s=1e-6, step_per_request_s=0, prefix_cache=False)
PAIR = Scenario(
    (RANK,),
    (DECODE,),
    batch_tokens=1024,
    overlap=False,
    page_tokens=64,
    tokenize_tokens_per_s=1e12,
    transfer_tokens_per_s=1e12,
    duration_s=1000,
    warm_up_share=0,
)


def request(text, tokens, output=1, **more):
    return Request(tokens, output, ((text << 20, tokens // 64),), **more)


def fixed(*users, closed=False):
    return Workload("fixed", "", lambda *_: map(iter, users), closed, 1)


def play(scenario, *requests):
    """Each request is (arrival, which text, prompt tokens, and perhaps output tokens)."""
    users = [[Turn(at_s, request(*rest))] for at_s, *rest in requests]
    return simulate(fixed(*users), 1, "round-robin", scenario, 1).flights


def ttfts(scenario, *requests):
    return pytest.approx([flight.ttft_s for flight in play(scenario, *requests)], abs=0.001)


@pytest.mark.parametrize("seed", range(5))
def test_the_cache_of_runs_equals_a_cache_of_single_blocks(seed):
    rng, cache, blocks, prompts = random.Random(seed), PrefixCache(64 * 60), OrderedDict(), [()]
    for number in range(400):
        start = clip(rng.choice(prompts[-12:]), 0, rng.randrange(40))
        runs = merged([*start, (100 * number, rng.randrange(15))])
        prompts.append(runs)
        ids = Request(0, 0, runs).block_ids()
        assert cache.hit_tokens(runs) == 64 * next(
            (at for at, each in enumerate(ids) if each not in blocks), len(ids)
        )
        kept = rng.choice([len(ids), rng.randrange(len(ids) + 1)])
        cache.store(runs, 64 * kept)
        for each in reversed(ids[:kept]):
            blocks[each] = blocks.pop(each, None)
        while len(blocks) > 60:
            blocks.popitem(last=False)


@pytest.mark.parametrize(("engine", "seconds"), [("vllm", 2 + 1), ("sglang", 2)])
def test_a_host_hit_costs_its_load_which_sglang_overlaps_with_computing(engine, seconds):
    tiered = replace(
        PAIR, prefills=(replace(RANK, host_tokens=10**6),), host_tokens_per_s=1024, engine=engine
    )
    *_, again = play(tiered, (0, 1, 2048), (10, 2, 20_480), (50, 1, 3072))
    assert (again.computed_tokens, again.ttft_s) == (1024, pytest.approx(seconds, abs=0.001))


def test_a_load_from_the_store_takes_time_and_gpu_memory_but_not_the_step():
    shared = replace(PAIR, prefills=(RANK,), store_tokens=10**6, store_tokens_per_s=1024)
    warm_up = (0, 1, 10_240), (20, 2, 20_480)
    assert ttfts(shared, *warm_up, (50, 1, 11_264), (51, 3, 1024)) == [10, 20, 10 + 1, 1]
    assert ttfts(shared, *warm_up, (50, 1, 11_264), (51, 3, 10_240)) == [10, 20, 10 + 1, 10 + 10]


def test_ranks_in_lockstep_wait_for_the_busiest():
    wide = replace(PAIR, prefills=(replace(RANK, ranks=2),))
    alone_s, together_s = 0.7 + 0.3 / 2, 0.7 + 0.3 * (1024 + 64) / 2048
    assert ttfts(wide, (0, 1, 2048), (0.1, 2, 64)) == [alone_s + together_s, alone_s + together_s - 0.1]


def test_a_prompt_on_one_decode_rank_stalls_the_others():
    unsplit = replace(PAIR, prefills=(), decodes=(replace(DECODE, step_s=0.01, ranks=2),))
    first, _ = play(unsplit, (0, 1, 64, 1001), (1, 2, 10_240))
    assert first.tpot_s == pytest.approx(0.01 + 8.5 / 1000, rel=0.01)


def test_shortest_first_lets_past_only_what_fits_into_a_step():
    requests = (0, 1, 8192), (0.4, 2, 2048), (0.5, 3, 512)
    assert ttfts(PAIR, *requests) == [8, 9.6, 10]
    assert ttfts(replace(PAIR, shortest_first=True), *requests) == [9, 10.1, 1.5]


def test_the_cap_on_one_prompt_applies_only_beside_others():
    capped = replace(PAIR, prefills=(replace(RANK, step_s=0.1),), long_prefill_tokens=256)
    assert ttfts(capped, (0, 1, 2048)) == [2.2]
    assert ttfts(capped, (0, 1, 2048), (0.1, 2, 256)) == [1.1 + 0.6 + 0.85, 1.1 + 0.6 - 0.1]


def test_a_prompt_waits_for_the_step_that_is_already_fixed():
    requests = (0, 1, 2560), (0.5, 2, 64)
    capped = replace(PAIR, long_prefill_tokens=512)
    assert ttfts(capped, *requests) == [2 + 576 / 1024, 0.5 + 576 / 1024]
    assert ttfts(replace(capped, overlap=True), *requests) == [2 + 576 / 1024, 1.5 + 576 / 1024]


def test_a_hybrid_model_hits_only_where_a_prompt_has_ended_or_branched():
    def computed(scenario):
        return [each.computed_tokens for each in play(scenario, (0, 1, 8192), (20, 1, 4100), (40, 1, 4110))]

    assert computed(PAIR) == [8192, 4, 14]
    assert computed(replace(PAIR, sparse_state=True)) == [8192, 4100, 14]


@pytest.mark.parametrize(("first_tokens", "computed"), [(4096, 2048 + 100), (4097, 100)])
def test_with_drafts_a_page_is_cached_only_if_a_token_follows_it(first_tokens, computed):
    scenario = replace(PAIR, page_tokens=2048, drafts=True)
    assert play(scenario, (0, 1, first_tokens), (20, 1, 4196))[1].computed_tokens == computed


def test_a_token_costs_more_the_later_it_stands():
    scenario = replace(PAIR, prefills=(replace(RANK, doubling_tokens=10_240),))
    assert ttfts(scenario, (0, 1, 10_240)) == [15]


def test_a_request_waits_for_a_place_in_the_decode_batch():
    scenario = replace(PAIR, decodes=(replace(DECODE, step_s=0.01, max_requests=1),))
    assert ttfts(scenario, (0, 1, 1024, 1000), (2, 2, 1024)) == [1.01, 9.01]


def test_the_longest_gap_between_tokens_is_the_step_that_stalled_the_stream():
    unsplit = replace(PAIR, prefills=(), decodes=(replace(DECODE, step_s=0.01),))
    stalled, _, later = play(unsplit, (0, 1, 64, 500), (1, 2, 512), (10, 3, 1024, 10))
    assert (stalled.longest_gap_s, later.longest_gap_s) == pytest.approx((0.51, 0.01))


def test_a_decode_step_grows_with_the_context():
    slow = replace(PAIR, decodes=(replace(DECODE, step_s=0.01, step_per_context_token_s=1e-6),))
    assert play(slow, (0, 1, 10_000, 100))[0].tpot_s == pytest.approx(0.01 + 0.01005)


def test_prompts_queue_for_the_tokenizer_and_sglang_tokenizes_both_legs_at_once():
    slow = replace(PAIR, tokenize_tokens_per_s=256, tokenizers_per_rank=1)
    assert ttfts(slow, (0, 1, 1024), (0, 2, 1024)) == [4 + 1 + 4, 8 + 1 + 4]
    assert ttfts(replace(slow, engine="sglang"), (0, 1, 1024), (0, 2, 1024)) == [4 + 1, 8 + 1]


def test_a_conversation_waits_for_its_sub_agents_which_run_side_by_side():
    helpers = [Turn(5, request(2, 1024))], [Turn(7, request(3, 1024)), Turn(1, request(4, 1024))]
    turns = [Turn(0, request(1, 1024, sub_agents=helpers)), Turn(2, request(5, 1024))]
    flights = simulate(fixed(turns), 1, "round-robin", PAIR, 1).flights
    assert [flight.arrived_at for flight in flights] == pytest.approx([0, 6, 8, 10, 13], abs=0.001)


@pytest.mark.parametrize(("retries", "ttft_s"), [(2, 2 * 30 + 1), (1, float("inf"))])
def test_a_refused_request_is_sent_again_and_counts_as_one_miss(retries, ttft_s):
    simulation = Simulation("round-robin", replace(PAIR, retries=retries, ttft_target_s=100), 1)
    (router,) = simulation.routers
    serve = router.serve
    router.serve = lambda flight: serve(flight) if flight.refusals == 2 else flight.on_refusal(flight, 30)
    summary = simulation.play(fixed([Turn(0, request(1, 1024))], closed=True), 1).summary()
    assert (summary["requests"], summary["attainment"], summary["refused"]) == (1, 0, 1)
    assert summary["ttft_max_s"] == pytest.approx(ttft_s, abs=0.001)


@pytest.mark.parametrize("policy", ["sticky", "dynamo-affinity", "llm-d-agentic"])
def test_the_affine_rivals_keep_sessions_warm_until_their_server_is_lost(policy):
    fleet = replace(FLEETS["tiered"], prefills=FLEETS["tiered"].prefills[:2], duration_s=600)
    steady, hurt = (
        simulate(BUILT_IN["agents"], 20, policy, replace(fleet, lose_prefill_at_s=at_s), 1).summary()
        for at_s in (None, 300)
    )
    assert steady["cache_hits"] > 0.93
    assert 0.8 < hurt["cache_hits"] < steady["cache_hits"]


def test_a_finished_run_is_read_back_unless_an_input_differs(tmp_path):
    path, fleet = tmp_path / "runs.jsonl", Scenario(duration_s=20)
    first = Runs(path).get(BUILT_IN["uniform"], 2, "smg", fleet, 1)
    assert Runs(path).get(BUILT_IN["uniform"], 2, "smg", fleet, 1) == first
    assert Runs(path).get(BUILT_IN["uniform"], 2, "smg", replace(fleet, page_tokens=64), 1) != first
    assert len(path.read_text().splitlines()) == 2


@pytest.mark.parametrize(("start", "first_step"), [(1, 2), (12, 11)])
def test_the_autoscaler_reaches_a_size_that_serves_the_load_in_limited_steps(start, first_step):
    scenario = Scenario(Scenario().prefills[:1] * start, batch_tokens=8192, duration_s=500, warm_up_share=0.7)
    simulation = Simulation("pdproxy", scenario, 1)
    quick = Behavior(0.1, 0.3, 45, 15, 100, 90, 60, 60, most=12, startup_s=30)
    scaler = Autoscaler(simulation, Role.PREFILL, quick)
    assert simulation.play(BUILT_IN["uniform"], 2).summary()["attainment"] > 0.95
    assert scaler.sizes[1][1] == first_step
    assert 2 <= len(simulation.prefills) <= 8
