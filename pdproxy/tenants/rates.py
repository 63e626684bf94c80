"""Tenants' rates, as debts that time pays off. No I/O: `SharedRates` exchanges the debts with Redis.

Spending adds the seconds that the tenant's rate needs to earn it, and a tenant may owe up to a minute.
So one number is a whole token bucket, and adding up the replicas' spending needs no knowledge of the rates.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

WINDOW_S = 60.0
_ROUNDING_S = 1e-6


class Bucket(NamedTuple):
    name: str
    """It includes the rate, so that a debt at one rate does not outlive a change to another."""
    unit: str
    per_minute: int

    @classmethod
    def of(cls, tenant: str, unit: str, per_minute: int | None) -> "Bucket | None":
        return cls(f"{unit}/{per_minute}/{tenant}", unit, per_minute) if per_minute else None


class Rates:
    """Debts by the bucket's name. Times are on this process's clock."""

    def __init__(self) -> None:
        self.weight = 1
        """The number of replicas while they cannot reach Redis, so that each allows only its share."""
        self.on_spend: Callable[[str, float], None] | None = None
        self._paid_at: dict[str, float] = {}

    def wait_s(self, bucket: Bucket, now: float) -> float:
        """How long until the bucket has room for one more. 0 if it has now."""
        one_s = min(WINDOW_S, self.weight * WINDOW_S / bucket.per_minute)
        over_s = self._debt_s(bucket, now) + one_s - WINDOW_S
        return over_s if over_s > _ROUNDING_S else 0.0

    def spend(self, bucket: Bucket, amount: int, now: float) -> None:
        """It may overdraw, so that a prompt larger than the bucket is served. Below 0 is a refund."""
        seconds = self.weight * amount * WINDOW_S / bucket.per_minute
        self._paid_at[bucket.name] = now + max(0.0, self._debt_s(bucket, now) + seconds)
        if self.on_spend is not None:
            self.on_spend(bucket.name, seconds)

    def debts_s(self, now: float) -> dict[str, float]:
        return {bucket: at - now for bucket, at in self._paid_at.items() if at > now}

    def adopt(self, debts_s: Iterable[tuple[str, float]], unsent_s: Mapping[str, float], now: float) -> None:
        """Take all replicas' debts, and add what was spent here while they were on their way."""
        for bucket, debt_s in debts_s:
            self._paid_at[bucket] = now + debt_s + unsent_s.get(bucket, 0.0)

    def _debt_s(self, bucket: Bucket, now: float) -> float:
        return max(0.0, self._paid_at.get(bucket.name, now) - now)
