"""Decode the KV event batches of vLLM and SGLang. Token ids are skipped, never read."""

from typing import NamedTuple

import msgspec

BlockHash = int | bytes
"""Opaque: unsigned on vLLM, signed on SGLang, or a whole digest."""


class Stored(msgspec.Struct):
    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None = None
    token_ids: msgspec.Raw = msgspec.Raw()
    block_size: int = 0
    lora_id: object = None
    medium: str | None = None
    lora_name: object = None
    extra_keys: msgspec.Raw = msgspec.Raw()
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class Removed(msgspec.Struct):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class Cleared(msgspec.Struct):
    pass


Event = Stored | Removed | Cleared


class _StoredArray(Stored, array_like=True, tag="BlockStored"):
    pass


class _RemovedArray(Removed, array_like=True, tag="BlockRemoved"):
    pass


class _ClearedArray(Cleared, array_like=True, tag="AllBlocksCleared"):
    pass


class _Type(msgspec.Struct):
    type: str


class _TypeArray(_Type, array_like=True):
    pass


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[msgspec.Raw]


class _Form(NamedTuple):
    header: type[_Type]
    events: dict[str, type[Event]]


_MAPS = _Form(_Type, {"BlockStored": Stored, "BlockRemoved": Removed, "AllBlocksCleared": Cleared})
# Up to vLLM 0.23 an event is an array: its type, then the fields in the order declared above.
_ARRAYS = _Form(
    _TypeArray,
    {"BlockStored": _StoredArray, "BlockRemoved": _RemovedArray, "AllBlocksCleared": _ClearedArray},
)
_MSGPACK_ARRAY_MARKERS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))


def decode_batch(payload: bytes) -> list[Event]:
    """Return the events of known types, in order. Raises ValueError if the payload is no batch."""
    events: list[Event] = []
    try:
        for raw in msgspec.msgpack.decode(payload, type=_Batch).events:
            form = _ARRAYS if memoryview(raw)[0] in _MSGPACK_ARRAY_MARKERS else _MAPS
            if shape := form.events.get(msgspec.msgpack.decode(raw, type=form.header).type):
                events.append(msgspec.msgpack.decode(raw, type=shape))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a KV event batch: {error}") from error
    return events
