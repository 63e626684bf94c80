"""Cold conversations wait while the caches are full of live ones."""

import pytest

from pdproxy.routing.claims import ADMISSION_QUEUE, Role, Waiting
from pdproxy.routing.overview import beliefs
from pdproxy.routing.saturation import saturation
from pdproxy.routing.scheduler import Start
from tests.routing.rig import SchedulerRig, specs

SIZE = 50_000


class Pool(SchedulerRig):
    """Each endpoint has room for four conversations. The live ones take a turn every 20 s."""

    def __init__(self, conversations=8, **settings):
        super().__init__(specs(2), cache_tokens=4 * SIZE + 10_000, **settings)
        self.live, self.started, self.refused = list(range(conversations)), [], []
        self.play(200)
        self.started.clear()

    def play(self, seconds):
        end = self.now + seconds
        while self.now < end:
            for conversation in self.live:
                self.submit_tokens(conversation, SIZE)
                self.serve_all(self.run())
            self.serve_all(self.run_until(self.now + 20))

    def serve_all(self, commands):
        while commands:
            for command in commands:
                if not isinstance(command, Start):
                    self.refused.append(command)
                    continue
                placement = command.placement
                self.started.append(placement)
                self.scheduler.prefilled(placement, SIZE, placement.expected_cached, self.now)
                self.scheduler.finished(placement, self.now)
            commands = self.run()

    def arrive(self, conversation, tokens=SIZE, **fields):
        job = self.submit_tokens(conversation, tokens, **fields)
        self.serve_all(self.run())
        return job

    def cold_starts(self):
        return [each.job for each in self.started if each.expected_cached < SIZE / 2]


def test_below_the_limit_nobody_waits():
    pool = Pool(conversations=7)
    assert [pool.arrive("new")] == pool.cold_starts()
    assert beliefs(pool.router, pool.now)["conversations_held_total"] == 0


def test_new_conversations_wait_in_order_and_the_live_ones_stay_warm():
    pool = Pool()
    first, second = pool.arrive("first"), pool.arrive("second")
    pool.play(100)
    assert pool.cold_starts() == []
    assert len(pool.started) == 5 * 8
    seen = beliefs(pool.router, pool.now)
    assert (seen["waiting_conversations"], seen["waiting_conversation_tokens"]) == (2, 2 * SIZE)
    assert saturation(pool.router, pool.now)[Role.PREFILL] == pytest.approx(1 + 100 / 420)
    pool.live.remove(0)
    pool.play(40)
    assert pool.cold_starts() == [first]
    pool.play(40)
    assert pool.cold_starts() == [first, second]
    assert saturation(pool.router, pool.now)[Role.PREFILL] < 1


def test_a_short_request_never_waits_and_a_higher_priority_goes_first():
    pool = Pool()
    pool.arrive("ordinary")
    urgent, short = pool.arrive("urgent", priority=1), pool.arrive("short", tokens=2000)
    pool.live.remove(0)
    pool.play(40)
    assert pool.cold_starts() == [short, urgent]


def test_it_can_be_turned_off():
    pool = Pool(admission=False)
    assert [pool.arrive("new")] == pool.cold_starts()


def test_a_refused_conversation_keeps_its_place():
    pool = Pool(admission_wait_s=50)
    pool.arrive("early")
    pool.play(40)
    pool.arrive("later")
    pool.play(20)
    (refusal,) = pool.refused
    assert (refusal.code, refusal.for_cache_room) == ("wait_too_long", True)
    again = pool.arrive("early")
    pool.live.remove(0)
    pool.play(20)
    assert pool.cold_starts() == [again]


def test_nobody_waits_ten_minutes_even_if_no_room_ever_comes():
    pool = Pool()
    began = pool.now
    pool.arrive("patient")
    while not pool.cold_starts():
        pool.play(20)
        if pool.refused:
            pool.refused.clear()
            pool.arrive("patient")
        assert pool.now - began < 540
    assert pool.now - began > 240


def test_a_conversation_that_has_waited_longer_in_another_replica_goes_first():
    pool = Pool(conversations=7)
    pool.mirror.waiting_elsewhere[ADMISSION_QUEUE] = Waiting(1, SIZE, -100.0)
    job = pool.arrive("ours")
    pool.play(20)
    assert pool.cold_starts() == []
    assert beliefs(pool.router, pool.now)["waiting_conversations"] == 2
    del pool.mirror.waiting_elsewhere[ADMISSION_QUEUE]
    pool.play(20)
    assert pool.cold_starts() == [job]


def test_the_conversations_of_a_lost_endpoint_do_not_evict_the_others():
    pool = Pool()
    pool.scheduler.set_endpoints([each for each in specs(2) if each.name != "p2"], pool.now)
    pool.play(20)
    assert (len(pool.started), pool.cold_starts(), len(pool.router.admission)) == (4, [], 4)


def test_traffic_that_never_returns_is_not_held():
    pool = Pool(conversations=0)
    for at in range(60):
        pool.now += 1
        pool.arrive(at)
    assert len(pool.started) == 60
