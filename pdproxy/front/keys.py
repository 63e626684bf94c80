"""Finds the owner of a request's API key."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, SecretStr

from pdproxy.apis.errors import Refusal
from pdproxy.common.values import Key


def presented_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key for key in keys if key]


class Owner(NamedTuple):
    name: str
    key_id: str
    """The first 8 hex digits of the key's SHA-256, which tell an owner's keys apart in the log."""


_ANYBODY = Owner("", "")


class Keyring:
    """Keys are looked up by their SHA-256, so the time taken says nothing about any key."""

    def __init__(self, keys: Iterable[tuple[SecretStr, str]], *, open_if_empty: bool = True) -> None:
        names = {stored_digest(key): name for key, name in keys}
        self._owners = {digest: Owner(name, digest.hex()[:8]) for digest, name in names.items()}
        self._open = open_if_empty and not self._owners

    def knows(self, key: str) -> bool:
        return _digest(key) in self._owners

    def owner(self, headers: Mapping[str, str]) -> Owner:
        """The owner of the request's key. Raises a Refusal if the key is unknown."""
        if self._open:
            return _ANYBODY
        for key in presented_keys(headers):
            if (owner := self._owners.get(_digest(key))) is not None:
                return owner
        message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def stored_digest(key: SecretStr) -> bytes:
    """The digest of a key in the settings, which may be written as a digest already."""
    text = key.get_secret_value()
    if not text.lower().startswith("sha256:"):
        return _digest(text)
    if not (found := re.fullmatch(r"sha256:\s*([0-9a-f]{64})", text.lower())):
        raise ValueError("`sha256:` must be followed by the 64 hex digits of the key's digest")
    return bytes.fromhex(found[1])


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _storable(key: SecretStr) -> SecretStr:
    stored_digest(key)
    return key


StoredKey = Annotated[Key, AfterValidator(_storable)]
"""The type of a setting that holds a key for a `Keyring`."""
