"""Where an engine publishes its KV events, as configured or as the engine itself tells."""

import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator

GetJson = Callable[[str], Awaitable[Any]]
"""GET a path of one engine. Gives the decoded answer, or None if there is no good one."""

_ANY_HOST = ("*", "0.0.0.0", "::")


class Source(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    address: str = Field(description="The ZMQ address of the events, such as tcp://p1:5557.")
    replay_address: str | None = Field(default=None, description="The ZMQ address of the replay socket.")
    bind: bool = Field(default=False, description="Listen at the address, because the engine connects to it.")
    topic: str = Field(default="", description="Read only the topics that start with this.")

    @field_validator("address", "replay_address")
    @classmethod
    def _usable(cls, address: str | None) -> str | None:
        if address is None or address.startswith("ipc://"):
            return address
        parts = urlsplit(address)
        if parts.scheme != "tcp" or not parts.hostname or not parts.port:
            raise ValueError("write a ZMQ address as tcp://HOST:PORT or ipc://PATH")
        return f"tcp://{parts.netloc}"

    def for_rank(self, rank: int) -> "Source":
        """Each data-parallel rank publishes that many ports higher."""
        shifted = {name: _shifted(getattr(self, name), rank) for name in ("address", "replay_address")}
        return self.model_copy(update=shifted)


async def discover(url: str, rank: int, get_json: GetJson) -> Source | None:
    """Ask the engine at `url`. None if it publishes no events, or does not say where."""
    host = urlsplit(url).hostname or ""
    for path, read in (("/kv_event_sources", _from_vllm), ("/server_info", _from_sglang)):
        try:
            return read(await get_json(path), host, rank)
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
    return None


def _from_vllm(ranks: Any, host: str, rank: int) -> Source:
    """vLLM lists only this server's ranks, but under their numbers among all the nodes' ranks."""
    config = ranks[sorted(ranks, key=int)[rank]]
    return _source(config, host, engine_binds="*" in config["endpoint"] or "::" in config["endpoint"])


def _from_sglang(info: Any, host: str, rank: int) -> Source:
    config = {"endpoint": "tcp://*:5557"} | json.loads(info["kv_events_config"])
    binds = config.get("bind")
    if binds is None:
        binds = any(wildcard in config["endpoint"] for wildcard in _ANY_HOST)
    return _source(config, host, engine_binds=binds).for_rank(rank)


def _source(config: dict[str, Any], host: str, *, engine_binds: bool) -> Source:
    replay = config.get("replay_endpoint")
    return Source(
        address=_reached_at(host, config["endpoint"]),
        replay_address=_reached_at(host, replay) if replay else None,
        bind=not engine_binds and not config["endpoint"].startswith("ipc://"),
        topic=config.get("topic") or "",
    )


def _reached_at(host: str, address: str) -> str:
    parts = urlsplit(address)
    if parts.hostname not in _ANY_HOST:
        return address
    return f"tcp://[{host}]:{parts.port}" if ":" in host else f"tcp://{host}:{parts.port}"


def _shifted(address: str | None, ports: int) -> str | None:
    if address is None or not address.startswith("tcp://"):
        return address
    start, _, port = address.rpartition(":")
    return f"{start}:{int(port) + ports}"
