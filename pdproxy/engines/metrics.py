"""The one reader of an engine's Prometheus text.

It looks only at the series that are asked for. `prometheus_client` parses them all, which takes far longer
(see Overhead in docs/results.md), and a busy server is read up to ten times a second.
"""

import re
from typing import NamedTuple

_LABEL = re.compile(r'(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


def samples(raw: bytes, names: str) -> list[Sample]:
    """`names` is a regular expression without groups. Raises ValueError at a value that is no number."""
    found = re.findall(rb"\n(%b)(?:\{(.*)\})? (\S+)" % names.encode(), b"\n" + raw)
    return [
        Sample(name.decode(), dict(_LABEL.findall(labels.decode(errors="replace"))), float(value))
        for name, labels, value in found
    ]
