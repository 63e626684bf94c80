"""The prefill endpoints that a request's header may name. No I/O."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

_NAME = r"[a-z0-9_][a-z0-9_-]{0,62}(?:\.[a-z0-9_][a-z0-9_-]{0,62}){0,16}"
_TARGET = re.compile(rf"(?:http://)?({_NAME}|\[[0-9a-f:.]{{2,45}}\]):([1-9][0-9]{{0,4}})/?")
_HOST_RULE = re.compile(rf"(?:\*\.)?{_NAME}")
_MAX_PORT = 65535

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class AllowList:
    def __init__(self, rules: Iterable[str]) -> None:
        self._rules = [_read_rule(rule) for rule in rules]

    def url_of(self, target: str) -> str | None:
        """The URL of an allowed `HOST:PORT`. Names are never resolved, so none can pass as an address."""
        found = _TARGET.fullmatch(target.strip().lower())
        if found and any(int(found[2]) == port and _covers(rule, found[1]) for rule, port in self._rules):
            return f"http://{found[1]}:{found[2]}"
        return None


def _read_rule(text: str) -> tuple[Network | str, int]:
    host, _, port = text.strip().lower().removeprefix("http://").rstrip("/").rpartition(":")
    if port.isdecimal() and 0 < int(port) <= _MAX_PORT:
        try:
            return ipaddress.ip_network(host.replace("[", "").replace("]", ""), strict=False), int(port)
        except ValueError:
            if _HOST_RULE.fullmatch(host) and not host.rpartition(".")[2].isdecimal():
                return host, int(port)
    raise ValueError("write HOST:PORT, *.DOMAIN:PORT or NETWORK/BITS:PORT, such as 10.4.0.0/16:8000")


def _covers(rule: Network | str, host: str) -> bool:
    if isinstance(rule, str):
        return host.endswith(rule[1:]) if rule.startswith("*") else host == rule
    try:
        address = ipaddress.IPv6Address(host[1:-1]) if host[0] == "[" else ipaddress.IPv4Address(host)
    except ValueError:
        return False
    return address in rule


def _checked(rule: str) -> str:
    _read_rule(rule)
    return rule


Allowed = Annotated[str, AfterValidator(_checked)]
