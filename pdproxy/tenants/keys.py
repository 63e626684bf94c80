"""Finding whose key a request bears."""

import hashlib
from collections.abc import Iterable, Mapping

from pydantic import SecretStr

from pdproxy.apis.errors import Refusal


def presented_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key for key in keys if key]


class Keyring:
    """Keys are looked up by their SHA-256, so the time taken says nothing about any key."""

    def __init__(self, keys: Iterable[tuple[SecretStr, str]]) -> None:
        self._owners = {_digest(key.get_secret_value()): owner for key, owner in keys}

    def owner(self, headers: Mapping[str, str]) -> str:
        """Whose key a request bears. An empty ring lets everybody in."""
        if not self._owners:
            return ""
        for key in presented_keys(headers):
            if (owner := self._owners.get(_digest(key))) is not None:
                return owner
        message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
