"""What routing sees of a prompt stays the same from turn to turn."""

import base64
import json

import pytest

from pdproxy.apis import APIS, last_resort
from pdproxy.apis.body import Body
from pdproxy.apis.prompt import read_prompt
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES

MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def read(path, body, **options):
    return read_prompt(APIS[path], Body.parse(json.dumps(body, **options).encode()))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_markers_and_the_billing_line_change_nothing(separators):
    def turn(number):
        blocks = [{"type": "text", "text": f'say "cache_control": {{}} {n}'} for n in range(3)]
        blocks[number] = MARKER | blocks[number] if number % 2 else blocks[number] | MARKER
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"},
            {"type": "text", "text": "Hi"},
        ]
        return read(
            MESSAGES,
            {"messages": [{"role": "user", "content": blocks}], "system": system},
            separators=separators,
        )

    assert turn(0) == turn(1) == turn(2)
    assert turn(0).text.count(b"cache_control") == 3


def test_a_billing_line_inside_a_system_message_is_ignored():
    one, two = (
        read(CHAT, {"messages": [{"role": "system", "content": f"x-anthropic-billing-header: {n}\nHi"}]})
        for n in "12"
    )
    assert one == two
    assert b"Hi" in one.text


@pytest.mark.parametrize(
    "wrap",
    [lambda data: {"url": "data:image/png;base64," + data}, lambda data: {"data": data, "type": "base64"}],
)
def test_media_count_as_media_and_still_tell_prompts_apart(wrap):
    one, two = (
        read(CHAT, {"messages": [wrap(data * 9000), "some words " * 500, wrap("C" * 9000)]}) for data in "AB"
    )
    assert (one.media, one.text != two.text, 5500 < len(one.text) < 5800) == (2, True, True)


def test_long_text_without_spaces_is_text():
    prompt = read(CHAT, {"messages": [{"content": "字" * 9000}]})
    assert (prompt.media, len(prompt.text) > 9000) == (0, True)


def test_token_ids_are_counted_and_salts_differ():
    assert read(COMPLETIONS, {"prompt": [5, 6, 7]}).token_ids == 3
    assert (
        read(COMPLETIONS, {"prompt": "a", "cache_salt": "x"}).salt != read(COMPLETIONS, {"prompt": "a"}).salt
    )


def tensor(shape):
    """The start of what `torch.save` writes for a tensor, given the pickle of its shape."""
    head = b"PK\x03\x04" + bytes(26) + b"archive/data.pkl\x80\x02ctorch._utils\n_rebuild_tensor_v2\n"
    return base64.b64encode(head + b"tq\x05QK\x00" + shape + bytes(60_000)).decode()


@pytest.mark.parametrize(
    ("path", "fields", "tokens"),
    [
        (COMPLETIONS, {"prompt_embeds": tensor(b"M,\x01M\x00\x10\x86")}, 300),
        (COMPLETIONS, {"prompt_embeds": [tensor(b"K\x01Jp\x11\x01\x00K\x08\x87")] * 2}, 140_000),
        (COMPLETIONS, {"prompt_embeds": "A" * 1024_000}, 1000),
        (CHAT, {"messages": [], "chat_template_kwargs": {"context": "word" * 5000}}, 5000),
        (CHAT, {"messages": [], "chat_template": "word" * 5000}, 5000),
        (RESPONSES, {"input": "", "chat_template_kwargs": {"context": ["word" * 5000]}}, 5000),
    ],
)
def test_tensors_and_a_templates_text_are_counted(path, fields, tokens):
    assert len(read(path, fields).text) / 4 == pytest.approx(tokens, rel=0.01)
    assert last_resort.prompt_tokens(APIS[path], Body.parse(json.dumps(fields).encode())) == tokens


def test_a_tensor_in_a_message_is_counted_and_a_templates_switch_keeps_the_prefix():
    part = {"type": "prompt_embeds", "data": tensor(b"M\x00\x20M\x00\x10\x86")}
    assert len(read(CHAT, {"messages": [{"role": "user", "content": [part]}]}).text) // 4 >= 8192
    plain = {"messages": [{"role": "user", "content": "Hello."}]}
    assert read(CHAT, plain | {"chat_template_kwargs": {"enable_thinking": False}}) == read(CHAT, plain)


URL = "https://example.com/cat.png"


@pytest.mark.parametrize("words", [0, 50_000])
@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": URL}}),
        (CHAT, {"type": "image_url", "image_url": {"detail": "low", "url": "data:image/png;base64,AAAA"}}),
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}}),
        (CHAT, {"type": "video_url", "video_url": {"url": URL}}),
        (RESPONSES, {"type": "input_image", "image_url": URL}),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": URL}}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "media_type": "a/b", "data": "A" * 9000}}),
    ],
)
def test_each_image_counts_once_whether_it_is_linked_or_inline(path, part, words):
    turns = [{"role": "user", "content": [{"type": "text", "text": "word " * words}, *[part] * 20]}]
    assert read(path, {APIS[path].turns_field: turns}).media == 20


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_urls_in_text_and_in_tools_are_not_media(path):
    quoted = json.dumps({"image_url": {"url": URL}, "source": {"url": URL}})
    call = {"type": "tool_use", "input": {"url": URL, "repo_url": URL}}
    tools = [{"parameters": {"properties": {"image_url": {"type": "string"}, "source": {"type": "string"}}}}]
    turns = [{"role": "user", "content": [{"type": "text", "text": quoted}, call]}]
    assert read(path, {APIS[path].turns_field: turns, "tools": tools}).media == 0
