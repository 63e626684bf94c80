"""Settings of the shared ledger."""

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from pdproxy.ledger.url import parse_url


class RedisSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    redis_url: SecretStr | None = Field(
        default=None,
        description="Share load and sessions with other replicas through this Redis. The URL starts with "
        "redis://, redis+sentinel:// or redis+cluster://, with rediss in place of redis for "
        "TLS. Without it, the ledger is in this process's memory.",
    )
    redis_prefix: str = Field(
        default="pdproxy",
        description="Start every Redis key with this prefix. Replicas that have the same prefix act as one "
        "router.",
    )
    redis_wait_s: float = Field(
        default=0.075,
        gt=0,
        le=10,
        description="How long a request waits for Redis before it goes where this replica chose.",
    )

    @field_validator("redis_url")
    @classmethod
    def _usable_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None or not url.get_secret_value().strip():
            return None
        parse_url(url.get_secret_value())
        return url

    @field_validator("redis_prefix")
    @classmethod
    def _usable_prefix(cls, prefix: str) -> str:
        prefix = prefix.rstrip(":")
        if not prefix or not prefix.isprintable() or "{" in prefix or "}" in prefix:
            raise ValueError("the Redis prefix must be printable text without braces, such as pdproxy")
        return prefix
