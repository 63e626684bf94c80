"""The trace that `--record` writes: lengths, timing and salted ids, and nothing that a client wrote."""

import secrets
import time
from hashlib import blake2b, sha256
from typing import Annotated

import msgspec
from pydantic import SecretStr

from pdproxy.billing.journal import Journal
from pdproxy.flow.record import AccessRecord
from pdproxy.routing.prompts import FINGERPRINT_BYTES

_RANDOM_SALT = secrets.token_bytes(32)
"""Drawn before the workers fork, so that they share it."""

_INVALID = (400, 401, 403, 404, 405, 413, 415, 422)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**25)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Entry(msgspec.Struct, kw_only=True):
    """One request. A stored format: fields may be added, and any other change needs a new version."""

    pdproxy_trace: Annotated[int, msgspec.Meta(ge=1, le=1)]
    arrived_at: _Seconds
    """Since 1970."""
    model: str = ""
    tenant: str = ""
    session: str | None = None
    outcome: str = "ok"
    input_tokens: _Tokens
    cached_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None
    size_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0
    blocks: bytes = b""
    """An id of 8 bytes for each block of the prompt's `size_bytes`, cut at `routing.prompts.OFFSETS`."""

    prefill: str | None = None
    decode: str | None = None
    kv_tokens: int | None = None
    """The smaller of the two endpoints' KV capacities."""
    old_router: dict[str, int] | None = None
    """Set if the old router served it: the number of its servers in each role, where it lists them."""
    plain: bool = False
    """It was not retried, sliced, lent or pulled, so its times show the speed of the hardware."""
    waited_s: _Seconds = 0.0
    prefill_s: _Seconds = 0.0
    ttft_s: _Seconds | None = None
    duration_s: _Seconds = 0.0


class Recorder:
    def __init__(self, journal: Journal, salt: SecretStr | None) -> None:
        self._journal = journal
        key = sha256(salt.get_secret_value().encode()).digest() if salt else _RANDOM_SALT
        self._keyed = blake2b(key=key, digest_size=FINGERPRINT_BYTES)

    def record(
        self,
        access: AccessRecord,
        model: str,
        kv_tokens: int | None,
        old_router: dict[str, int] | None = None,
    ) -> None:
        """Requests that were refused for overload count as demand, and are recorded.

        Invalid ones do not, nor flex ones, which need no capacity of their own and may wait for hours.
        """
        prompt, usage = access.prompt, access.usage
        if (
            prompt is None
            or access.flex
            or access.outcome == "engine_refused"
            or (old_router is not None and access.status in _INVALID)
        ):
            return
        is_unusual = any(each.mode == "lent" or each.source for each in access.attempts)
        duration_s = access.ended_at - access.arrived_at
        entry = Entry(
            pdproxy_trace=1,
            arrived_at=round(time.time() - duration_s, 4),
            model=model,
            tenant=self._name(access.tenant) or "",
            session=self._name(access.session),
            outcome=access.outcome,
            input_tokens=usage.prompt or prompt.tokens,
            cached_tokens=access.found_tokens,
            output_tokens=usage.output,
            size_bytes=prompt.size_bytes,
            blocks=self._blocks(prompt.chain),
            prefill=self._name(access.prefill),
            decode=self._name(access.decode),
            kv_tokens=kv_tokens,
            old_router=old_router,
            plain=access.outcome == "ok" and not (access.retries or access.slices or is_unusual),
            waited_s=round(access.waited_s, 4),
            prefill_s=round(access.prefill_s, 4),
            ttft_s=None if access.ttft_s is None else round(access.ttft_s, 4),
            duration_s=round(duration_s, 4),
        )
        self._journal.append(msgspec.json.encode(entry) + b"\n")

    def _blocks(self, chain: bytes) -> bytes:
        """Routing's own fingerprints have no secret, so they would confirm a guess at a prompt."""
        starts = range(0, len(chain), FINGERPRINT_BYTES)
        return b"".join([self._salted(chain[at : at + FINGERPRINT_BYTES]) for at in starts])

    def _name(self, text: str | None) -> str | None:
        return self._salted(text.encode()).hex() if text else None

    def _salted(self, data: bytes) -> bytes:
        state = self._keyed.copy()
        state.update(data)
        return state.digest()
