"""The `<name>` placeholders in a declared handshake's values."""

import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from pdproxy.engines.base import Peer, Request

ANSWER = "answer."

_PLACEHOLDER = re.compile(r"<<|<([\w.-]+)>")
"""`<<` stands for a plain `<`."""
_GETTERS = {"id": attrgetter("request.id"), "number": attrgetter("request.number")} | {
    f"{role}.{part}": attrgetter(f"{role}.{part}")
    for role in ("prefill", "decode")
    for part in ("url", "host", "bootstrap_port", "rank")
}


class Missing(Exception):
    """Prefill's answer lacks a value that the decode leg needs."""


class Values(NamedTuple):
    request: Request
    prefill: Peer
    decode: Peer
    answer: Any = None

    def named(self, name: str) -> Any:
        if name in _GETTERS:
            return _GETTERS[name](self)
        value = self.answer
        try:
            for step in name.removeprefix(ANSWER).split("."):
                value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            raise Missing from None
        if value is None or value == {}:
            raise Missing
        return value


def fill(template: Any, values: Values) -> Any:
    """A placeholder that is the whole string keeps its value's type."""
    if isinstance(template, dict):
        return {key: fill(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [fill(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if (whole := _PLACEHOLDER.fullmatch(template)) and whole[1]:
        return values.named(whole[1])
    return _PLACEHOLDER.sub(lambda found: str(values.named(found[1])) if found[1] else "<", template)


def names_in(template: Any) -> Iterator[str]:
    """Raises ValueError at a name that has no value."""
    if isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from names_in(item)
    elif isinstance(template, str):
        for name in filter(None, _PLACEHOLDER.findall(template)):
            if name not in _GETTERS and not name.startswith(ANSWER):
                known = ", ".join(f"<{each}>" for each in (*_GETTERS, f"{ANSWER}FIELD"))
                raise ValueError(f"<{name}> has no value: choose from {known}, or write << for a plain <")
            yield name
