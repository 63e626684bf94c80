"""The table of states, the circuit breaker, and what counts as progress."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from pdproxy.engines.vitals import Vitals, of_rank, read_vitals
from pdproxy.fleet.health import STATES, Breaker, EndpointHealth, ServerHealth, Sign, Signal, State
from pdproxy.fleet.progress import Call, Progress

CAPTURES = Path(__file__).parents[1] / "captures"
CALLER = SimpleNamespace(events_relayed=0)


def on_a_sound_server():
    server = ServerHealth(slow_start=False)
    server.checked(Signal.OK, None, 0)
    return server, EndpointHealth(server)


@pytest.mark.parametrize("state", [each for each in State if each is not State.UP])
def test_each_state_has_a_cause_and_is_ended_by_its_own_sign_alone(state):
    _, health = on_a_sound_server()
    assert health.worsen(state, "why", 1) and not health.worsen(State.SUSPECT, "milder", 2)
    assert (health.describe(3)["problem"], health.describe(3)["since_s"]) == ("why", 2)
    assert not any(health.recover(sign, 3) for sign in Sign if sign is not STATES[state].ended_by)
    assert health.recover(STATES[state].ended_by, 100)
    assert (health.state, health.problem) == (State.UP, None)
    assert [health.weight(now) for now in (100, 105, 110)] == (
        [1] * 3 if state in ("suspect", "paused") else [0.2, 0.5, 1]
    )


def test_the_docs_list_the_states_of_the_table():
    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    assert all(f"| `{state}` |" in page for state in State) and STATES.keys() == set(State)


@pytest.mark.parametrize(
    ("signal", "states"),
    [(Signal.REFUSED, "down"), (Signal.FAILED, "up down"), (Signal.TIMED_OUT, "up up silent")],
)
def test_a_servers_checks_decide_for_its_endpoints(signal, states):
    server, health = on_a_sound_server()
    assert health.weight(0) == 1
    for state in states.split():
        server.checked(signal, "why", 1)
        assert health.overall.state == state
    server.checked(Signal.OK, None, 2)
    assert health.is_healthy and health.weight(2) == 0.2


def test_three_strikes_open_a_breaker_for_longer_each_time_until_its_record_is_wiped():
    breaker = Breaker()
    assert [breaker.failed(0) for _ in range(4)] == [False, False, True, False]
    lengths = [breaker.failed(now) and breaker.open_until - now for now in range(100, 600, 100)]
    assert lengths == [4, 8, 16, 30, 30]
    for _ in range(10):
        breaker.succeeded()
    assert [breaker.failed(700) for _ in range(3)] == [False, False, True] and breaker.open_until == 702


@pytest.mark.parametrize(("share", "opens"), [(0.02, False), (0.5, True)])
def test_rare_failures_do_not_open_a_breaker_and_frequent_ones_do(share, opens):
    draw, breaker = random.Random(1), Breaker()
    assert (
        any(breaker.failed(0) if draw.random() < share else breaker.succeeded() for _ in range(1000)) == opens
    )


def test_a_quick_hang_up_raises_no_doubt_but_a_long_wait_or_several_do():
    def quiet_after(waits):
        progress = Progress()
        for waited_long in waits:
            progress.opened(call := Call(CALLER, 0))
            progress.given_up(call, waited_long=waited_long)
        return progress.quiet_since is not None

    assert [quiet_after(waits) for waits in ([False], [True], [False] * 3)] == [False, True, True]


def test_a_core_that_idles_while_calls_are_open_makes_no_progress():
    progress = Progress()
    assert not progress.counters_moved(Vitals((1,), 0), 0) and progress.idle_since is None
    assert progress.counters_moved(Vitals((2,), 1), 1)
    assert not progress.counters_moved(Vitals((3,), 0), 2) and progress.idle_since == 2


@pytest.mark.parametrize("folder", ["vllm-0.32.0", "sglang-1.0.1"])
def test_real_metrics_have_progress_counters(folder):
    (vitals,) = read_vitals("/metrics", (CAPTURES / folder / "metrics.decode.txt").read_bytes())
    assert vitals.work and not vitals.asleep


def test_ranks_are_read_apart_even_if_their_numbers_do_not_start_at_zero():
    raw = b"""vllm:generation_tokens_total{engine="9",model_name="m"} 7.0
vllm:generation_tokens_total{engine="8",model_name="m"} 5.0
vllm:num_requests_waiting_by_reason{engine="8",reason="capacity"} 3.0
vllm:num_requests_waiting{engine="8",model_name="m"} 3.0
vllm:engine_sleep_state{engine="8",model_name="m",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="9",model_name="m",sleep_state="awake"} 0.0
"""
    readings = read_vitals("/metrics", raw)
    assert [each[:3] for each in readings] == [(("5.0",), 3, False), (("7.0",), 0, True)]
    assert (of_rank(readings, None).asleep, of_rank(readings, 2)) == (False, None)
