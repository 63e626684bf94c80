"""How regions prove themselves to each other: a signed token on every call. The shared key never travels."""

import hashlib
import hmac
import json
import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields

from pdproxy.apis.errors import Refusal
from pdproxy.ledger.store import Ledgers
from pdproxy.regions.settings import RegionSettings

HEADER = "X-Pdproxy-Passport"
SIGNATURE = "X-Pdproxy-Signature"
INVALID_TOKEN = "invalid_passport"
VALID_S = 300
MAX_NONCES = 200_000


@dataclass(slots=True, frozen=True)
class PeerToken:
    """What the region that a client called has decided about a request.

    The names are those on the wire. A new field needs a default, since regions are upgraded one at a time.
    """

    origin: str
    destination: str
    tenant: str = ""
    session: str | None = None
    priority: int = 0
    share: float = 1.0
    group: str | None = None
    insist: bool = False
    """No region has room, so wait in the queue and do not refuse."""
    path: str | None = None
    """The only route that it is good for."""
    body_sha256: str | None = None
    """The only body that it is good for."""
    heartbeat: bool = False
    """The sender can read a deferred reply."""
    flex: bool = False
    billed: bool = False
    """The sender may ask what it cost."""
    issued_at: float = field(default_factory=time.time)
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))

    def check_body(self, raw: bytes) -> None:
        if self.body_sha256 != body_digest([raw]):
            raise _refused("It was issued for another body.")


class Signer:
    def __init__(self, settings: RegionSettings) -> None:
        self.region = settings.region or ""
        self._keys = [key.get_secret_value().encode() for key in settings.region_keys]

    def headers(self, token: PeerToken) -> dict[str, str]:
        text = json.dumps(asdict(token), separators=(",", ":"))
        return {HEADER: text, SIGNATURE: self.sign("passport", text)}

    def accept(self, headers: Mapping[str, str], path: str) -> PeerToken:
        """Raises a Refusal unless it is recent, and issued by a peer for this region and path."""
        text, now = headers.get(HEADER, ""), time.time()
        if not self.is_signed(headers.get(SIGNATURE, ""), "passport", text):
            raise _refused("It is not signed with one of this region's region_keys.")
        given = json.loads(text)
        token = PeerToken(**{each.name: given[each.name] for each in fields(PeerToken) if each.name in given})
        if token.destination != self.region:
            raise _refused(f"This is region {self.region}; check the URLs in `regions`.")
        if abs(now - token.issued_at) > VALID_S:
            raise _refused(f"It has expired, or the regions' clocks differ by over {VALID_S} s.")
        if token.path != path:
            raise _refused("It was issued for another route.")
        return token

    def sign(self, *parts: str | bytes) -> str:
        return _signature(self._keys[0], parts)

    def is_signed(self, signature: str, *parts: str | bytes) -> bool:
        given = _bytes(signature)
        return any(hmac.compare_digest(given, _signature(key, parts).encode()) for key in self._keys)


class UsedTokens:
    """A token is good once in a region. While Redis cannot be reached, that holds for each replica alone."""

    def __init__(self, ledgers: Ledgers) -> None:
        self._ledgers = ledgers
        self._issued_at: OrderedDict[str, float] = OrderedDict()
        """By nonce, of the tokens that this process has seen."""

    async def add(self, token: PeerToken) -> None:
        """Raises a Refusal if it has been used."""
        seen, is_new = self._issued_at, token.nonce not in self._issued_at
        seen[token.nonce] = token.issued_at
        while len(seen) > MAX_NONCES or next(iter(seen.values()), math.inf) < time.time() - VALID_S:
            seen.popitem(last=False)
        if not (is_new and await self._is_new_in_redis(token.nonce)):
            raise _refused("It has been used already.")

    async def _is_new_in_redis(self, nonce: str) -> bool:
        key = self._ledgers.key(f"token/{nonce}")
        mark = self._ledgers.ask(lambda redis: redis.set(key, 1, ex=2 * VALID_S, nx=True), otherwise=True)
        return bool(await mark)


def body_digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _signature(key: bytes, parts: tuple[str | bytes, ...]) -> str:
    return hmac.digest(key, b"\n".join(map(_bytes, parts)), "sha256").hex()


def _bytes(part: str | bytes) -> bytes:
    return part if isinstance(part, bytes) else part.encode(errors="surrogateescape")


def _refused(why: str) -> Refusal:
    return Refusal(401, INVALID_TOKEN, f"The region's token is refused. {why}")
