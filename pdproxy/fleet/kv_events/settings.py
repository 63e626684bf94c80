"""Settings of KV events."""

from importlib.util import find_spec

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pdproxy.common.values import Url
from pdproxy.fleet.kv_events.sources import Source


class KvEventsSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    enabled: bool = Field(
        default=False,
        description="Follow the engines' KV events, so that routing learns of evictions as they happen. "
        "Needs the `events` extra.",
    )
    sources: dict[Url, Source] = Field(
        default={},
        description="Say where each endpoint's events are, by its URL. An endpoint that is not listed is "
        "asked.",
    )

    @field_validator("enabled")
    @classmethod
    def _installed(cls, enabled: bool) -> bool:
        if enabled and find_spec("zmq") is None:
            raise ValueError("KV events need pyzmq: pip install pyzmq")
        return enabled

    def source_of(self, url: str, rank: int) -> Source | None:
        source = self.sources.get(url)
        return source.for_rank(rank) if source else None
