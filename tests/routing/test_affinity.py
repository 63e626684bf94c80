"""Failures of cache-aware routing that other routers have had in the field."""

from collections import Counter

import pytest

from pdproxy.routing.mirror import Mirror
from tests.routing.rig import Rig, specs, text

SYSTEM = text("system", 2000)


@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("overlapping", [False, True])
def test_chats_that_share_a_system_prompt_return_and_spread(sessions, overlapping):
    rig, homes, returns = Rig(specs(4)), {}, 0
    for turn in range(5):
        for first in range(0, 40, 4 if overlapping else 1):
            jobs = {}
            for chat in range(first, first + (4 if overlapping else 1)):
                prompt = SYSTEM + b"".join(text(f"{chat}/{at}", 1500) for at in range(turn + 1))
                jobs[rig.submit(prompt, session=str(chat) if sessions else None)] = chat
            while placements := rig.placed():
                for placement in placements:
                    returns += homes.get(jobs[placement.job]) == placement.prefill
                    homes[jobs[placement.job]] = rig.finish(placement).prefill
    assert returns >= 0.9 * 160
    assert max(Counter(homes.values()).values()) <= 20


def test_load_is_judged_at_the_preferred_endpoint():
    rig = Rig(specs(3))
    on_p1, on_p2 = text(1, 3000), text(2, 3000)
    rig.serve(on_p1, avoid=rig.on("p1"))
    rig.serve(on_p2, avoid=rig.on("p2"))
    for at in range(1000):
        rig.submit(text(f"held {at}", 100), avoid=rig.on("p1"))
    rig.placed()
    assert rig.place(on_p2 + text(3, 100)).prefill == "p2"
    assert rig.place(text(4, 3000)).prefill != "p1"
    burst = {rig.submit(on_p1 + text(f"burst {at}", 100)) for at in range(50)}
    spilled = []
    while placements := [each for each in rig.placed() if each.job in burst and each.prefill != "p1"]:
        spilled += map(rig.finish, placements)
    assert len(spilled) > 25


def test_the_index_and_the_pins_stay_bounded_and_keep_what_is_hot():
    mirror = Mirror(max_pins=100)
    mirror.index.max_bytes = 100_000
    rig, hot = Rig(specs(8), mirror), text("hot", 4000)
    home = rig.serve(hot).prefill
    for at in range(1000):
        rig.serve(text(at, 300), session=str(at))
        if at % 10 == 0:
            assert rig.serve(hot).prefill == home
    assert mirror.index.size_bytes <= 100_000
    assert len(mirror.index) <= 100
    assert len(mirror.pins) == 100


def test_a_restarted_endpoint_is_not_credited_with_its_old_cache():
    rig, prompt = Rig(), text(1, 8000)
    rig.serve(prompt, avoid=rig.on("p1"))
    rig.serve(prompt[:16_000], avoid=rig.on("p2"))
    assert rig.serve(prompt).prefill == "p1"
    rig.scheduler.restarted("p1")
    assert rig.serve(prompt).prefill == "p2"


@pytest.mark.parametrize("policy", ["kv_aware", "least_tokens"])
def test_a_session_stays_until_its_target_is_at_risk_or_its_endpoint_is_gone(policy):
    rig = Rig(prefill_policy=policy)
    first = rig.serve(text(1, 500), session="s", avoid=rig.on("p1"))
    small = rig.place(text(2, 3000), avoid=rig.on("p1"))
    again = rig.serve(text(3, 500), session="s")
    assert (again.prefill, again.decode, again.reason) == ("p1", first.decode, "session")
    rig.finish(small)
    big = rig.place(text(4, 100_000), avoid=rig.on("p1"))
    assert rig.serve(text(5, 500), session="s").prefill == "p2"
    rig.finish(big)
    assert rig.serve(text(6, 500), session="s").prefill == "p2"
    rig.scheduler.set_endpoints(specs(1), rig.now)
    assert rig.serve(text(7, 500), session="s").prefill == "p1"


def test_a_shared_store_lets_a_warm_prompt_go_where_the_queue_is_short():
    for shared_store, expected in ((False, {"p1"}), (True, {"p2"})):
        rig, prompt = Rig(shared_store=shared_store), text(1, 20_000)
        rig.serve(prompt, avoid=rig.on("p1"))
        rig.place(text(2, 10_000), avoid=rig.on("p1"))
        assert {rig.place(prompt).prefill} == expected
