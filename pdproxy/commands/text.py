"""Figures and lines for a terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from pdproxy.common.words import printable

UNKNOWN = "unknown"


def show(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(line: str) -> None:
    """Warnings and progress go to standard error, so that standard output holds only the result."""
    print(printable(line), file=sys.stderr)


def count(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds / 60:.1f} min"
