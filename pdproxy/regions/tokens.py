"""How regions prove themselves to each other: a signed token on every call. The shared key never travels."""

import hashlib
import hmac
import json
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields

from pdproxy.apis.errors import Refusal
from pdproxy.regions.settings import RegionSettings

HEADER = "X-Pdproxy-Passport"
SIGNATURE = "X-Pdproxy-Signature"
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
    """The only route that it is good for. The first release set neither this nor `body_sha256`."""
    body_sha256: str | None = None
    heartbeat: bool = False
    """The sender can read a deferred reply."""
    issued_at: float = field(default_factory=time.time)
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))

    def check_body(self, raw: bytes) -> None:
        if self.body_sha256 not in (None, body_digest([raw])):
            raise _refused("It was issued for another body.")


class Signer:
    def __init__(self, settings: RegionSettings) -> None:
        self.region = settings.region or ""
        self._keys = [key.get_secret_value().encode() for key in settings.region_keys]
        self._used: OrderedDict[str, float] = OrderedDict()
        """When each nonce that this process has accepted was issued."""

    def headers(self, token: PeerToken) -> dict[str, str]:
        text = json.dumps(asdict(token), separators=(",", ":"))
        return {HEADER: text, SIGNATURE: self.sign("passport", text)}

    def accept(self, headers: Mapping[str, str], path: str) -> PeerToken:
        """Raises a Refusal unless it is recent, unused, and issued by a peer for this region and path."""
        text, now = headers.get(HEADER, ""), time.time()
        if not self.is_signed(headers.get(SIGNATURE, ""), "passport", text):
            raise _refused("It is not signed with one of this region's region_keys.")
        given = json.loads(text)
        token = PeerToken(**{each.name: given[each.name] for each in fields(PeerToken) if each.name in given})
        if token.destination != self.region:
            raise _refused(f"This is region {self.region}; check the URLs in `regions`.")
        if abs(now - token.issued_at) > VALID_S:
            raise _refused(f"It has expired, or the regions' clocks differ by over {VALID_S} s.")
        if token.path not in (None, path):
            raise _refused("It was issued for another route.")
        used = self._used
        if token.nonce in used:
            raise _refused("It has been used already.")
        used[token.nonce] = token.issued_at
        while len(used) > MAX_NONCES or next(iter(used.values())) < now - VALID_S:
            used.popitem(last=False)
        return token

    def sign(self, *parts: str | bytes) -> str:
        return _signature(self._keys[0], parts)

    def is_signed(self, signature: str, *parts: str | bytes) -> bool:
        given = _bytes(signature)
        return any(hmac.compare_digest(given, _signature(key, parts).encode()) for key in self._keys)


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
    return Refusal(401, "invalid_passport", f"The region's token is refused. {why}")
