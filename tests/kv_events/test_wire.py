"""Decoding of event batches."""

import random

import pytest

from pdproxy.fleet.kv_events.wire import Cleared, Removed, Stored, decode_batch
from tests.kv_events.rig import batch, captured, removed, stored

SHAPES = {"BlockStored": Stored, "BlockRemoved": Removed, "AllBlocksCleared": Cleared}
FIELDS = ("block_hashes", "parent_block_hash", "block_size", "medium", "group_idx", "kv_cache_spec_kind")


@pytest.mark.parametrize("message", captured("vllm-0.32.0") + captured("sglang-1.0.1"))
def test_real_engines_batches_decode(message):
    events = decode_batch(bytes.fromhex(message["frames_hex"][2]))
    for event, expected in zip(events, message["decoded"][1], strict=True):
        assert isinstance(event, SHAPES[expected["type"]])
        assert [getattr(event, name, None) for name in FIELDS] == [expected.get(name) for name in FIELDS]


def test_array_events_decode_with_fields_missing_or_added():
    short, long, gone, cleared = decode_batch(
        batch(
            ["BlockStored", [1, 2], 9, [5, 6, 7, 8], 2, None],
            ["BlockStored", [b"digest"], None, [5], 1, None, "CPU", "lora", [None], 3, "mamba", *[0] * 9],
            ["BlockRemoved", [2**64 - 1], "GPU", 3],
            ["AllBlocksCleared"],
        )
    )
    assert (short.block_hashes, short.parent_block_hash, short.block_size, short.medium) == (
        [1, 2],
        9,
        2,
        None,
    )
    assert (long.block_hashes, long.medium, long.kv_cache_spec_kind) == ([b"digest"], "CPU", "mamba")
    assert (gone.block_hashes, gone.medium, gone.group_idx) == ([2**64 - 1], "GPU", 3)
    assert isinstance(cleared, Cleared)


def test_unknown_events_and_fields_are_passed_over():
    events = decode_batch(batch({"type": "BlockMoved"}, ["BlockMoved", 1], removed([-4], locality="LOCAL")))
    assert events == [Removed([-4], "GPU")]


def test_damaged_batches_raise_only_value_error():
    chance = random.Random(1)
    whole = batch(stored([1, 2]), removed([1]), ["BlockRemoved", [2]])
    refused = 0
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        try:
            decode_batch(bytes(damaged))
        except ValueError:
            refused += 1
    assert 0 < refused < 3000
