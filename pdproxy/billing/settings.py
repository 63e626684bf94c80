"""Settings of prices, usage records and traces."""

from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pdproxy.billing.money import PRICE_PLACES
from pdproxy.common.values import Key


def _as_decimal(value: Any) -> Decimal:
    try:
        return Decimal(str(value))  # YAML's 0.1 is the float nearest to it, and prints as it was written.
    except InvalidOperation:
        raise ValueError("a price is a plain number with a decimal point, such as 0.60") from None


PerMillion = Annotated[
    Decimal, Field(ge=0, lt=10**12, decimal_places=PRICE_PLACES), BeforeValidator(_as_decimal)
]


class Rates(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: PerMillion = Field(description="The price of a million prompt tokens that were not cached.")
    cached_input: PerMillion | None = Field(
        None,
        description="The price of a million cached prompt tokens. It is the same as `input` when this is "
        "not set.",
    )
    output: PerMillion = Field(description="The price of a million output tokens.")


class Price(Rates):
    flex: Rates | None = Field(
        None, description="The prices for flex requests. They are the ordinary ones when this is not set."
    )


class BillingSettings(BaseModel):
    prices: dict[str, Price] = Field(
        {}, description="Set each model's prices. The name `*` stands for all other models."
    )
    currency: str = Field("USD", pattern=r"^\w{1,16}$", description="The prices are in this currency.")
    usage_file: Path | None = Field(None, description="Append each request's tokens and cost to this file.")
    usage_keep_days: int = Field(
        93, ge=2, le=3660, description="`/admin/usage` keeps each day's totals for this many days."
    )
    record: Path | None = Field(
        None,
        description="Append a trace of the traffic to this file, for `pdsim` to replay. The trace holds no "
        "text.",
    )
    record_salt: Key | None = Field(
        None,
        description="Hash the trace's ids with this secret. Set it if traces from several replicas or runs "
        "are to be joined.",
    )

    @model_validator(mode="after")
    def _two_files(self) -> Self:
        if self.record and self.usage_file and self.record.resolve() == self.usage_file.resolve():
            raise ValueError("record and usage_file name the same file; give each its own")
        return self
