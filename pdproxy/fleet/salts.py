"""Cache salts that keep requests away from wrong KV in a decode server's prefix cache. No I/O.

A decode that has read wrong KV caches it, and gives wrong answers from it until it is evicted. No engine can
be told to forget a prompt, but a new `cache_salt` makes all that was cached before unreachable.
"""

import time
from collections.abc import Mapping

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from pdproxy.apis.body import Body

_MAX_CACHES = 1024
EVERY_CACHE = "*"


def cache_of(url: str, body: Body) -> str:
    """Names the part of a server's cache that a request uses, so that other tenants can keep theirs."""
    return xxh3_64_hexdigest(url.encode() + b" " + ascii(body.get("cache_salt") or None).encode())


class Salts:
    def __init__(self) -> None:
        self.spoiled_at_ms: dict[str, int] = {}
        """By cache. Replicas share these times, and agree by keeping the latest."""

    def salted(self, url: str, body: Body) -> Body:
        """The body to send to this decode server."""
        if not (self.spoiled_at_ms and (at_ms := self._of(cache_of(url, body)))):
            return body
        salt = b"%d %a" % (at_ms, body.get("cache_salt") or None)
        return body.edited({"cache_salt": xxh3_128_hexdigest(salt)})

    def spoil(self, cache: str) -> None:
        self.merge({cache: max(time.time_ns() // 1_000_000, self._of(cache) + 1)})

    def merge(self, spoiled_at_ms: Mapping[str, int]) -> None:
        times = self.spoiled_at_ms
        times |= {cache: at_ms for cache, at_ms in spoiled_at_ms.items() if at_ms > self._of(cache)}
        if len(times) > _MAX_CACHES:
            times[EVERY_CACHE] = max(times.values()) + 1
        floor = times.get(EVERY_CACHE, 0)
        self.spoiled_at_ms = {cache: at_ms for cache, at_ms in times.items() if at_ms >= floor}

    def _of(self, cache: str) -> int:
        return max(self.spoiled_at_ms.get(cache, 0), self.spoiled_at_ms.get(EVERY_CACHE, 0))
