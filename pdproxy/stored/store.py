"""What a store of responses does, wherever it keeps them.

A store holds one record for each response, and knows which response each one continues. A response
together with all those before it is a chain. Every store follows these rules:

- Saving a response renews its whole chain, so a response is never dropped before those that continue it.
- A deleted response cannot be found, but its record stays for as long as a later response needs it.
- Tenants share nothing, and each has a size limit of its own.
"""

from enum import StrEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from pdproxy.apis.errors import Refusal, busy

RECORD_OVERHEAD_BYTES = 400
"""What a record's key and index entries take, roughly. It counts towards the tenant's limit."""


class Limits(NamedTuple):
    ttl_s: float
    tenant_bytes: int
    chain_bytes: int


class Found(Struct):
    """A chain, oldest response first."""

    ids: list[str]
    records: list[bytes]
    continued: bool
    """Whether a stored response continues the last one."""
    branch: bool
    """Whether the last one's parent had already been continued when it was stored."""


class Saved(StrEnum):
    YES = "saved"
    CHAIN_GONE = "chain_gone"
    """An earlier response of the chain was dropped or deleted while this one was generated."""
    TOO_LARGE = "too_large"


class Store(Protocol):
    """Each method raises `unavailable()` if the store cannot be reached."""

    async def load(self, tenant: str, response_id: str) -> Found | None:
        """None if there is no such response, or a part of its chain is missing."""

    async def save(self, tenant: str, ids: list[str], record: bytes) -> Saved:
        """Store the last of the chain `ids`. Doing so twice changes nothing."""

    async def delete(self, tenant: str, response_id: str) -> bool:
        """False if there is no such response."""


def unavailable() -> Refusal:
    return busy(503, "store_unavailable", "Stored responses cannot be reached now. Try again shortly.")
