"""Figures and tables for a terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

UNKNOWN = "unknown"


def show(lines: Iterable[str]) -> None:
    print("\n".join(map(_printable, lines)))


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(line: str) -> None:
    """Warnings and progress go to standard error, so that standard output holds only the result."""
    print(_printable(line), file=sys.stderr)


def count(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds / 60:.1f} min"


def _printable(line: str) -> str:
    """Clients and engines choose some of the text, and must not be able to send the terminal commands."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
