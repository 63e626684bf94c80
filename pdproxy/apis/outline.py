"""Digests of a prompt's parts, which tell what has changed between two turns without any of its text."""

import re

from msgspec import Struct
from stringzilla import find
from xxhash import xxh3_64_intdigest

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.prompt import without_billing_line

# Inside a JSON string every quote is escaped, so these match structure only.
_ROLE = b'"role"'
_SYSTEM_ROLE = re.compile(rb'"role"\s*:\s*"(?:system|developer)"')
_ROLE_COMES_FIRST = re.compile(rb'\[\s*\{\s*(?:"type"\s*:\s*"message"\s*,\s*)?"role"')
_END_OF_TEXT = re.compile(rb'"\s*\}|"cache_control"')
_MOST_SYSTEM_TURNS = 16
_OPENING_BYTES = 8192


class Outline(Struct, frozen=True, gc=False, array_like=True):
    tools: int = 0
    system: int = 0
    opening: int = 0
    """Of the first turn after the system prompt, which names a conversation that has no session.
    0 if it has a session, or no turns."""


def outline(api: Api, body: Body, *, has_session: bool = False) -> Outline:
    if api.turns_field is None:
        return Outline()
    turns, opening = body.raw(api.turns_field) or b"", 0
    system_end, first_role = _after_system_turns(turns)
    if not has_session:
        end = _END_OF_TEXT.search(turns, first_role, first_role + _OPENING_BYTES)
        opening = xxh3_64_intdigest(turns[system_end : end.start() if end else first_role + _OPENING_BYTES])
    system = without_billing_line(body.raw("system") or body.raw("instructions") or turns[:system_end])
    return Outline(xxh3_64_intdigest(body.raw("tools") or b""), xxh3_64_intdigest(system), opening)


def _after_system_turns(turns: bytes) -> tuple[int, int]:
    """Where their text has ended, and where the next turn's role stands."""
    last_system, role = 0, find(turns, _ROLE)
    for _ in range(_MOST_SYSTEM_TURNS):
        if role < 0 or not _SYSTEM_ROLE.match(turns, role):
            break
        last_system, role = role, find(turns, _ROLE, role + 1)
    role = max(role, last_system)
    return role if last_system and _ROLE_COMES_FIRST.match(turns) else last_system, role
