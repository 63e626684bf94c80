"""Settings for standing in front of another router."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from pdproxy.common.values import Url


class MigrationSettings(BaseModel):
    old_router: Url | None = Field(
        None,
        description="Pass requests on to the router at this URL, unchanged, but for those that "
        "`pool_percent` gives to pdproxy's own pools.",
    )
    pool_percent: float = Field(
        0.0,
        ge=0,
        le=100,
        description="With `old_router`, pdproxy's own pools serve this percentage of the sessions. "
        "`pdproxy compare PERCENT` changes it on all replicas.",
    )
    old_router_servers: int | None = Field(
        None,
        ge=1,
        description="The number of engine servers behind the old router, if it does not list them at "
        "`/workers`.",
    )

    @model_validator(mode="after")
    def _has_an_old_router(self) -> Self:
        if self.pool_percent and self.old_router is None:
            raise ValueError("pool_percent: without old_router the pools serve everything; remove this")
        return self
