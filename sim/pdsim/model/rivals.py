"""Other routers' policies, from their source or help text. Each sees the engines' caches perfectly."""

import math
import random
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from pdsim.model.cache import PageCache
from pdsim.model.engine import Engine, Stream
from pdsim.model.flight import Flight
from pdsim.model.scenario import Scenario

_RING_POINTS = 160


@dataclass(slots=True, eq=False)
class Seen:
    """An engine, and what one replica has sent it that is still in flight."""

    engine: Engine
    requests: int = 0
    tokens: int = 0
    uncached: int = 0

    def hit(self, flight: Flight) -> int:
        return self.engine.cache.hit_tokens(flight.pages)

    def add(self, requests: int, tokens: int, uncached: int) -> None:
        self.requests += requests
        self.tokens += tokens
        self.uncached += uncached


class Side:
    """The endpoints of one role, and every rival's way of choosing among them."""

    def __init__(self, engines: Sequence[Engine], rng: random.Random) -> None:
        self.all = [Seen(engine) for engine in engines]
        self._rng = rng
        self._turn = 0
        self._ring = sorted(
            (xxh3_64_intdigest(f"{engine.name}:{point}".encode()), at)
            for at, engine in enumerate(engines)
            for point in range(_RING_POINTS)
        )

    def _least(self, cost: Callable[[Seen], float]) -> Seen:
        """Ties go to the fewest requests, then by lot."""
        return min(self.all, key=lambda each: (cost(each), each.requests, self._rng.random()))

    def round_robin(self, flight: Flight) -> Seen:
        self._turn += 1
        return self.all[self._turn % len(self.all)]

    def least_requests(self, flight: Flight) -> Seen:
        return self._least(lambda each: 0)

    def least_tokens(self, flight: Flight) -> Seen:
        return self._least(lambda each: each.tokens)

    def session_hash(self, flight: Flight) -> Seen:
        session = flight.request.session
        point = xxh3_64_intdigest(session.encode()) if session else self._rng.getrandbits(64)
        return self.all[self._ring[bisect(self._ring, (point, 0)) % len(self._ring)][1]]

    def _longest_hit(self, flight: Flight) -> Seen:
        best = self._least(lambda each: -each.hit(flight))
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
        return self._least(lambda each: each.uncached - each.hit(flight))

    def lmetric(self, flight: Flight) -> Seen:
        tokens = flight.request.input_tokens
        return self._least(lambda each: (each.uncached + tokens - each.hit(flight)) * (each.requests + 1))

    def llm_d(self, flight: Flight) -> Seen:
        queues, tokens = [each.engine.waiting for each in self.all], flight.request.input_tokens
        spread = max(1, max(queues) - min(queues))
        return self._least(lambda each: each.engine.waiting / spread - 2 * each.hit(flight) / tokens)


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
}
"""Each rival's rules for prefill and for decode."""


class Rival:
    """One replica of a rival router. It places every request at once, and shares no view with others."""

    def __init__(
        self, name: str, prefills: Sequence[Engine], decodes: Sequence[Engine], scenario: Scenario, seed: int
    ) -> None:
        rng = random.Random(seed)
        self._prefill_rule, self._decode_rule = RIVALS[name]
        self._prefills, self._decodes = Side(prefills, rng), Side(decodes, rng)
        self._auto = scenario.disaggregate == "auto"

    def serve(self, flight: Flight) -> None:
        tokens, unsplit = flight.request.input_tokens, not self._prefills.all
        decode = (self._prefill_rule if unsplit else self._decode_rule)(self._decodes, flight)
        new = tokens - decode.hit(flight)
        whole = unsplit or (self._auto and new < min(2048, 0.7 * tokens))  # Dynamo's thresholds
        local = new if whole else 0
        decode.add(1, tokens, local)
        stream = Stream(
            flight, lambda: decode.add(0, 0, -local), lambda _: decode.add(-1, -tokens, 0), whole=whole
        )
        if whole:
            decode.engine.decode(stream)
            return
        prefill = self._prefill_rule(self._prefills, flight)
        uncached = tokens - prefill.hit(flight)
        prefill.add(1, tokens, uncached)

        def prefilled(_: int) -> None:
            prefill.add(-1, -tokens, -uncached)
            decode.engine.decode(stream)

        prefill.engine.prefill(flight, tokens, prefilled)


class Limit:
    """No router: all prefill caches pooled into one, and an idle prefill endpoint for every request."""

    def __init__(self, prefills: Sequence[Engine], decodes: Sequence[Engine], seed: int) -> None:
        self._like = prefills[0]
        self._cache = PageCache(sum(engine.hardware.kv_tokens for engine in prefills))
        self._decodes = Side(decodes, random.Random(seed))

    def serve(self, flight: Flight) -> None:
        like, tokens = self._like, flight.request.input_tokens
        engine = Engine(like.name, like.hardware, like.scenario, like.clock, like.store)
        engine.cache = self._cache
        decode = self._decodes.smg(flight)
        decode.add(1, tokens, 0)
        stream = Stream(flight, lambda: None, lambda _: decode.add(-1, -tokens, 0))
        engine.prefill(flight, tokens, lambda _: decode.engine.decode(stream))
