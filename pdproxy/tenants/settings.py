"""Settings of clients' keys."""

from pydantic import BaseModel, Field

from pdproxy.values import Key, Listed


class TenantSettings(BaseModel):
    api_keys: Listed[Key] = Field(
        [], description="The keys that clients may use. Anyone may call when not set."
    )
