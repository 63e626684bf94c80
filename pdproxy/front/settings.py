"""Settings of the two listeners."""

import ipaddress
from typing import Self

from pydantic import BaseModel, Field, FilePath, IPvAnyNetwork, model_validator

from pdproxy.common.values import Listed
from pdproxy.front.keys import StoredKey


class FrontSettings(BaseModel):
    host: str = Field(
        "127.0.0.1",
        description="Listen for clients on this address. Use 0.0.0.0 to accept them from other hosts.",
    )
    port: int = Field(
        8000, ge=0, le=65535, description="Listen for clients on this port. With 0, a free port is chosen."
    )
    admin_host: str = Field(
        "127.0.0.1",
        description="Serve the admin listener, which has the status page, the admin API and `/metrics`, on "
        "this address.",
    )
    admin_port: int = Field(
        29000,
        ge=0,
        le=65535,
        description="Serve the admin listener on this port. With 0, a free port is chosen.",
    )
    admin_token: StoredKey | None = Field(
        None,
        description="Require this bearer token for the admin API and the status page. Without one, they "
        "work only when the admin listener is on loopback. `/metrics` never needs it.",
    )
    trainer_networks: Listed[IPvAnyNetwork] = Field(
        [],
        description="Offer `/workers` on the client port too, to these addresses or networks, such as "
        "`10.4.0.0/16`. They can then add and remove engines, with `admin_token` if that is set.",
    )
    tls_cert_file: FilePath | None = Field(
        None, description="Serve clients over HTTPS, with the certificate chain in this PEM file."
    )
    tls_key_file: FilePath | None = Field(
        None,
        description="Read the certificate's private key from this file, if `tls_cert_file` does not hold it.",
    )
    cors_origins: Listed[str] = Field(
        [], description="Let web pages of these origins call the proxy. `*` allows every origin."
    )
    max_body_bytes: int = Field(
        64 * 1024**2,
        gt=0,
        description="Refuse a request whose body is larger than this many bytes after decompression.",
    )
    max_buffered_bytes: int = Field(
        4 * 1024**3,
        gt=0,
        description="Hold at most this many bytes of bodies and unread answers. Beyond that, a request of "
        "the lowest priority is refused.",
    )
    client_timeout_s: float = Field(
        60.0,
        gt=0,
        description="Wait this many seconds for a client that is slow to send its request, or has stopped "
        "reading the answer.",
    )
    keep_alive_s: float = Field(
        15.0,
        gt=0,
        description="When a stream has been quiet for this many seconds, send its headers and a sign of "
        "life, so that clients and load balancers do not give up.",
    )
    drain_timeout_s: float = Field(
        600.0, ge=0, description="After SIGTERM, let open requests go on for this many seconds."
    )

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
