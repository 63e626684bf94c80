"""`GET /admin/usage`."""

from datetime import date

from aiohttp import web

from pdproxy.apis.errors import Refusal, busy
from pdproxy.billing.running import RunningTotals, today
from pdproxy.billing.totals import table, to_csv
from pdproxy.ledger.client import REDIS_ERRORS

_PARAMETERS = ("from", "to", "tenant", "by", "format")


async def get_usage(request: web.Request, totals: RunningTotals) -> web.Response:
    query = request.query
    if query.keys() - _PARAMETERS:  # A misspelt filter would show other tenants' bills.
        raise _invalid(f"The parameters are {', '.join(_PARAMETERS)}.")
    last = _day(request, "to", today())
    first = _day(request, "from", last.replace(day=1))
    if first > last:
        raise _invalid("`from` is after `to`.")
    by_model = _choice(request, "by", "tenant", "model") == "model"
    as_csv = _choice(request, "format", "json", "csv") == "csv"
    try:
        parts = await totals.read(first, last)
    except REDIS_ERRORS:
        message = "Redis holds the totals, and does not answer. `pdproxy usage FILE` adds up a usage file."
        raise busy(503, "redis_unreachable", message) from None
    if "tenant" in query:
        parts = [(heading, sums) for heading, sums in parts if heading.tenant == query["tenant"]]
    rows = table(parts, by_model=by_model)
    if as_csv:
        headers = {"Content-Disposition": f'attachment; filename="usage-{first}-to-{last}.csv"'}
        body = to_csv(rows, by_model=by_model)
        return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)
    return web.json_response({"from": str(first), "to": str(last), "totals": rows})


def _day(request: web.Request, name: str, default: date) -> date:
    try:
        return date.fromisoformat(request.query[name]) if name in request.query else default
    except ValueError:
        raise _invalid(f"`{name}` is a day in UTC, such as {today()}.") from None


def _choice(request: web.Request, name: str, *choices: str) -> str:
    if (value := request.query.get(name, choices[0]).lower()) not in choices:
        raise _invalid(f"`{name}` is {' or '.join(choices)}.")
    return value


def _invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)
