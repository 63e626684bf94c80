"""Tying prompts to stored blocks. Engine blocks are numbered by their place in the prompt."""

import random

import pytest

from pdproxy.fleet.kv_events.blocks import MAX_PIECES, Blocks, Loss, Prefill
from pdproxy.fleet.kv_events.wire import Stored, decode_batch
from pdproxy.routing.prompts import OFFSETS
from tests.kv_events.rig import BLOCK, batch, captured, chain, removed, stored

CHAIN = chain(8)  # the first eight fingerprints cover equal lengths


@pytest.fixture
def blocks():
    return Blocks(max_watched=1000)


def play(blocks, *events, now=10):
    """Apply the events; return the losses."""
    lost = []
    for event in decode_batch(batch(*events)):
        if isinstance(event, Stored):
            blocks.store(event, now)
        else:
            lost += blocks.remove(event)
    return lost


def prefill(count, cached=0, started_at=5):
    return Prefill(CHAIN, count * BLOCK, cached * BLOCK, started_at)


def test_an_eviction_says_how_much_of_the_prompt_can_be_left(blocks):
    play(blocks, stored(range(128)))
    assert blocks.claim(prefill(128)) == []
    assert play(blocks, removed(range(100, 128))) == []
    assert play(blocks, removed(range(90, 100))) == [Loss(CHAIN, 6)]
    assert play(blocks, removed(reversed(range(90)))) == [Loss(CHAIN, 4), Loss(CHAIN, 2), Loss(CHAIN, 0)]
    assert len(blocks) == 0


def test_a_warm_turn_matches_though_its_prefix_was_never_announced(blocks):
    play(blocks, stored(range(70, 80), parent=69))
    assert blocks.claim(prefill(80, cached=70)) == []
    assert play(blocks, removed(range(70, 80))) == [Loss(CHAIN, 7)]


def test_chunks_of_two_prompts_may_interleave(blocks):
    play(blocks, stored(range(8)), stored(range(100, 108)), stored([8], 7), stored([108, 109], 107))
    assert blocks.claim(prefill(9)) == []
    assert play(blocks, removed(range(100, 110))) == []
    assert play(blocks, removed([0])) == [Loss(CHAIN, 0)]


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
    assert blocks.claim(prefill(4)) == [Loss(CHAIN, 0)]


@pytest.mark.parametrize(
    "copy", [{"medium": "CPU"}, {"medium": "CPU_PINNED"}, {"medium": "GPU"}, {"group_idx": 1}]
)
def test_a_block_is_lost_with_its_last_copy(blocks, copy):
    play(blocks, stored([1, 2]))
    blocks.claim(prefill(2))
    play(blocks, stored([1, 2], block_size=0, token_ids=[], **copy))
    assert play(blocks, removed([1, 2], medium="DISK"), removed([1, 2])) == []
    assert play(blocks, removed([1, 2], **copy)) == [Loss(CHAIN, 0)]


def test_sglangs_real_events_match_the_usage_that_it_reported(blocks):
    cold, longer, branch, _ = (message["decoded"][1][0] for message in captured("sglang-1.0.1"))
    play(blocks, cold, longer, branch)
    for tokens, cached in ((7, 0), (12, 7), (6, 5)):
        assert blocks.claim(Prefill(CHAIN, tokens, cached, 0)) == []
    assert play(blocks, removed(longer["block_hashes"])) == [Loss(CHAIN, 5)]


def test_memory_is_bounded():
    blocks = Blocks(max_watched=50)
    play(blocks, stored([-1, -2]), *(stored([number]) for number in range(MAX_PIECES)))
    assert len(blocks) == 50
    assert blocks.claim(prefill(2)) is None


@pytest.mark.parametrize("seed", range(30))
def test_nothing_held_is_given_up_and_a_loss_is_seen_within_a_stride(blocks, seed):
    chance = random.Random(seed)
    count = 0
    for turn in range(1, chance.randint(2, 6)):  # each turn is prefilled in chunks; a token is one byte
        cached, goal = count, OFFSETS[8 * turn] // BLOCK
        while count < goal:
            end = min(goal, count + chance.randint(1, 80))
            play(blocks, stored(range(count, end), parent=count - 1 if count else None))
            count = end
        whole = chain(8 * turn)
        assert blocks.claim(Prefill(whole, OFFSETS[8 * turn], cached * BLOCK, 0)) == []
    held = chance.randrange(count - 32)
    kept = min(loss.kept for loss in play(blocks, removed(reversed(range(held, count)))))
    assert held * BLOCK <= OFFSETS[kept]
    assert kept == 0 or OFFSETS[kept - 1] < (held + 32) * BLOCK
