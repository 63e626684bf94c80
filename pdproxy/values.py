"""Types of settings that take a value as people write it."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, SecretStr

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else value


def _as_text(value: Any) -> Any:
    return str(value).strip() if isinstance(value, str | int) else value


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key is one line of printable ASCII, and not empty")
    return key


Listed = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, or one string with commas between the items."""

Key = Annotated[SecretStr, BeforeValidator(_as_text), AfterValidator(_fit_for_a_header)]
