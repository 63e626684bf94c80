"""Amounts of money as whole numbers, so that no sum is ever rounded."""

from decimal import Decimal

PRICE_PLACES = 9
_PLACES = PRICE_PLACES + 6
"""Amounts are in units of 10**-15 of the currency, which is the least that one token can cost."""


def per_token(price_per_million: Decimal) -> int:
    return int(price_per_million.scaleb(PRICE_PLACES))


def to_text(amount: int) -> str:
    whole, fraction = divmod(amount, 10**_PLACES)
    return f"{whole}.{fraction:0{_PLACES}d}".rstrip("0").rstrip(".")


def from_text(text: str) -> int:
    whole, _, fraction = text.partition(".")
    if not (whole + fraction).isdigit() or len(fraction) > _PLACES:
        raise ValueError(f"{text!r} is not an amount of money")
    return int(whole + fraction.ljust(_PLACES, "0"))
