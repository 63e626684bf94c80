"""The bytes of a request's prompt, from which routing estimates its length and finds its cached prefix.

Parts that an engine does not tokenize as text are taken out: cache markers, Claude Code's billing line,
and inline media. Replicas compare fingerprints of the result, so these rules are a stored format.
"""

import re
from itertools import islice
from typing import NamedTuple

import xxhash
from stringzilla import contains, find  # They search several times as fast as the methods of bytes.

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.unseen import TEMPLATE_FIELDS, embedded_tokens

SALT_FIELDS = ("cache_salt", "extra_key", "lora_path")
"""Requests that differ in any of these share no cache."""
_NO_SALT = b"," * len(SALT_FIELDS)
_UNSEEN_FIELDS = (*TEMPLATE_FIELDS, "prompt_embeds")
_SWITCHES_BYTES = 256
"""Template arguments up to this size are switches, such as `enable_thinking`, that keep most of a prefix."""

# Inside a JSON string every quote is escaped, so patterns with a bare quote match structure only.
_MARKER = b'"cache_control"'
_MARKER_FIELD = re.compile(rb'"cache_control"\s*:\s*(?:\{[^{}]{0,200}\}|null)(\s*,\s*)?')
_BILLING = b'"x-anthropic-billing-header:'
_BILLING_BLOCK = re.compile(rb'\{[^{}\[]*(?<!\\)"x-anthropic-billing-header:[^"\\]*"[^{}]*\}\s*,\s*')
_BILLING_LINE = re.compile(rb'(?<=")(?<!\\")x-anthropic-billing-header:[^"\\]*(?:\\n)*')
_BILLING_WITHIN_BYTES = 512
_MEDIA_OPENING = re.compile(rb'"data:|"(?:file_)?data"\s*:\s*"[^"]{5}\Z')
_MEDIA_STRIDE_BYTES = 2048
_STRIDES_OF_TEXT = re.compile(rb"(?:.{1792}(?=[^ ]{0,255} ).{256})*", re.DOTALL)
"""Each of them has a space in its last 256 bytes."""
_MAX_MARKERS = 1000
_OPENAI_LINK = re.compile(
    rb'"(?:image|video|audio|file)_url"\s*:\s*(?:\{[^{}]{0,100}?"url"\s*:\s*)?"\w{2,8}:'
)
_ANTHROPIC_LINK = re.compile(rb'"source"\s*:\s*\{[^{}]{0,100}?"(?:url|data)"\s*:\s*"')
_LINK_WINDOW_BYTES = 32 * 1024


class PromptText(NamedTuple):
    text: bytes
    media: int
    """The number of images, sounds, videos and files. A large inline one is a short digest in `text`."""
    token_ids: int
    salt: bytes


def read_prompt(api: Api, body: Body) -> PromptText:
    parts = [without_billing_line(raw) for field in api.prompt_fields if (raw := body.raw(field))]
    text, media = _without_media(b"".join(parts))
    if media or not body.fields.keys().isdisjoint(_UNSEEN_FIELDS):
        text = _unseen_text(body, parts[-1] if media else b"") + text
    if api.turns_field is not None:
        media += _count_links(api, text)
    salt = _NO_SALT
    if not body.fields.keys().isdisjoint(SALT_FIELDS):
        salt = b"".join([body.raw(field) or b"," for field in SALT_FIELDS])
    return PromptText(_without_markers(text), media, api.token_ids(body), salt)


def strip_billing_line(api: Api, body: Body) -> Body:
    """Remove the first line of Claude Code's system prompt, which changes every turn and defeats caching."""
    return body.edited(
        {key: without_billing_line(raw) for key in api.prompt_fields if (raw := body.raw(key))}
    )


def truncates(body: Body) -> bool:
    """Whether the engine may cut the prompt short, so that its count says nothing about the text sent."""
    return bool(body.raw("truncate_prompt_tokens")) or body.text("truncation") == "auto"


def _unseen_text(body: Body, turns: bytes) -> bytes:
    """A template's own text, and four bytes of a digest for each token that is given as a tensor."""
    texts = [raw for field in TEMPLATE_FIELDS if len(raw := body.raw(field) or b"") > _SWITCHES_BYTES]
    return b"".join(texts) + xxhash.xxh32_digest(body.raw("prompt_embeds") or b"") * embedded_tokens(
        body, turns
    )


def _count_links(api: Api, text: bytes) -> int:
    """The media that `text` names by URL, or holds inline in too few bytes for `_without_media` to notice.

    The middle of a long prompt is searched only if its first or last 32 kB, where the new turns are,
    holds such a field.
    """
    hint, link = (b'"source"', _ANTHROPIC_LINK) if api.name == "messages" else (b'_url"', _OPENAI_LINK)
    if find(text, hint, 0, _LINK_WINDOW_BYTES) < 0 and find(text, hint, -_LINK_WINDOW_BYTES) < 0:
        return 0
    return sum(1 for _ in islice(link.finditer(text), _MAX_MARKERS))


def without_billing_line(raw: bytes) -> bytes:
    head = raw[:_BILLING_WITHIN_BYTES]
    if not contains(head, _BILLING):
        return raw
    whole_block = _BILLING_BLOCK.search(head)
    found = whole_block if whole_block and b'"role"' not in whole_block[0] else _BILLING_LINE.search(raw)
    return raw[: found.start()] + raw[found.end() :] if found and found.start() < len(head) else raw


def _without_markers(text: bytes) -> bytes:
    kept: list[bytes] = []
    start = 0
    while len(kept) < _MAX_MARKERS and (at := find(text, _MARKER, start)) >= 0:
        field = _MARKER_FIELD.match(text, at)
        end = field.end() if field else at + len(_MARKER)
        kept.append(text[start:at] if field and field[1] else text[start:at].rstrip(b", \t\r\n"))
        start = end
    return b"".join([*kept, text[start:]]) if kept else text


def _without_media(text: bytes) -> tuple[bytes, int]:
    """Base64 has no spaces, so a look every few kilobytes finds all media large enough to matter."""
    kept: list[bytes] = []
    start = at = 0
    while plain := _STRIDES_OF_TEXT.match(text, at):
        if (at := plain.end() + _MEDIA_STRIDE_BYTES) >= len(text):
            break
        opening, closing = text.rfind(b'"', start, at), text.find(b'"', at)
        if opening < 0 or closing < 0:
            break
        if closing - opening > 1024 and _MEDIA_OPENING.search(text, max(0, opening - 24), opening + 6):
            kept += (
                text[start:opening],
                xxhash.xxh3_64_hexdigest(memoryview(text)[opening:closing]).encode(),
            )
            start = closing
        at = closing
    return (b"".join([*kept, text[start:]]), len(kept) // 2) if kept else (text, 0)
