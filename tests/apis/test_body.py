"""The body splitter agrees with the engines' parser, which is Python's own."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdproxy.apis import rawjson
from pdproxy.apis.body import Body, remembered
from tests.apis.properties import check_body

seeded = settings(derandomize=True, max_examples=300, deadline=None)
texts = st.lists(
    st.sampled_from(["a", "\ud83d", "\ude00", "\\ud", "NaN", "Infinity", '"', "\\", "\b", "é"])
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(
    st.dictionaries(texts, values, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]),
    st.sampled_from([None, 2]),
    st.sampled_from([0, 5000]),
)
def test_any_object_comes_out_as_it_went_in(value, encoding, indent, padding):
    assert check_body((json.dumps(value, indent=indent) + " " * padding).encode(encoding))


@seeded
@given(
    st.lists(
        st.sampled_from(
            [*(bytes([byte]) for byte in b'{}[]":,\\ 1-e\xff'), b'"a"', b"NaN", b"\\ud83d", b"null"]
        )
    )
)
def test_any_bytes_are_split_or_refused(parts):
    check_body(b'{"k":' + b"".join(parts) + b"}")


def test_the_last_of_a_repeated_key_counts():
    assert check_body(b'{"n":1,"x":0,"\\u006e":2}').encode() == b'{"n":2,"x":0}'


@pytest.mark.parametrize(
    "answer",
    [
        {"usage": {"prompt_tokens": 3000}, "ids": list(range(3000)), "more": [1]},
        {"choices": [{"ids": list(range(3000))}], "ids": None},
        {"text": '"ids":[' * 1000, "ids": [[1], [2]]},
        {"ids": ["]" * 5000]},
    ],
)
def test_a_list_that_is_left_encoded_comes_out_the_same(answer):
    raw = rawjson.dumps(answer)
    kept = rawjson.loads_except(raw, "ids")
    assert rawjson.dumps(kept) == raw
    assert (kept == answer) == ("usage" not in answer)


def test_a_remembered_function_runs_once_for_short_values_and_keeps_no_long_one():
    shown = []
    look = remembered("a", "b")(lambda body: shown.append(body.fields))
    short, long = Body({"a": b"1", "b": b"null", "c": b"2"}), Body({"a": b"1" * 1000})
    for body in (short, short.edited({"c": 3}), long, long):
        look(body)
    assert shown == [{"a": b"1", "b": b"null"}, long.fields, long.fields]
