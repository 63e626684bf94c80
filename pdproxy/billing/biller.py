"""Turns each finished request into one usage record."""

import itertools
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import msgspec

from pdproxy.apis.tiers import DEFAULT, FLEX
from pdproxy.billing import money
from pdproxy.billing.records import Record, Tariff
from pdproxy.billing.settings import Price
from pdproxy.billing.usage_file import UsageFile
from pdproxy.flow.record import AccessRecord

ANY_MODEL = "*"


class Biller:
    def __init__(self, writer: str, file: UsageFile | None, count: Callable[[Record], None]) -> None:
        self._writer = writer
        self._currency = ""
        self._file = file
        self._count = count
        self._numbers = itertools.count(1)
        self._tariffs: dict[str, dict[str, Tariff]] = {DEFAULT: {}, FLEX: {}}

    def set_prices(self, prices: Mapping[str, Price], currency: str) -> None:
        self._currency = currency
        self._tariffs[DEFAULT] = {model: Tariff.of(price) for model, price in prices.items()}
        self._tariffs[FLEX] = {model: Tariff.of(price.flex or price) for model, price in prices.items()}

    def bill(self, access: AccessRecord) -> None:
        """An adapter that has no price of its own has its parent's."""
        charge, tier = access.charge, FLEX if access.flex else DEFAULT
        tariffs, model = self._tariffs[tier], access.model or access.base_model
        tariff = tariffs.get(model) or tariffs.get(access.base_model) or tariffs.get(ANY_MODEL)
        record = Record(
            id=f"{self._writer}-{next(self._numbers)}",
            time=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            request_id=access.id,
            tenant=access.tenant,
            model=model,
            route=access.route,
            status=access.status,
            outcome=access.outcome,
            session=access.session is not None,
            input_tokens=charge.input_tokens,
            cached_tokens=charge.cached_tokens,
            output_tokens=charge.output_tokens,
            estimated=charge.estimated,
            cost=money.to_text(tariff.cost(charge)) if tariff else None,
            currency=self._currency,
            group=access.group,
            version=access.version,
            service_tier=tier,
        )
        self._count(record)
        if self._file is not None:
            self._file.append(msgspec.json.encode(record) + b"\n")
