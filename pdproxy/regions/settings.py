"""Settings of regions."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, model_validator

from pdproxy.common.values import Key, Listed, Url

_SHORTEST_KEY = 16


class Region(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    url: Url = Field(
        description="The region's client listener, or the load balancer in front of its replicas."
    )
    weight: float = Field(
        1.0,
        ge=0,
        description="The region's share of the sessions. With 0, it takes only the requests that other "
        "regions have no room for.",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class RegionSettings(BaseModel):
    region: str | None = Field(
        None, description="This replica belongs to the region that has this name in `regions`."
    )
    regions: dict[str, Region] = Field(
        {}, description="List all regions by name, this one included. Give every region the same list."
    )
    region_keys: Listed[Key] = Field(
        [],
        description="Regions prove themselves to each other with these shared secrets. The first one signs, "
        "and any of them is accepted.",
    )
    region_warm_s: float = Field(
        600.0,
        gt=0,
        description="A session that spilled to another region stays there for this many seconds after its "
        "last request.",
    )
    region_ca_file: FilePath | None = Field(
        None, description="Trust these CA certificates for `https` regions, in place of the system's."
    )

    @model_validator(mode="after")
    def _regions_complete(self) -> Self:
        if self.region is not None and not self.regions:
            raise ValueError("region: list all the regions under `regions` in a --config file")
        if self.regions and self.region not in self.regions:
            raise ValueError(f"region: say which this is with --region, one of {', '.join(self.regions)}")
        lengths = [len(key.get_secret_value()) for key in self.region_keys]
        if self.regions and min(lengths, default=0) < _SHORTEST_KEY:
            raise ValueError(
                f"region_keys: give all regions one secret of {_SHORTEST_KEY} characters or more"
            )
        return self
