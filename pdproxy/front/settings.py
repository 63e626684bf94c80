"""Settings of the two listeners."""

import ipaddress
from typing import Self

from pydantic import BaseModel, Field, FilePath, model_validator

from pdproxy.common.values import Key, Listed


class FrontSettings(BaseModel):
    host: str = Field("127.0.0.1", description="The client listener's address.")
    port: int = Field(8000, ge=0, le=65535, description="Its port; 0 takes a free one.")
    admin_host: str = Field("127.0.0.1", description="The admin listener's address.")
    admin_port: int = Field(29000, ge=0, le=65535, description="Its port; 0 takes a free one.")
    admin_token: Key | None = Field(
        None,
        description="The admin listener's bearer token. Off loopback, only `/metrics` works without one.",
    )
    tls_cert_file: FilePath | None = Field(
        None, description="The certificate chain for HTTPS on the client listener."
    )
    tls_key_file: FilePath | None = Field(None, description="Its private key, if that file does not hold it.")
    cors_origins: Listed[str] = Field([], description="The origins whose web pages may call; `*` for all.")
    max_body_bytes: int = Field(
        64 * 1024**2, gt=0, description="The largest request body, after decompression."
    )
    max_buffered_bytes: int = Field(4 * 1024**3, gt=0, description="The most bytes of open requests' bodies.")
    client_timeout_s: float = Field(
        60.0, gt=0, description="The wait for a client that is slow to send, or has stopped reading."
    )
    keep_alive_s: float = Field(
        15.0,
        gt=0,
        description="The quiet time after which a stream gets its headers, or a keep-alive comment.",
    )
    drain_timeout_s: float = Field(600.0, ge=0, description="How long open requests may go on after SIGTERM.")

    @model_validator(mode="after")
    def _key_has_its_certificate(self) -> Self:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file too")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
