"""What a request is charged for, and the line that says so in the usage file."""

from typing import Literal, NamedTuple

import msgspec

from pdproxy.billing import money
from pdproxy.billing.settings import Price
from pdproxy.flow.report import Report


class Record(msgspec.Struct, kw_only=True):
    """A stored format. Fields may be added; any other change needs a new version."""

    pdproxy_usage: Literal[1] = 1
    id: str
    """Unique, unlike `request_id`, which a client may choose."""
    time: str
    """When the request ended, in UTC."""
    request_id: str
    tenant: str
    model: str
    route: str
    status: int
    outcome: str
    session: bool
    input_tokens: int
    """The whole prompt, cached tokens included."""
    cached_tokens: int
    output_tokens: int
    estimated: bool
    cost: str | None
    """None for a model without a price."""
    currency: str


class Charge(NamedTuple):
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False


class Tariff(NamedTuple):
    """A price as the amounts for one token."""

    input: int
    cached_input: int
    output: int

    @classmethod
    def of(cls, price: Price) -> "Tariff":
        cached = price.input if price.cached_input is None else price.cached_input
        return cls(*map(money.per_token, (price.input, cached, price.output)))

    def cost(self, charge: Charge) -> int:
        return (
            (charge.input_tokens - charge.cached_tokens) * self.input
            + charge.cached_tokens * self.cached_input
            + charge.output_tokens * self.output
        )


def charge_for(report: Report) -> Charge:
    """The flow has already made one usage of all the attempts, slices and resumes."""
    if not _chargeable(report):
        return Charge()
    usage = report.usage
    prompt = usage.prompt if usage.prompt is not None else report.prompt.tokens if report.prompt else 0
    estimated = report.usage_is_estimate or report.outcome != "ok" or usage.prompt is None
    cached = usage.cached
    if cached is None:  # Nobody should lose the discount because the engine's count never came.
        cached = report.expected_cached_tokens if estimated else 0
    return Charge(prompt, min(cached, prompt), usage.output or 0, estimated)


def _chargeable(report: Report) -> bool:
    if report.outcome == "ok":
        return report.prompt is not None or report.usage.prompt is not None
    if report.events_sent or report.usage_is_estimate:
        return True
    # A client that leaves after its prompt was computed pays for the prompt, unless we had failed it.
    return report.outcome == "client_closed" and report.usage.prompt is not None and not report.retries
