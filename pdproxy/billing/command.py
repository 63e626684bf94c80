"""`pdproxy usage`: adds up usage files, in the form that `/admin/usage` has."""

import argparse
import gzip
import io
import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from functools import partial
from pathlib import Path

import msgspec

from pdproxy.billing.records import Record
from pdproxy.billing.totals import Heading, Sums, heading_of, table, to_csv
from pdproxy.common.text import NOT_TEXT

_DECODER = msgspec.json.Decoder(Record)
_OPENING = b'{"pdproxy_usage":'


class _BadInput(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="Usage files, plain or gzipped.")
    day = partial(parser.add_argument, type=_day, metavar="YYYY-MM-DD")
    day("--from", dest="first", default=date.min, help="The first day, in UTC.")
    day("--to", dest="last", default=date.max, help="The last day.")
    parser.add_argument("--tenant", help="Only this tenant.")
    parser.add_argument("--by", choices=("tenant", "model"), default="tenant", help="`model` adds a column.")
    parser.add_argument("--format", choices=("csv", "json"), default="csv")


def main(args: argparse.Namespace) -> int:
    try:
        if args.first > args.last:
            raise _BadInput("--from is after --to")
        totals = _add_up(args.files)
    except _BadInput as error:
        print(f"pdproxy: {error}", file=sys.stderr)
        return 2
    wanted = (
        (heading, sums)
        for heading, sums in totals.items()
        if str(args.first) <= heading.day <= str(args.last) and args.tenant in (None, heading.tenant)
    )
    by_model = args.by == "model"
    rows = table(wanted, by_model=by_model)
    if args.format == "csv":
        sys.stdout.buffer.write(to_csv(rows, by_model=by_model))
    else:
        print(json.dumps({"totals": rows}, indent=2))
    return 0


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write `{text}` as a day such as 2026-12-31") from None


def _add_up(files: list[Path]) -> dict[Heading, Sums]:
    """A record counts once, however many of the files hold it."""
    totals: defaultdict[Heading, Sums] = defaultdict(Sums)
    # One bit for each record's id, since a month can have billions of records.
    seen: defaultdict[tuple[str, int], int] = defaultdict(int)
    for file in files:
        for number, line in _lines(file):
            try:
                record = _DECODER.decode(line)
                writer, _, count = record.id.rpartition("-")
                page, bit = divmod(int(count), 4096)
                if not seen[writer, page] >> bit & 1:
                    seen[writer, page] |= 1 << bit
                    totals[heading_of(record)].count(record)
            except ValueError as error:
                if isinstance(error, msgspec.ValidationError) or not _is_torn(line):
                    is_text = line.decode(errors="ignore").encode() == line
                    problem = f"not a version 1 usage record: {error}" if is_text else NOT_TEXT
                    raise _BadInput(f"{file}, line {number}: {problem}") from None
                print(f"pdproxy: {file}, line {number}: skipped, as it was cut short", file=sys.stderr)
    return totals


def _is_torn(line: bytes) -> bool:
    return (line.startswith(_OPENING) or _OPENING.startswith(line)) and not line.endswith(b"}")


def _lines(file: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as raw:
            # A crash can leave zeros anywhere, or cut a line inside a character, so bad bytes are passed on.
            encoding = json.detect_encoding(raw.peek(4)[:4].lstrip(b"\0"))
            for number, text in enumerate(io.TextIOWrapper(raw, encoding, "surrogateescape"), 1):
                if line := text.strip(" \t\n\0\ufeff"):
                    yield number, line.encode(errors="surrogateescape")
    except UnicodeError:
        raise _BadInput(f"{file}: {NOT_TEXT}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise _BadInput(f"{file}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
