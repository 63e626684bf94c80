"""Types of settings that take a value as people write it."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from yarl import URL

T = TypeVar("T")
_HOST = re.compile(r"[\w.:%-]+")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else [value] if isinstance(value, dict | int) else value


def _as_text(value: Any) -> Any:
    return str(value).strip() if isinstance(value, str | int) else value


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key is one line of printable ASCII, and not empty")
    return key


def canonical_url(text: str) -> str:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:  # Its message can quote a password.
        url = URL()
    if url.user or url.password:
        raise ValueError("keep credentials out of the URL; keys have settings of their own")
    plain = url.scheme in ("http", "https") and url.port and not url.query_string
    if not (plain and url.raw_host and _HOST.fullmatch(url.raw_host)):
        raise ValueError("a URL looks like http://host:8000")
    return str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")


Url = Annotated[str, AfterValidator(canonical_url)]
"""A server's address, without a trailing slash or `/v1`."""

Port = Annotated[int, Field(ge=1, le=65535)]

Listed = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, or one string with commas between the items."""

Key = Annotated[SecretStr, BeforeValidator(_as_text), AfterValidator(_fit_for_a_header)]
