"""Settings of what an operator sees."""

from importlib.metadata import distributions
from typing import Literal

from pydantic import BaseModel, Field, field_validator
from yarl import URL

_EXPORTER = "opentelemetry-exporter-otlp-proto-http"


class ObserveSettings(BaseModel):
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Log events of this level and above. At `info`, each request has one line."
    )
    otel_url: str | None = Field(
        None, description="Send OpenTelemetry spans to this OTLP/HTTP collector. This needs the `otel` extra."
    )

    @field_validator("otel_url")
    @classmethod
    def _collector_url(cls, text: str | None) -> str | None:
        if not (text := (text or "").strip()):
            return None
        url = URL(text if "://" in text else f"http://{text}")
        if url.user or url.password:
            raise ValueError("keep credentials out of the URL, and set OTEL_EXPORTER_OTLP_HEADERS instead")
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("a collector's URL looks like http://host:4318")
        if not any(distributions(name=_EXPORTER)):
            raise ValueError(f"spans need OpenTelemetry: pip install {_EXPORTER}")
        return str(url.with_path("/v1/traces") if url.path == "/" else url)
