"""Settings of stored Responses."""

from pydantic import BaseModel, Field, SecretStr, field_validator

from pdproxy.ledger.settings import RedisSettings


class StoredResponsesSettings(BaseModel):
    store_responses: bool = Field(
        False,
        description="Keep the input and output of Responses requests, so that `previous_response_id` works. "
        "This stores prompts: in Redis if there is one, and otherwise in memory.",
    )
    responses_redis_url: SecretStr | None = Field(
        None,
        description="A separate Redis for stored responses, so that they cannot crowd out the ledger. "
        "It takes the same forms as `redis_url`, which is used when this is not set.",
    )
    responses_ttl_s: float = Field(
        30 * 86400.0,
        gt=0,
        le=3650 * 86400,
        description="How long a response is kept after it was stored or last continued.",
    )
    responses_max_bytes: int = Field(
        256 * 1024**2,
        gt=0,
        description="The most bytes of stored responses for each tenant. "
        "Beyond that, the conversations that have been idle longest are dropped.",
    )

    @field_validator("responses_redis_url")
    @classmethod
    def _usable_url(cls, url: SecretStr | None) -> SecretStr | None:
        return RedisSettings(redis_url=url).redis_url
