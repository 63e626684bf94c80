"""Settings of pools and their endpoints."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, field_validator, model_validator
from yarl import URL

from pdproxy.engines import HANDSHAKES
from pdproxy.routing.settings import RoutingSettings
from pdproxy.values import Key, Listed

Port = Annotated[int, Field(ge=1, le=65535)]


class EndpointSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    url: str = Field(description="The engine's address, without `/v1`.")
    bootstrap_port: Port | None = Field(
        None, description="A prefill's bootstrap port. Read from the engine when not set."
    )
    capacity_tokens: int | None = Field(
        None, gt=0, description="Its KV capacity. Read from the engine, or learned, when not set."
    )
    tokens_per_s: float | None = Field(None, gt=0, description="Its prefill speed. Learned when not set.")
    drain: bool = Field(False, description="Send it no new requests.")

    @model_validator(mode="before")
    @classmethod
    def _from_words(cls, value: Any) -> Any:
        """`URL` or `URL BOOTSTRAP_PORT`, as on the command line."""
        if not isinstance(value, str):
            return value
        url, *rest = value.split() or [""]
        if len(rest) > 1 or (rest and not rest[0].isdecimal() and rest[0].lower() != "none"):
            raise ValueError("give one URL, and after it at most a bootstrap port")
        return {"url": url, "bootstrap_port": rest[0] if rest and rest[0].isdecimal() else None}

    @field_validator("url")
    @classmethod
    def _canonical_url(cls, text: str) -> str:
        text = text.strip()
        url = URL(text if "://" in text else f"http://{text}")
        if url.user or url.password:
            raise ValueError("keep credentials out of the URL, and set engine_api_key instead")
        if url.scheme not in ("http", "https") or not url.host or url.query_string or not url.port:
            raise ValueError("an endpoint's URL looks like http://host:8000")
        return str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")


class PoolSettings(RoutingSettings):
    engine: str = Field("vllm", description=f"The handshake: {', '.join(HANDSHAKES)}.")
    prefill: Listed[EndpointSettings] = Field([], description="The prefill endpoints.")
    decode: Listed[EndpointSettings] = Field([], description="The decode endpoints.")
    models: Listed[str] = Field([], description="The models it serves. Read from `/v1/models` when not set.")
    engine_api_key: Key | None = Field(None, description="The engines' API key, sent on every call to them.")
    engine_ca_file: FilePath | None = Field(
        None, description="The CA certificates for `https` endpoints. The system's when not set."
    )
    decode_fallback: bool = Field(
        True, description="With no prefill endpoint left, let decode serve alone where the engine can."
    )
    strip_billing_line: bool = Field(
        False, description="Remove Claude Code's billing line, which changes every turn, from prompts."
    )
    connect_timeout_s: float = Field(3.0, gt=0, description="The wait for a connection to an engine.")
    probe_interval_s: float = Field(1.0, gt=0, description="The time between health probes of an endpoint.")
    probe_timeout_s: float = Field(2.0, gt=0, description="The wait for a probe's answer.")

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, name: str) -> str:
        if (name := name.strip().lower()) not in HANDSHAKES:
            raise ValueError(f"choose one of {', '.join(HANDSHAKES)}")
        return name

    @model_validator(mode="after")
    def _distinct_endpoints(self) -> Self:
        seen = set()
        for endpoint in (*self.prefill, *self.decode):
            if endpoint.url in seen:
                raise ValueError(f"{endpoint.url} is listed twice; an endpoint has one role and one entry")
            seen.add(endpoint.url)
        return self
