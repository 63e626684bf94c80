"""What a request is charged for, and the line that says so in the usage file."""

from typing import Literal, NamedTuple

import msgspec

from pdproxy.apis.tiers import DEFAULT
from pdproxy.apis.usage import Charge
from pdproxy.billing import money
from pdproxy.billing.settings import Rates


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
    group: str = ""
    version: str = ""
    """Those of the engine that wrote the answer."""
    service_tier: str = DEFAULT


class Tariff(NamedTuple):
    """A price as the amounts for one token."""

    input: int
    cached_input: int
    output: int

    @classmethod
    def of(cls, price: Rates) -> "Tariff":
        cached = price.input if price.cached_input is None else price.cached_input
        return cls(*map(money.per_token, (price.input, cached, price.output)))

    def cost(self, charge: Charge) -> int:
        return (
            (charge.input_tokens - charge.cached_tokens) * self.input
            + charge.cached_tokens * self.cached_input
            + charge.output_tokens * self.output
        )
