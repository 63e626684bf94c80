"""Losses applied to the real prefix index. A letter stands for a fingerprint."""

import pytest

from pdproxy.fleet.kv_events.blocks import Loss
from pdproxy.fleet.kv_events.index import IndexEditor
from pdproxy.routing.claims import CachedPrompt
from pdproxy.routing.index import PrefixIndex


def spelled(letters):
    return b"".join(letter.encode() * 8 for letter in letters)


@pytest.mark.parametrize(
    ("prompts", "losses", "held"),
    [
        pytest.param(["sysAAA"], [("sysAAA", 4)], [4], id="a tail"),
        pytest.param(["sysAAA", "sysBB"], [("sysAAA", 1)], [3, 5], id="estimated into a shared opening"),
        pytest.param(["sysAAA", "sysBB"], [("sysAAA", 3), ("sysAAA", 1)], [3, 5], id="and once more"),
        pytest.param(["sysAAA", "sysAAAaa"], [("sysAAA", 4)], [6, 8], id="tokens that the next turn rewrote"),
        pytest.param(["sysA", "sysAaaa"], [("sysAaaa", 6), ("sysA", 2)], [2, 2], id="turn by turn"),
        pytest.param(["sysA", "sysAa"], [("sysAa", 5), ("sysA", 0)], [0, 0], id="after a very short turn"),
        pytest.param(["sysAAA"], [("other", 0)], [6], id="a prompt that the index dropped itself"),
    ],
)
def test_only_what_was_lost_leaves_the_index(prompts, losses, held):
    index = PrefixIndex()
    for now, prompt in enumerate(prompts):
        for endpoint in ("p1", "p2"):
            index.add(CachedPrompt(endpoint, spelled(prompt), 100 * len(prompt)), now)
    editor = IndexEditor(index, "p1")
    for prompt, kept in losses:
        editor.apply(Loss(spelled(prompt), kept))
    hits = [index.match(spelled(prompt)) for prompt in prompts]
    assert [hit.get("p1", 0) for hit in hits] == held
    assert [hit["p2"] for hit in hits] == [len(prompt) for prompt in prompts]
