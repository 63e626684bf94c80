import random

import pytest

from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.index import PrefixIndex
from pdproxy.routing.prompts import OFFSETS, Estimator
from tests.routing.rig import text


def chain_of(path):
    return b"".join((hash(path[: at + 1]) % 2**64).to_bytes(8) for at in range(len(path)))


def add(index, endpoint, prompt, now=0.0):
    read = Estimator().read("m", b"", prompt)
    index.add(CachedPrompt(endpoint, read.chain, read.tokens), now)
    return read


@pytest.mark.parametrize("seed", range(8))
def test_the_tree_agrees_with_plain_sets_of_prefixes(seed):
    rng, index = random.Random(seed), PrefixIndex()
    held = {name: set() for name in "abc"}
    for now in range(400):
        name, draw = rng.choice("abc"), rng.random()
        path = tuple(int(rng.random() < 0.3) for _ in range(rng.randint(1, 8)))
        if draw < 0.7:
            index.add(CachedPrompt(name, chain_of(path), OFFSETS[len(path)]), now)
            held[name] |= {path[: at + 1] for at in range(len(path))}
        elif draw < 0.97:
            index.evict(name, chain_of(path))
            held[name] = {prefix for prefix in held[name] if prefix[: len(path)] != path}
        else:
            index.forget(name)
            held[name].clear()
        probe = tuple(int(rng.random() < 0.3) for _ in range(8))
        expected = {name: sum(probe[: at + 1] in held[name] for at in range(8)) for name in held}
        assert index.match(chain_of(probe)) == {name: blocks for name, blocks in expected.items() if blocks}
        assert index.cache(name).tokens == 256 * len(held[name])
    for name in held:
        index.forget(name)
    index.prune((), 400)
    assert (len(index), index.size_bytes, index._root.children) == (0, 0, {})


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    index = PrefixIndex()
    index.cache("p").resize(25_000)
    first, second = add(index, "p", text(1, 10_000)), add(index, "p", text(2, 10_000))
    add(index, "p", text(1, 10_000))
    add(index, "p", text(3, 10_000))
    assert first.tokens_in(index.match(first.chain)["p"]) > 9_000
    assert second.tokens_in(index.match(second.chain)["p"]) == pytest.approx(5_000, rel=0.2)
    add(index, "p", text(4, 10_000))
    assert index.match(second.chain) == {}
    index.cache("p").resize(50_000)
    assert second.tokens_in(index.match(second.chain)["p"]) > 9_000


def test_a_long_conversation_stays_one_span_and_one_node():
    index, history = PrefixIndex(), b""
    for turn in range(100):
        history += text(turn, 600)
        read = add(index, "p", history, turn)
        add(index, "p", history, turn)
    assert (len(index), len(index._path(read.chain)), index.cache("p").tokens) == (1, 1, 60_000)
