"""Models of other routers' policies, from their source or help text.

Each is at full strength: it runs as one process, sees every cache perfectly, and knows when a session ends.
"""

import math
import random
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xxhash import xxh3_64_intdigest

from pdsim.model.engine import Engine, Server, Stream
from pdsim.model.flight import Flight
from pdsim.model.legs import send_split, send_whole
from pdsim.model.prefill import Tiers
from pdsim.model.scenario import Scenario

_RING_POINTS = 160
_HOST_HIT_WORTH = 0.75
"""What Dynamo counts a token in host memory as, against one on the GPU."""
_WARM_SHARE = 0.8
_MOST_BEHIND_S = 18.0


@dataclass(slots=True, eq=False)
class Seen:
    """An endpoint, and what the router has sent it that is still in flight."""

    engine: Engine
    requests: int = 0
    tokens: int = 0
    uncached: int = 0
    sessions: int = 0

    def hit(self, flight: Flight) -> int:
        return self.engine.tiers.hit_tokens(flight.runs)

    def weighted_hit(self, flight: Flight) -> float:
        on_gpu = self.engine.tiers.gpu.hit_tokens(flight.runs)
        return on_gpu + _HOST_HIT_WORTH * max(0, self.hit(flight) - on_gpu)

    def add(self, requests: int, tokens: int, uncached: int) -> None:
        self.requests += requests
        self.tokens += tokens
        self.uncached += uncached


class Side:
    """The endpoints of one role, and every rival's way of choosing among them."""

    def __init__(self, rng: random.Random) -> None:
        self.all: list[Seen] = []
        self._rng = rng
        self._turn = 0
        self._ring: list[tuple[int, int]] = []
        self._pins: dict[str, Seen] = {}

    def set_endpoints(self, engines: Sequence[Engine]) -> None:
        known = {each.engine: each for each in self.all}
        self.all = [known.get(engine) or Seen(engine) for engine in engines]
        self._pins = {session: each for session, each in self._pins.items() if each in self.all}
        self._ring = sorted(
            (xxh3_64_intdigest(f"{engine.name}:{point}".encode()), at)
            for at, engine in enumerate(engines)
            for point in range(_RING_POINTS)
        )

    def end_session(self, session: str) -> None:
        if pinned := self._pins.pop(session, None):
            pinned.sessions -= 1

    def least(self, cost: Callable[[Seen], float], among: Sequence[Seen] = ()) -> Seen:
        """Ties go to the fewest requests, then by lot."""
        among = among or self.all
        costs = [(cost(each), each.requests) for each in among]
        least = min(costs)
        return self._rng.choice([each for each, own in zip(among, costs, strict=True) if own == least])

    def pinned(self, flight: Flight, choose: Callable[[Flight], Seen]) -> Seen:
        """Choose for a session's first request, and stay there."""
        session = flight.request.session
        if session is None:
            return choose(flight)
        if session not in self._pins:
            self._pins[session] = choose(flight)
            self._pins[session].sessions += 1
        return self._pins[session]

    def round_robin(self, flight: Flight) -> Seen:
        self._turn += 1
        return self.all[self._turn % len(self.all)]

    def least_requests(self, flight: Flight) -> Seen:
        return self.least(lambda each: 0)

    def least_tokens(self, flight: Flight) -> Seen:
        return self.least(lambda each: each.tokens)

    def session_hash(self, flight: Flight) -> Seen:
        session = flight.request.session
        point = xxh3_64_intdigest(session.encode()) if session else self._rng.getrandbits(64)
        return self.all[self._ring[bisect(self._ring, (point, 0)) % len(self._ring)][1]]

    def sticky(self, flight: Flight) -> Seen:
        """vllm-router's `sticky_least_loaded`: a new session goes where the fewest sessions live."""
        return self.pinned(flight, lambda _: self.least(lambda each: each.sessions))

    def _longest_hit(self, flight: Flight) -> Seen:
        best = self.least(lambda each: -each.hit(flight))
        return best if best.hit(flight) > 0.3 * flight.request.input_tokens else self.least_requests(flight)

    def cache_aware(self, flight: Flight) -> Seen:
        counts = [each.requests for each in self.all]
        uneven = max(counts) - min(counts) > 64 and max(counts) > 1.5 * min(counts)
        return self.least_requests(flight) if uneven else self._longest_hit(flight)

    def smg(self, flight: Flight) -> Seen:
        best, mean = self._longest_hit(flight), sum(each.requests for each in self.all) / len(self.all)
        crowded = best.requests > max(1.5 * mean, mean + max(4, 2 * math.sqrt(mean)))
        return self.least_requests(flight) if crowded else best

    def dynamo(self, flight: Flight) -> Seen:
        return self.least(lambda each: each.uncached - each.weighted_hit(flight))

    def dynamo_affinity(self, flight: Flight) -> Seen:
        """A new session is placed as by `dynamo`, with ties going to the fewest sessions. Then it stays."""

        def cost(each: Seen) -> float:
            return each.uncached - each.weighted_hit(flight) + each.sessions / 1e6

        return self.pinned(flight, lambda _: self.least(cost))

    def lmetric(self, flight: Flight) -> Seen:
        tokens = flight.request.input_tokens
        return self.least(lambda each: (each.uncached + tokens - each.hit(flight)) * (each.requests + 1))

    def llm_d(self, flight: Flight) -> Seen:
        queues, tokens = [each.engine.waiting for each in self.all], flight.request.input_tokens
        spread = max(1, max(queues) - min(queues))
        return self.least(lambda each: each.engine.waiting / spread - 2 * each.hit(flight) / tokens)

    def llm_d_agentic(self, flight: Flight) -> Seen:
        """The least busy of the endpoints that hold most of the prompt, unless it is far behind the rest."""
        hits = {each: each.hit(flight) for each in self.all}
        if warm := [each for each, hit in hits.items() if hit >= _WARM_SHARE * flight.request.input_tokens]:
            best = self.least(lambda each: each.uncached, warm)
            behind = best.uncached - min(each.uncached for each in self.all)
            if behind <= _MOST_BEHIND_S * best.engine.hardware.prefill_tokens_per_s:
                return best
        return self.least(lambda each: each.uncached - hits[each])


