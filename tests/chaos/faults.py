"""What goes wrong in the chaos run. Each method brings a fault about, lets it last, and ends it."""

import asyncio
import itertools
import random
import signal
import time
from functools import partial

from pdsim.engine.faults import SICKNESSES
from tests.chaos import traffic
from tests.replicas.processes import eventually
from tests.sim.legs import CHAT

FAULTS = (
    *("break_streams", "withhold_tokens", "kill_redis", "sick_decode", "drain_replica", "freeze_engine"),
    *("silence_region", "sick_prefill", "freeze_redis", "stopped_core", "kill_replica", "slow_engine"),
    *("kill_engine", "lose_region_engines", "pause_engines", "upgrade_engines", "reload_config"),
)


class Faults:
    """All times are the fleet's own, which pass `site.speed` times as fast as real ones."""

    def __init__(self, chaos):
        self.chaos, self.site, self.main = chaos, chaos.site, chaos.site.main
        self.rng = random.Random(chaos.seed)
        self._numbers = itertools.count()
        self._sicknesses = []
        self.cut_in_calm = set()
        """The ids of the streams that were cut while nothing else was wrong, and so can have no bad luck."""

    async def wait(self, least_s, most_s=None):
        await asyncio.sleep(self.rng.uniform(least_s, most_s or least_s) / self.site.speed)

    # Engines

    async def kill_engine(self, *engines):
        engines = engines or [self.rng.choice(self.main.engines)]
        await asyncio.gather(*(engine.kill() for engine in engines))
        await self.wait(1, 4)
        for engine in engines:
            await engine.restart()
        await self.wait(2)

    async def freeze_engine(self):
        engine = self.rng.choice(self.main.engines)
        engine.freeze()
        await self.wait(8, 20)
        engine.thaw()

    async def sick_decode(self):
        await self._sicken(self.rng.choice(self.main.decodes), self._next_sickness(), 6)

    async def sick_prefill(self):
        await self._sicken(self.rng.choice(self.main.prefills), self._next_sickness(), 6)

    async def stopped_core(self):
        """It lasts past the 15 s within which a hung engine must be out."""
        await self._sicken(self.rng.choice(self.main.engines), self.rng.choice(["stopped", "asleep"]), 20)

    def _next_sickness(self):
        if not self._sicknesses:
            self._sicknesses = [name for name, fault in SICKNESSES.items() if fault]
            self.rng.shuffle(self._sicknesses)
        return self._sicknesses.pop()

    async def _sicken(self, engine, sickness, seconds):
        engine.sicken(sickness)
        await asyncio.gather(self.wait(seconds), self.chaos.more_requests(40))
        self.site.cure(engine)

    async def pause_engines(self):
        """For twice as long as it takes to call an engine hung."""
        engines = self.rng.choice(
            [self.main.engines, self.main.decodes, self.rng.sample(self.main.engines, 2)]
        )
        for engine in engines:
            await engine.dialect.controls.pause("keep")
        await self.wait(20)
        urls, states = {engine.url for engine in engines}, await self.site.states()
        seen = {each["state"] for state in states for each in state["endpoints"] if each["url"] in urls}
        for engine in engines:
            engine.dialect.controls.resume()
        assert seen == {"paused"}, seen

    async def upgrade_engines(self):
        """Half of a role at a time gets another engine version and the other weights."""
        prefills, decodes, version = self.main.prefills, self.main.decodes, f"2.{next(self._numbers)}"
        (weights,) = set(traffic.WEIGHTS) - {prefills[0].settings.weights}
        for engines in (prefills[:2], decodes[:2], prefills[2:], decodes[2:]):
            await asyncio.gather(*(self._restart(each, version=version, weights=weights) for each in engines))
            await self.chaos.more_requests(20)

    async def slow_engine(self):
        engine = self.rng.choice(self.main.prefills)
        engine.settings.speed /= 10
        await self.wait(10)
        self.site.cure(engine)

    async def break_streams(self):
        """Single requests fail or stall, streamed or not, on engines that serve the others well."""
        await self.cut_resumable_streams()
        for _ in range(max(4, self.chaos.clients // 4)):
            kind = self.rng.choice(["reset", "eof", "error", "abort", "stall"])
            path = CHAT if kind == "abort" else None  # SGLang's Messages hides an abort from everybody.
            self.rng.choice(self.main.decodes).inject(kind, path=path, after_tokens=self.rng.randint(0, 7))
            self.rng.choice(self.main.prefills).inject(self.rng.choice(["drop", "reset", "error", "stall"]))
            await self.chaos.more_requests(12)
        for engine in self.main.engines:  # Faults that no request has met would pile up on a later one.
            self.site.cure(engine)

    async def cut_resumable_streams(self):
        """So every run has streams that must be resumed."""
        for asked in traffic.resumable_streams(next(self._numbers)):
            self.cut_in_calm.add(asked.id)
            await self._cut_once(asked)

    async def _cut_once(self, asked):
        """Whichever engine gets it cuts it."""
        cut = {"after_tokens": 5, "containing": asked.id, "streams_only": True}
        faults = [engine.inject("reset", **cut) for engine in self.site.engines]
        reached = [asyncio.ensure_future(fault.reached.wait()) for fault in faults]
        request = self.chaos.send(asked)
        await asyncio.wait([request, *reached], return_when=asyncio.FIRST_COMPLETED)
        for fault, waiting in zip(faults, reached, strict=True):
            fault.containing = "no later request"
            waiting.cancel()
        await request

    async def withhold_tokens(self):
        """A tool parser holds back a long argument for longer than a stream may be silent."""
        asked, seconds = traffic.long_tool_call(next(self._numbers)), 170 / self.site.speed
        for engine in self.site.engines:
            engine.inject("withhold", after_tokens=3, seconds=seconds, containing=asked.id, streams_only=True)
        self.chaos.send(asked)
        await self.wait(4)

    # Redis

    async def kill_redis(self):
        self.main.redis.kill()
        await self.wait(4)
        await asyncio.to_thread(self.main.redis.start)

    async def freeze_redis(self):
        self.main.redis.freeze()
        await self.wait(8)
        self.main.redis.thaw()

    # Regions

    async def silence_region(self):
        self.rng.choice(self.site.regions).balancer.silence()
        await self.wait(4)

    async def lose_region_engines(self):
        await self.kill_engine(*self.site.other.engines)

    # Replicas

    async def reload_config(self):
        """A new target, for which the pool is made anew, and a new key, which each replica must then take."""
        number, settings = next(self._numbers), self.site.settings(self.main)
        settings["ttft_target"] += (number + 1) / 1000
        settings["tenants"]["agents"]["keys"].append(key := f"the-key-of-reload-{number}")
        before = [await _reloads(replica) for replica in self.main.replicas]
        self.site.write_config(self.main, settings)
        for replica, reloads in zip(self.main.replicas, before, strict=True):
            replica.process.send_signal(signal.SIGHUP)
            await eventually(partial(_reloads, replica), reloads + 1)
            await self.chaos.send(traffic.with_key(key, next(self._numbers)), replica)

    async def kill_replica(self):
        await self._replace(self.main.replicas[-1], signal.SIGKILL)

    async def drain_replica(self):
        await self._replace(self.main.replicas[-1], signal.SIGTERM)

    async def _replace(self, replica, signal_number):
        if signal_number == signal.SIGKILL:
            replica.killed_at = time.monotonic()
        replica.process.send_signal(signal_number)
        await self.wait(1)  # A balancer takes a moment to notice.
        self.main.replicas.remove(replica)
        self.site.retired.append(replica)
        await self.site.add_replica(self.main)

    async def rolling_restart(self):
        for replica in list(self.main.replicas):
            await self._replace(replica, signal.SIGTERM)
        for engine in self.main.engines:
            await self._restart(engine)
            assert not await self.site.recovered()

    async def _restart(self, engine, **settings):
        await self._set_draining(engine, True)
        await engine.until(lambda: not engine.open_requests, 60)
        await engine.kill()
        vars(engine.settings).update(settings)
        await engine.restart()
        self.site.note_hits(engine.dialect.gpu)
        await self._set_draining(engine, False)

    async def _set_draining(self, engine, draining):
        async def has_spread():
            states = await self.site.states()
            seen = [each for state in states for each in state["endpoints"] if each["url"] == engine.url]
            return all(
                each["draining"] == draining and not (draining and each["inflight_requests"]) for each in seen
            )

        url, body = self.main.replicas[0].admin_url + "/admin/drain", {"url": engine.url, "drain": draining}
        async with self.site.http.post(url, json=body) as response:
            response.raise_for_status()
        await eventually(has_spread)


async def _reloads(replica):
    return (await replica.state())["config"]["reloads"]
