"""The stream rewriter and the response reader, on real engines' bytes cut and damaged at will."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdproxy.apis import APIS
from pdproxy.apis.splice import Diverged, Splice
from tests.apis.properties import check_response, check_stream, new_stream, relayed
from tests.sim.legs import CHAT, Answer
from tests.support.wire import DONE, chunk, usage_chunk

seeded = settings(derandomize=True, max_examples=200, deadline=None)
CAPTURES = Path(__file__).parents[1] / "captures"
GOOD = sorted(
    p for p in CAPTURES.glob("*/*stream*.decode.http") if "dead" not in p.name and "lonely" not in p.name
)
FAILED = sorted(set(CAPTURES.glob("*/*stream*.decode.http")) - set(GOOD))


def capture(path):
    """Its API, its whole response, and that response's events."""
    raw = path.read_bytes()
    response = raw[raw.index(b"\nHTTP/1.1 ") + 1 :]
    body = response.partition(b"\r\n\r\n")[2]
    return APIS[raw.split()[1].decode()], response, b"".join(body.split(b"\r\n")[1::2])


def name(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("path", GOOD, ids=name)
def test_a_real_stream_keeps_its_text_and_gets_prefills_count_however_it_is_cut(path):
    api, _, wire = capture(path)
    out, ended = relayed(api, [wire[at : at + 1] for at in range(len(wire))])
    assert ended and relayed(api, [wire]) == (out, True)
    before, after = Answer(200, wire), Answer(200, out)
    assert (after.text, len(after.events)) == (before.text, len(before.events))
    assert b"kv_transfer_params" not in out
    for usage in filter(None, map(api.find_usage, after.events)):
        counts = api.read_usage(usage)
        assert counts.prompt is None or counts.cached == min(3, counts.prompt)


@pytest.mark.parametrize("path", FAILED, ids=name)
def test_a_client_sees_nothing_of_a_real_failed_transfer(path):
    api, _, wire = capture(path)
    assert relayed(api, [wire]) == (b"", False)


@seeded
@given(st.sampled_from(GOOD), st.data())
def test_a_damaged_stream_crashes_nothing(path, data):
    api, _, wire = capture(path)
    at = data.draw(st.sampled_from([at + 1 for at, byte in enumerate(wire) if byte in b":\n"]))
    junk = data.draw(
        st.sampled_from(
            [b"", b"\n", b"\r\n", b'"', b"\\", b'[1],"x":', b'"s","x":', b'{},"x":', b'null,"x":']
        )
    )
    check_stream(
        api,
        wire[:at] + junk + wire[at + data.draw(st.integers(0, 2)) :],
        data.draw(st.integers(0, len(wire))),
    )


@seeded
@given(st.sampled_from(GOOD), st.data())
def test_a_replay_from_any_point_gives_the_undisturbed_stream(path, data):
    api, _, wire = capture(path)
    stream, out = new_stream(api)
    stream.feed(wire[: data.draw(st.integers(0, len(wire) - 1))])
    stream.begin(Splice(api, stream.transcript))
    stream.feed(wire)
    assert Answer(200, b"".join(out)).text == Answer(200, wire).text
    assert stream.ended


DELTAS = {
    "text": lambda text: {"content": text},
    "reasoning": lambda text: {"reasoning": text},
    (0, "arguments"): lambda text: {"tool_calls": [{"index": 0, "function": {"arguments": text}}]},
    (1, "arguments"): lambda text: {"tool_calls": [{"index": 1, "function": {"arguments": text}}]},
}


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from(list(DELTAS)), st.lists(st.text('a":\\\n é', max_size=4))), min_size=1
    ),
    st.booleans(),
)
def test_events_that_skip_the_parser_are_recorded_as_those_that_do_not(runs, crlf):
    stream, out = new_stream(APIS[CHAT])
    pieces = [(channel, text) for channel, texts in runs for text in texts]
    for channel, text in pieces:
        event = chunk(delta=DELTAS[channel](text), kv_transfer_params=None)
        stream.feed(event.replace(b"\n\n", b"\r\n\r\n") if crlf else event)
    for channel in DELTAS:
        sent = "".join(text for its, text in pieces if its == channel)
        assert stream.transcript.read().get(channel, "") == sent
    assert b"".join(out) == b"".join(chunk(delta=DELTAS[channel](text)) for channel, text in pieces)


def resumed(first, second, lead=""):
    stream, out = new_stream(APIS[CHAT])
    stream.feed(b"".join(map(chunk, first)))
    stream.begin(Splice(APIS[CHAT], stream.transcript, lead))
    stream.feed(b"".join(chunk(text, id="c2") for text in second) + chunk(finish="stop", id="c2") + DONE)
    assert b"c2" not in b"".join(out)
    return Answer(200, b"".join(out)).text


def test_a_replay_may_be_cut_differently_but_must_say_the_same():
    assert resumed(["ab", "c"], ["a", "bcd", "e"]) == "abcde"
    for second in (["abX", "d"], ["ab"]):
        with pytest.raises(Diverged):
            resumed(["ab", "c"], second)


def test_whitespace_that_a_template_trims_must_be_repeated_and_is_not_sent_twice():
    assert resumed(["a", "\n\n"], ["b"], lead="a\n\n") == "a\n\nb"
    assert resumed(["a", "\n\n"], ["\n", "\nb"], lead="a") == "a\n\nb"
    with pytest.raises(Diverged):  # The model would go on from another indentation than the client has.
        resumed(["a", "\n\n"], [" b"], lead="a")


def test_usage_that_only_the_proxy_asked_for_is_hidden():
    wire = chunk("a") + chunk(finish="stop")
    assert relayed(APIS[CHAT], [wire + usage_chunk() + DONE], hide_usage=True) == (wire + DONE, True)


@seeded
@given(st.sampled_from(GOOD), st.data())
async def test_a_response_is_read_whole_or_fails_however_it_is_cut(path, data):
    _, response, wire = capture(path)
    cut = data.draw(st.integers(0, len(response) - 1))
    assert check_response([response[:cut], response[cut:]]) == (True, 200, wire)
    assert not check_response([response[:cut]])[0]
    check_response([response[:cut], data.draw(st.binary(max_size=8)), response[cut:]])