Rule = Callable[[Side, Flight], Seen]

RIVALS: dict[str, tuple[Rule, Rule]] = {
    "round-robin": (Side.round_robin, Side.round_robin),
    "least-tokens": (Side.least_tokens, Side.least_tokens),
    "session-hash": (Side.session_hash, Side.session_hash),
    "cache-aware": (Side.cache_aware, Side.cache_aware),
    "smg": (Side.smg, Side.smg),
    "dynamo": (Side.dynamo, Side.least_tokens),
    "lmetric": (Side.lmetric, Side.least_requests),
    "llm-d": (Side.llm_d, Side.llm_d),
    "sticky": (Side.sticky, Side.sticky),
    "dynamo-affinity": (Side.dynamo_affinity, lambda side, flight: side.pinned(flight, side.least_tokens)),
    "llm-d-agentic": (Side.llm_d_agentic, Side.least_requests),
}
"""Each rival's rules for prefill and for decode."""


class Rival:
    """A rival router. It places every request as soon as it arrives."""

    def __init__(self, name: str, scenario: Scenario, seed: int) -> None:
        rng = random.Random(seed)
        self._prefill_rule, self._decode_rule = RIVALS[name]
        if not any(server.prefix_cache for server in scenario.decodes):
            self._decode_rule = (
                Side.least_tokens
            )  # With no cache to return to, an operator would choose this.
        self._prefills, self._decodes = Side(rng), Side(rng)
        self._auto = scenario.disaggregate == "auto" and scenario.engine == "vllm"

    def set_endpoints(self, prefills: Sequence[Engine], decodes: Sequence[Engine]) -> None:
        self._prefills.set_endpoints(prefills)
        self._decodes.set_endpoints(decodes)

    def end_session(self, session: str) -> None:
        self._prefills.end_session(session)
        self._decodes.end_session(session)

    def serve(self, flight: Flight) -> None:
        tokens, unsplit = flight.request.input_tokens, not self._prefills.all
        decode = (self._prefill_rule if unsplit else self._decode_rule)(self._decodes, flight)
        new = tokens - decode.hit(flight)
        whole = unsplit or (self._auto and new < min(2048, 0.7 * tokens))  # Dynamo's thresholds
        local = new if whole else 0
        decode.add(1, tokens, local)
        stream = Stream(flight, lambda: decode.add(0, 0, -local), lambda _: decode.add(-1, -tokens, 0))
        if whole:
            flight.local = True
            send_whole(decode.engine, stream)
            return
        prefill = self._prefill_rule(self._prefills, flight)
        uncached = tokens - prefill.hit(flight)
        prefill.add(1, tokens, uncached)
        send_split(prefill.engine, decode.engine, stream, lambda _: prefill.add(-1, -tokens, -uncached))


class Limit:
    """No router: all prefill caches pooled into one, and an idle prefill server for every request."""

    def __init__(self, seed: int) -> None:
        self._decodes = Side(random.Random(seed))
        self._like: Engine
        self._tiers: Tiers | None = None

    def set_endpoints(self, prefills: Sequence[Engine], decodes: Sequence[Engine]) -> None:
        self._decodes.set_endpoints(decodes)
        if self._tiers is None:
            self._like = like = (prefills or decodes)[0]
            gpu = sum(engine.hardware.kv_tokens for engine in prefills or decodes)
            host = sum(engine.hardware.host_tokens for engine in prefills or decodes)
            pooled = replace(like.hardware, kv_tokens=gpu, host_tokens=host)
            self._tiers = Tiers(pooled, like.scenario, like.tiers.store)

    def end_session(self, session: str) -> None:
        pass

    def serve(self, flight: Flight) -> None:
        assert self._tiers is not None
        like, tokens = self._like, flight.request.input_tokens
        server = Server(like.name, like.hardware, like.scenario, like.clock, tiers=self._tiers)
        rule = Side.smg if self._decodes.all[0].engine.hardware.prefix_cache else Side.least_tokens
        decode = rule(self._decodes, flight)
        decode.add(1, tokens, 0)
        stream = Stream(flight, lambda: None, lambda _: decode.add(-1, -tokens, 0))
        send_split(server.ranks[0], decode.engine, stream, lambda _: None)
