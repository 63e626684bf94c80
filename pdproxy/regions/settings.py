"""Settings of regions."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, model_validator

from pdproxy.common.values import Key, Listed, Url

_SHORTEST_KEY = 16


class Region(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    url: Url = Field(description="Its client listener, or the balancer in front of its replicas.")
    weight: float = Field(1.0, ge=0, description="Its share of the sessions. With 0 it takes only spills.")

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class RegionSettings(BaseModel):
    region: str | None = Field(None, description="This region's name in `regions`.")
    regions: dict[str, Region] = Field(
        {}, description="All regions by name, this one included. Give every region the same list."
    )
    region_keys: Listed[Key] = Field(
        [], description="The regions' shared secrets. The first signs, and any is accepted."
    )
    region_warm_s: float = Field(
        600.0, gt=0, description="How long after its last request a session stays where it spilled."
    )
    region_ca_file: FilePath | None = Field(
        None, description="The CA certificates for `https` regions. The system's when not set."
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
