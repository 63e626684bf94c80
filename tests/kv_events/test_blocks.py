"""Tying prompts to stored blocks. In these tests a fingerprint stands for one block of 16 tokens."""

import random

import pytest

from pdproxy.fleet.kv_events_blocks import MAX_PIECES, Blocks, Prefill
from pdproxy.fleet.kv_events_wire import Stored, decode_batch
from tests.kv_events.rig import BLOCK, batch, captured, chain, removed, stored


@pytest.fixture
def blocks():
    return Blocks(max_watched=1000)


def play(blocks, *events, now=10):
    """Apply the events; return the fingerprints that they evict."""
    lost = []
    for event in decode_batch(batch(*events)):
        if isinstance(event, Stored):
            blocks.store(event, now)
        else:
            lost += blocks.remove(event)
    return b"".join(sorted(lost))


def prefill(count, cached=0, started_at=5):
    return Prefill(chain(count), count * BLOCK, cached * BLOCK, started_at)


def test_an_eviction_gives_back_the_fingerprints_behind_it_and_no_others(blocks):
    play(blocks, stored(range(100)))
    assert blocks.claim(prefill(100)) == []
    assert play(blocks, removed(range(97, 100))) == b""
    assert play(blocks, removed(range(60, 97))) == chain(36, first=64)
    assert play(blocks, removed(range(60))) == chain(64)
    assert len(blocks) == 0


def test_a_warm_turn_matches_though_its_prefix_was_never_announced(blocks):
    play(blocks, stored(range(40, 50), parent=39))
    assert blocks.claim(prefill(50, cached=40)) == []
    assert play(blocks, removed(range(40, 50))) == chain(10, first=40)


def test_chunks_of_two_prompts_may_interleave(blocks):
    play(blocks, stored(range(8)), stored(range(100, 108)), stored([8], 7), stored([108, 109], 107))
    assert blocks.claim(prefill(9)) == []
    assert play(blocks, removed(range(100, 110))) == b""
    assert play(blocks, removed(range(9))) == chain(9)


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([stored(range(4)), stored(range(10, 14))], id="two runs fit"),
        pytest.param([stored(range(3)), stored(range(10, 15))], id="other lengths"),
        pytest.param([stored(range(4), parent=99)], id="a cold prompt has no parent"),
        pytest.param([stored([1], parent=1)], id="its own parent"),
        pytest.param([stored(range(4), medium="CPU")], id="a copy to another tier"),
        pytest.param([stored(range(4), kv_cache_spec_kind="sliding_window")], id="sliding window"),
    ],
)
def test_a_doubtful_match_is_no_match(blocks, events):
    play(blocks, *events)
    assert blocks.claim(prefill(4)) is None


def test_a_run_is_claimed_once_and_only_by_a_prefill_that_had_started(blocks):
    play(blocks, stored(range(4)), now=10)
    assert blocks.claim(prefill(4, started_at=11)) is None
    assert blocks.claim(prefill(4)) == []
    assert blocks.claim(prefill(4)) is None


def test_blocks_evicted_before_the_claim_are_reported_by_it(blocks):
    play(blocks, stored(range(4)), removed(range(4)))
    assert blocks.claim(prefill(4)) == [chain(4)]


@pytest.mark.parametrize(
    "copy", [{"medium": "CPU"}, {"medium": "CPU_PINNED"}, {"medium": "GPU"}, {"group_idx": 1}]
)
def test_a_block_is_lost_with_its_last_copy(blocks, copy):
    play(blocks, stored([1, 2]))
    blocks.claim(prefill(2))
    play(blocks, stored([1, 2], block_size=0, token_ids=[], **copy))
    assert play(blocks, removed([1, 2], medium="DISK"), removed([1, 2])) == b""
    assert play(blocks, removed([1, 2], **copy)) == chain(2)


def test_sglangs_real_events_match_the_usage_that_it_reported(blocks):
    cold, longer, branch, _ = (message["decoded"][1][0] for message in captured("sglang-1.0.1"))
    play(blocks, cold, longer, branch)
    for tokens, cached in ((7, 0), (12, 7), (6, 5)):
        assert blocks.claim(Prefill(chain(tokens), tokens, cached, 0)) == []
    assert play(blocks, removed(longer["block_hashes"])) == chain(5, first=7)


def test_memory_is_bounded():
    blocks = Blocks(max_watched=50)
    play(blocks, stored([-1, -2]), *(stored([number]) for number in range(MAX_PIECES)))
    assert len(blocks) == 50
    assert blocks.claim(prefill(2)) is None


@pytest.mark.parametrize("seed", range(30))
def test_only_evicted_blocks_are_reported_and_at_most_a_stride_late(blocks, seed):
    chance = random.Random(seed)
    count = 0
    for _ in range(chance.randint(1, 6)):  # turns of one conversation, each prefilled in chunks
        cached = count
        for _ in range(chance.randint(1, 4)):
            size = chance.randint(1, 80)
            play(blocks, stored(range(count, count + size), parent=count - 1 if count else None))
            count += size
        assert blocks.claim(prefill(count, cached)) == []
    kept = chance.randrange(count)
    lost = play(blocks, removed(reversed(range(kept, count))))
    believed = count - len(lost) // 8
    assert lost == chain(count - believed, first=believed)
    assert kept <= believed < kept + 32
