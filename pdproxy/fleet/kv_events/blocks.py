"""Tie a prompt's fingerprints to the blocks that one endpoint stored for it, with no tokenizer.

A prefill that reports P prompt tokens, C of them cached, has just stored one unbroken run of blocks of
P - C tokens, rounded down to a block. If exactly one recent run has that length, it is this prompt's.
A few blocks of the run are watched, and the eviction of each says how much of the prompt can be left.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from pdproxy.fleet.kv_events.wire import BlockHash, Removed, Stored
from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS

WATCH_EVERY_TOKENS = 512
MAX_PIECES = 512
# Sliding-window and Mamba groups drop blocks while the prompt is still cached.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention")
_FIRST_TIER = (None, "GPU")


class Prefill(NamedTuple):
    """A finished prefill, as its engine reported it."""

    chain: bytes
    prompt_tokens: int
    cached_tokens: int
    started_at: float


class Loss(NamedTuple):
    """Of this chain the endpoint holds at most the first `kept` fingerprints."""

    chain: bytes
    kept: int


@dataclass(slots=True)
class _Watched:
    copies: list[tuple[str | None, int | None]] = field(default_factory=list)
    """Tier and cache group of each copy. An engine can hold one block twice in the same place."""
    loss: Loss | None = None
    """What its eviction means, once a prefill has claimed it."""


@dataclass(slots=True)
class _Piece:
    """Consecutive blocks from one event. A chunked prefill stores a run as several pieces."""

    parent: BlockHash | None
    tokens: int
    block_tokens: int
    watched: list[tuple[int, _Watched]]
    """Each with the offset of its first token in the piece."""
    stored_at: float


class Blocks:
    def __init__(self, max_watched: int) -> None:
        self._max_watched = max_watched
        self._watched: OrderedDict[BlockHash, _Watched] = OrderedDict()
        self._pieces: OrderedDict[BlockHash, _Piece] = OrderedDict()
        """Those that no prefill has claimed, oldest first, by their last block."""

    def __len__(self) -> int:
        return len(self._watched)

    def clear(self) -> None:
        self._watched.clear()
        self._pieces.clear()

    def store(self, event: Stored, now: float) -> None:
        if event.kv_cache_spec_kind not in _WHOLE_PREFIX_KINDS:
            return
        if event.medium in _FIRST_TIER and event.block_size > 0 and event.block_hashes:
            self._add_piece(event, now)
        for block in filter(self._watched.__contains__, event.block_hashes):
            self._watched[block].copies.append((event.medium, event.group_idx))

    def remove(self, event: Removed) -> list[Loss]:
        """Return what no tier holds any more."""
        place = (event.medium, event.group_idx)
        lost = []
        for block in filter(self._watched.__contains__, event.block_hashes):
            watched = self._watched[block]
            if place in watched.copies:
                watched.copies.remove(place)
            if not watched.copies:
                del self._watched[block]
                lost.append(watched.loss)
        return [loss for loss in lost if loss]

    def claim(self, prefill: Prefill) -> list[Loss] | None:
        """Tie the prefill to its run, and return what is evicted already. None if no single run fits."""
        recent = takewhile(
            lambda item: item[1].stored_at >= prefill.started_at, reversed(self._pieces.items())
        )
        pieces = dict(recent)
        runs = list(islice(filter(None, (_run_ending_at(last, pieces, prefill) for last in pieces)), 2))
        if len(runs) != 1:
            return None
        return _tie((self._pieces.pop(last) for last in runs[0]), prefill)

    def _add_piece(self, event: Stored, now: float) -> None:
        hashes, size = event.block_hashes, event.block_size
        step = max(1, WATCH_EVERY_TOKENS // size)
        watched = [(at * size, self._watch(hashes[at])) for at in range(0, len(hashes), step)]
        self._pieces.pop(hashes[-1], None)
        self._pieces[hashes[-1]] = _Piece(event.parent_block_hash, len(hashes) * size, size, watched, now)
        if len(self._pieces) > MAX_PIECES:
            self._pieces.popitem(last=False)

    def _watch(self, block: BlockHash) -> _Watched:
        watched = self._watched.setdefault(block, _Watched())
        if len(self._watched) > self._max_watched:
            self._watched.popitem(last=False)
        return watched


def _run_ending_at(last: BlockHash, pieces: dict[BlockHash, _Piece], prefill: Prefill) -> list[BlockHash]:
    """The pieces, first to last, that add up to what the prefill computed; empty if they do not."""
    # With EAGLE, SGLang caches one token less than the prompt, even where a block is one token.
    remainder_below = max(pieces[last].block_tokens, 2)
    missing = prefill.prompt_tokens - prefill.cached_tokens
    run: list[BlockHash] = []
    at: BlockHash | None = last
    while at is not None and at in pieces and len(run) < len(pieces):
        run.append(at)
        missing -= pieces[at].tokens
        at = pieces[at].parent
        if missing < remainder_below:
            starts_where_the_cache_ended = (at is None) == (prefill.cached_tokens == 0)
            return run[::-1] if missing >= 0 and starts_where_the_cache_ended else []
    return []


def _tie(run: Iterable[_Piece], prefill: Prefill) -> list[Loss]:
    """Place each watched block in the chain, taking tokens as evenly spread over the prompt's bytes."""
    bytes_per_token = OFFSETS[len(prefill.chain) // FINGERPRINT_BYTES] / prefill.prompt_tokens
    lost = []
    position = prefill.cached_tokens
    for piece in run:
        for offset, watched in piece.watched:
            watched.loss = Loss(prefill.chain, bisect_left(OFFSETS, (position + offset) * bytes_per_token))
            if not watched.copies:
                lost.append(watched.loss)
        position += piece.tokens
    return lost
