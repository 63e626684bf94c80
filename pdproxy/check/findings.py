"""What a check has found, and how that is printed."""

import textwrap
from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from pdproxy.common.words import plural, printable

_WIDTH = 110


class Level(StrEnum):
    OK = "ok"
    TIP = "tip"
    """Nothing is wrong, but an engine flag would help."""
    WARN = "warn"
    """Requests get their answers, but something is lost."""
    FAIL = "FAIL"


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    fix: str = ""


def ok(subject: str, text: str) -> Finding:
    return Finding(Level.OK, subject, text)


def tip(subject: str, text: str, fix: str) -> Finding:
    return Finding(Level.TIP, subject, text, fix)


def warn(subject: str, text: str, fix: str) -> Finding:
    return Finding(Level.WARN, subject, text, fix)


def fail(subject: str, text: str, fix: str) -> Finding:
    return Finding(Level.FAIL, subject, text, fix)


class Printout:
    """Findings are printed as they come, since a request to a broken pair can take a while."""

    def __init__(self) -> None:
        self.counts: Counter[Level] = Counter()

    def heading(self, text: str) -> None:
        print(printable(text), flush=True)

    def add(self, finding: Finding) -> None:
        self.counts[finding.level] += 1
        lines = [_wrapped(f"  {finding.level:<5} ", f"{finding.subject}: {finding.text}")]
        if finding.fix:
            lines.append(_wrapped(f"        {'Try' if finding.level is Level.TIP else 'Fix'}: ", finding.fix))
        print(*lines, sep="\n", flush=True)

    def conclude(self) -> int:
        """Returns the exit status."""
        failures, warnings = self.counts[Level.FAIL], self.counts[Level.WARN]
        print(f"\n{plural(failures, 'problem')}, {plural(warnings, 'warning')}.")
        return 1 if failures else 0


def _wrapped(lead: str, text: str) -> str:
    lines = textwrap.wrap(
        printable(" ".join(text.split())), _WIDTH - len(lead), break_long_words=False, break_on_hyphens=False
    )
    return lead + f"\n{' ' * len(lead)}".join(lines)
