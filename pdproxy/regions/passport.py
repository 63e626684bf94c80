"""How regions prove themselves to each other. The shared key never travels. No I/O."""

import hmac
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields

from pdproxy.apis.errors import Refusal
from pdproxy.regions.settings import RegionSettings

HEADER = "X-Pdproxy-Passport"
SIGNATURE = "X-Pdproxy-Signature"
VALID_S = 300


@dataclass(slots=True, frozen=True)
class Passport:
    """What the region that a client called has settled about a request. A field that is added needs a
    default, since regions are upgraded one at a time."""

    origin: str
    destination: str
    tenant: str = ""
    session: str | None = None
    priority: int = 0
    share: float = 1.0
    group: str | None = None
    insist: bool = False
    """No region has room, so wait in line rather than refuse."""
    issued_at: float = field(default_factory=time.time)
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))


class Notary:
    def __init__(self, settings: RegionSettings) -> None:
        self.region = settings.region or ""
        self._keys = [key.get_secret_value().encode() for key in settings.region_keys]

    def headers(self, passport: Passport) -> dict[str, str]:
        text = json.dumps(asdict(passport), separators=(",", ":"))
        return {HEADER: text, SIGNATURE: self.sign("passport", text)}

    def read(self, headers: Mapping[str, str]) -> Passport:
        """Raises a Refusal unless another region issued it, for this one, just now."""
        text = headers.get(HEADER, "")
        if not self.is_signed(headers.get(SIGNATURE, ""), "passport", text):
            raise _turned_away("It is not signed with one of this region's region_keys.")
        given = json.loads(text)
        passport = Passport(
            **{each.name: given[each.name] for each in fields(Passport) if each.name in given}
        )
        if passport.destination != self.region:
            raise _turned_away(f"This is region {self.region}; check the URLs in `regions`.")
        if abs(time.time() - passport.issued_at) > VALID_S:
            raise _turned_away(f"It has expired, or the regions' clocks differ by over {VALID_S} s.")
        return passport

    def sign(self, *parts: str | bytes) -> str:
        return _signature(self._keys[0], parts)

    def is_signed(self, signature: str, *parts: str | bytes) -> bool:
        given = _bytes(signature)
        return any(hmac.compare_digest(given, _signature(key, parts).encode()) for key in self._keys)


def _signature(key: bytes, parts: tuple[str | bytes, ...]) -> str:
    return hmac.digest(key, b"\n".join(map(_bytes, parts)), "sha256").hex()


def _bytes(part: str | bytes) -> bytes:
    return part if isinstance(part, bytes) else part.encode(errors="surrogateescape")


def _turned_away(why: str) -> Refusal:
    return Refusal(401, "invalid_passport", f"The region's passport is refused. {why}")
