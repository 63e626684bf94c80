"""A table for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], indent: str = "  ", numbers_from: int | None = None) -> list[str]:
    """Its lines. The columns from `numbers_from` on are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = len(widths) if numbers_from is None else numbers_from
    aligned = (
        [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows
    )
    return [indent + "  ".join(cells).rstrip() for cells in aligned]
