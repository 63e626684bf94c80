"""A trainer's loop through the split: rollouts, pause, new weights, flush and resume."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.real_engines import install, servers
from tests.real_engines.clients import Client, user
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until
from tests.real_engines.trainers import SkyRl, Slime, call, trained

TRAINERS = {"vllm": SkyRl(), "sglang": Slime()}
OPENING = list(range(1000, 1070))
"""Two whole blocks that every prompt shares, so that a stale cache would show."""
TOLERANCE = 0.01
"""Batches of other sizes round differently. The two sets of weights differ by far more."""


@pytest.fixture(scope="module", params=TRAINERS)
def run(request, tmp_path_factory):
    engine, trainer = request.param, TRAINERS[request.param]
    folders = [install.model(), trained(tmp_path_factory.mktemp("weights"), trainer.python())]
    with servers.running(f"{engine}-trained-prefill", f"{engine}-trained-decode") as pair:
        trainer.score(pair[0], OPENING)  # SGLang's first batch can take longer than a transfer may.
        flags = ("--engine", engine, "--prefill", pair[0].url, "--decode", pair[1].url)
        with serving(*flags, "--disaggregate=always") as proxy:
            yield SimpleNamespace(engine=engine, trainer=trainer, folders=folders, pair=pair, proxy=proxy)
    (folders[1] / "model.safetensors").unlink()


def load(run, step, engines=None):
    """Steps take turns with the two sets of weights."""
    for server in engines or run.pair:
        run.trainer.load(server, run.folders[step % 2], f"step-{step}")


def states(run):
    return [each["state"] for each in run.proxy.endpoints().values()]


def roll_out(run, seed, tokens=8):
    prompt = OPENING + random.Random(seed).choices(range(100, 20_000), k=20)
    return run.trainer.roll_out(run.proxy.url, prompt, tokens, f"rollout-{seed}")


def worst_gap(run, rollouts, version):
    """Between the logprobs that are marked with this version and those of a direct call now."""
    gaps = []
    for rollout in rollouts:
        for span in rollout.spans:
            is_engines_own_mix = span["start"] > 0 and version in run.trainer.unflushed
            if span["version"] == version and span["end"] > span["start"] and not is_engines_own_mix:
                direct = run.trainer.score(run.pair[0], rollout.prompt + rollout.output)
                pairs = list(zip(direct[len(rollout.prompt) - 1 :], rollout.logprobs, strict=True))
                gaps += [abs(one - other) for one, other in pairs[span["start"] : span["end"]]]
    return max(gaps)


def test_every_logprob_is_that_of_the_weights_it_is_marked_with_and_no_request_fails(run):
    trainer, enough, rollouts, seeds = run.trainer, threading.Event(), [], itertools.count()
    steps = range(len(trainer.pauses) + 1)

    def actor():
        while not enough.is_set():
            rollouts.append(roll_out(run, seed := next(seeds)))
            call(f"{run.proxy.url}/finish_session?session_id=rollout-{seed}")

    def finished(step):
        for each in actors:
            if each.done():
                each.result()
        return sum(
            each.finish == "length" and each.spans[0]["version"] == f"step-{step}" for each in rollouts
        )

    load(run, 0)
    with ThreadPoolExecutor(3) as threads:
        actors = [threads.submit(actor) for _ in range(3)]
        try:
            for step in steps:
                if step:
                    for server in run.pair:
                        trainer.pause(server, trainer.pauses[step - 1])
                    load(run, step)
                    for server in run.pair:
                        trainer.resume(server)
                wait_until(lambda step=step: finished(step) >= 3, f"the rollouts of step {step}", 120)
                time.sleep(step)  # So that the pauses meet rollouts in different phases.
        finally:
            enough.set()
            for server in run.pair:
                trainer.resume(server)
        for each in actors:
            each.result()
    gaps = []
    for step in steps:
        load(run, step)
        gaps.append(worst_gap(run, rollouts, f"step-{step}"))
    under_other_weights = worst_gap(run, rollouts, f"step-{steps[-1] - 1}")
    finishes = Counter(each.finish for each in rollouts)
    print(f"{run.engine}: {finishes}, of which {sum(len(each.spans) > 1 for each in rollouts)} span a change")
    print(f"worst gaps {gaps}, under other weights {under_other_weights}; not flushed: {trainer.unflushed}")
    assert max(gaps) < TOLERANCE < under_other_weights / 10
    assert finishes.keys() <= {"length", "abort"}
    assert all(sum(s["end"] - s["start"] for s in each.spans) == len(each.output) for each in rollouts)
    assert run.proxy.metric("pdproxy_ejections_total") == 0
    assert run.proxy.metric("pdproxy_placements_total", 'mode="split"') >= len(rollouts) / 2


def test_a_pause_that_outlasts_the_hang_timeout_holds_open_and_new_requests(run):
    load(run, 10)
    ejections = run.proxy.metric("pdproxy_ejections_total")
    question, mode = [user("Count from one to thirty.")], {"vllm": "keep", "sglang": "in_place"}[run.engine]
    right = Client(run.proxy.url).ask("chat", question, limit=40).text
    with ThreadPoolExecutor(3) as threads:

        def ask(stream):
            return threads.submit(Client(run.proxy.url).ask, "chat", question, stream=stream, limit=40)

        answers = [ask(True), ask(False)]
        wait_until(lambda: not run.proxy.idle(), "the requests to begin")
        time.sleep(0.5)
        for server in run.pair:
            run.trainer.pause(server, mode)
        try:
            wait_until(lambda: states(run) == ["paused"] * 2, "the pause to be seen", 5)
            answers.append(ask(True))
            time.sleep(35)  # Past the KV's lease too.
            assert states(run) == ["paused"] * 2 and not any(each.done() for each in answers)
        finally:
            for server in run.pair:
                run.trainer.resume(server)
        assert [each.result().text for each in answers] == [right] * 3
    assert run.proxy.metric("pdproxy_ejections_total") == ejections


def test_a_trainer_that_aborts_gets_what_there_is(run):
    load(run, 20)
    roll_out(run, 0)  # A cold engine's first step could outlast the wait below.
    with ThreadPoolExecutor(4) as threads:
        rollouts = [threads.submit(roll_out, run, seed, 1500) for seed in range(4)]
        time.sleep(6)
        for server in run.pair:
            run.trainer.abort(server)
        rollouts = [each.result(30) for each in rollouts]
    assert {each.finish for each in rollouts} == {"abort"}
    assert any(each.output for each in rollouts) and worst_gap(run, rollouts, "step-20") < TOLERANCE
    assert states(run) == ["up"] * 2


def test_new_weights_on_decode_alone_are_never_given_prefills_kv(run):
    load(run, 30)
    roll_out(run, 0)
    load(run, 31, run.pair[1:])
    with ThreadPoolExecutor(1) as threads:
        rollout = threads.submit(roll_out, run, 1)  # At once, before a health check can have seen it.
        wait_until(lambda: "step-31" in run.proxy.endpoints()[run.pair[1].url]["version"], "the new version")
        time.sleep(2)  # vLLM's decode serves it alone meanwhile, and SGLang's cannot.
        load(run, 31, run.pair[:1])
        assert worst_gap(run, [rollout.result()], "step-31") < TOLERANCE
