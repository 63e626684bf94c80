"""Usage added up by day, tenant and model, and shown as JSON or CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from pdproxy.apis.tiers import FLEX
from pdproxy.billing import money
from pdproxy.billing.records import Record

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Heading(NamedTuple):
    day: str
    tenant: str
    model: str
    currency: str


class Sums(msgspec.Struct):
    """Also the stored form in Redis."""

    requests: int = 0
    failed_requests: int = 0
    estimated_requests: int = 0
    unpriced_requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    session_input_tokens: int = 0
    session_cached_tokens: int = 0
    amount: int = 0
    flex_requests: int = 0
    flex_amount: int = 0

    def count(self, record: Record) -> None:
        self.requests += 1
        self.failed_requests += record.outcome not in ("ok", "client_closed")
        self.estimated_requests += record.estimated
        self.input_tokens += record.input_tokens
        self.cached_tokens += record.cached_tokens
        self.output_tokens += record.output_tokens
        if record.session:
            self.session_input_tokens += record.input_tokens
            self.session_cached_tokens += record.cached_tokens
        amount = 0 if record.cost is None else money.from_text(record.cost)
        self.unpriced_requests += record.cost is None
        self.amount += amount
        if record.service_tier == FLEX:
            self.flex_requests += 1
            self.flex_amount += amount

    def add(self, other: "Sums") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


def heading_of(record: Record) -> Heading:
    return Heading(record.time[:10], record.tenant, record.model, record.currency)


def table(parts: Iterable[tuple[Heading, Sums]], *, by_model: bool) -> list[dict[str, Any]]:
    """A row for each day and tenant, in order. Currencies are never added to each other."""
    totals: defaultdict[Heading, Sums] = defaultdict(Sums)
    for heading, sums in parts:
        totals[heading if by_model else heading._replace(model="")].add(sums)
    return [_row(heading, totals[heading], by_model) for heading in sorted(totals)]


def _row(heading: Heading, sums: Sums, by_model: bool) -> dict[str, Any]:
    other_input = sums.input_tokens - sums.session_input_tokens
    other_cached = sums.cached_tokens - sums.session_cached_tokens
    counts = msgspec.structs.asdict(sums)
    cost, flex_cost = (money.to_text(counts.pop(name)) for name in ("amount", "flex_amount"))
    flex_requests = counts.pop("flex_requests")
    return {
        "day": heading.day,
        "tenant": heading.tenant,
        **({"model": heading.model} if by_model else {}),
        **counts,
        "hit_ratio": _ratio(sums.cached_tokens, sums.input_tokens),
        "hit_ratio_with_session": _ratio(sums.session_cached_tokens, sums.session_input_tokens),
        "hit_ratio_without_session": _ratio(other_cached, other_input),
        "cost": cost,
        "currency": heading.currency,
        "flex_requests": flex_requests,
        "flex_cost": flex_cost,
    }


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None


def to_csv(rows: list[dict[str, Any]], *, by_model: bool) -> bytes:
    """With a byte order mark, without which Excel misreads names that are not ASCII."""
    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons cannot cut a formula out of a name.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    csv.writer(text).writerow(_row(Heading("", "", "", ""), Sums(), by_model))
    writer.writerows(map(_inert, row.values()) for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that looks like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
