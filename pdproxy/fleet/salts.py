"""Cache salts that keep requests away from wrong KV in a server's prefix cache. No I/O.

A decode that has read wrong KV caches it, and gives wrong answers from it until it is evicted. No engine can
be told to forget a prompt, but a new `cache_salt` makes all that was cached before unreachable.
"""

import time
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import dumps

OWNER_LENGTH = 32
"""A salt's first characters say whose cache it is. A tenant's client can choose only the rest."""
EVERY_CACHE, EVERY_DECODE = "*", "decodes"
_MAX_CACHES = 1024
_RECALLED_BYTES = 256


def cache_of(url: str, body: Body) -> str:
    """Names the part of a server's cache that a request uses, as `OWNER/PART`, so that others keep theirs."""
    salt = body.get("cache_salt") or None
    owner = salt[:OWNER_LENGTH] if isinstance(salt, str) else None
    return "/".join(xxh3_64_hexdigest(ascii(each).encode()) for each in (owner, (url, salt)))


def decode_cache(url: str) -> str:
    """Names the whole cache of a server that is or was a decode."""
    return f"{EVERY_DECODE}/{url}"


def owner_of(cache: str) -> str:
    """The name that covers this cache and all others of its owner."""
    return cache.partition("/")[0]


def for_weights(body: Body, weights: str) -> Body:
    """New weights must not find the old ones' KV. vLLM cannot flush its cache while it hands KV over."""
    return body.edited(
        {"cache_salt": xxh3_128_hexdigest(b"%a %a" % (weights, body.get("cache_salt") or None))}
    )


class Salts:
    def __init__(self) -> None:
        self._recall_salt = lru_cache(_MAX_CACHES)(self._salt)
        self.spoiled_at_ms: dict[str, int] = {}
        """By cache, by owner, or for many caches. Replicas share these times, and keep the latest."""

    def salted(self, url: str, body: Body, whole: str = EVERY_CACHE) -> Body:
        """The body to send to this server. `whole` is the narrowest name that covers all of its cache."""
        own = body.raw("cache_salt") or b"null"
        salt = (self._recall_salt if len(own) <= _RECALLED_BYTES else self._salt)(url, own, whole)
        return body.edited({"cache_salt": salt}) if salt else body

    def spoil(self, cache: str) -> None:
        """Its time is later than all others, so the salt changes whatever the replicas' clocks say."""
        self.merge({cache: max(time.time_ns() // 1_000_000, max(self.spoiled_at_ms.values(), default=0) + 1)})

    def merge(self, spoiled_at_ms: Mapping[str, int]) -> None:
        """When there are too many, the owner with the most loses all its caches, and so needs one entry."""
        self._recall_salt.cache_clear()
        self._add(spoiled_at_ms)
        while len(times := self.spoiled_at_ms) > _MAX_CACHES:
            ((owner, count),) = Counter(map(owner_of, sorted(times))).most_common(1)
            self._add({owner if count > 1 else EVERY_CACHE: max(times.values()) + 1})

    def _add(self, spoiled_at_ms: Mapping[str, int]) -> None:
        """An entry that a later one covers is dropped."""
        times = self.spoiled_at_ms
        times |= {cache: at_ms for cache, at_ms in spoiled_at_ms.items() if at_ms > times.get(cache, 0)}
        self.spoiled_at_ms = {cache: at_ms for cache, at_ms in times.items() if at_ms >= self._of(cache)}

    def _salt(self, url: str, own: bytes, whole: str) -> bytes | None:
        body = Body({"cache_salt": own})
        if not (at_ms := max(self._of(cache_of(url, body)), self._of(whole))):
            return None
        return dumps(xxh3_128_hexdigest(b"%d %a" % (at_ms, body.get("cache_salt") or None)))

    def _of(self, cache: str) -> int:
        return max(self.spoiled_at_ms.get(name, 0) for name in (cache, owner_of(cache), EVERY_CACHE))
