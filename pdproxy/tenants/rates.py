"""Token buckets for the tenants' rate limits. No I/O: `SharedRates` exchanges them with Redis.

A bucket is kept as a debt in seconds. Spending adds the time that the tenant's rate needs to earn that
much, the debt shrinks as time passes, and a tenant may owe up to a minute. At 600 tokens a minute, spending
100 tokens adds 10 s. So one number is a whole bucket, and Redis can add up the replicas' spending without
knowing the rates.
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

    def wait_s(self, bucket: Bucket, now: float, refund: int = 0) -> float:
        """How long until the bucket has room for one more, if it got `refund` back. 0 if it has room now."""
        one_s = min(WINDOW_S, self._seconds(bucket, 1))
        over_s = self._debt_s(bucket, now) - self._seconds(bucket, refund) + one_s - WINDOW_S
        return over_s if over_s > _ROUNDING_S else 0.0

    def spend(self, bucket: Bucket, amount: int, now: float, refund_s: float = 0.0) -> float:
        """It may overdraw, so that a prompt larger than the bucket is served. Returns the added debt."""
        seconds = self._seconds(bucket, amount) - refund_s
        self._paid_at[bucket.name] = now + max(0.0, self._debt_s(bucket, now) + seconds)
        if self.on_spend is not None:
            self.on_spend(bucket.name, seconds)
        return seconds

    def debts_s(self, now: float) -> dict[str, float]:
        self._paid_at = {bucket: at for bucket, at in self._paid_at.items() if at > now}
        return {bucket: at - now for bucket, at in self._paid_at.items()}

    def adopt(self, debts_s: Iterable[tuple[str, float]], unsent_s: Mapping[str, float], now: float) -> None:
        """Take all replicas' debts, and add what was spent here while they were on their way."""
        for bucket, debt_s in debts_s:
            self._paid_at[bucket] = now + debt_s + unsent_s.get(bucket, 0.0)

    def _seconds(self, bucket: Bucket, amount: int) -> float:
        return self.weight * amount * WINDOW_S / bucket.per_minute

    def _debt_s(self, bucket: Bucket, now: float) -> float:
        return max(0.0, self._paid_at.get(bucket.name, now) - now)
