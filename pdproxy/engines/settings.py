"""A pool's choice of handshake: one that is built in, or one that another package installs."""

from importlib.metadata import entry_points
from inspect import isabstract
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from pdproxy.engines import HANDSHAKES
from pdproxy.engines.base import Handshake

ENTRY_POINT_GROUP = "pdproxy.handshakes"


class EngineSettings(BaseModel):
    engine: str = Field(
        "vllm",
        description="Name the engines' handshake, which is how they pass the KV cache. It is one of "
        f"{', '.join(HANDSHAKES)}, or an installed one.",
    )
    handshake: dict[str, Any] = Field(
        {},
        description="Set the handshake's options here. With `engine: declared`, this holds the whole "
        "declaration.",
    )

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, name: str) -> str:
        name = name.strip().lower()
        _handshake_type(name)
        return name

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        make_handshake(self)
        return self


def make_handshake(settings: EngineSettings) -> Handshake:
    """Raises ValueError, with a message for the operator."""
    kind = _handshake_type(settings.engine)
    try:
        return kind(kind.options_type.model_validate(settings.handshake))
    except ValidationError as error:
        problems = (
            _problem(settings.engine, each["loc"], each["type"], each["msg"]) for each in error.errors()
        )
        raise ValueError("; ".join(problems)) from None


def _handshake_type(name: str) -> type[Handshake]:
    if name in HANDSHAKES:
        return HANDSHAKES[name]
    points = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in points:
        raise ValueError(f"choose one of {', '.join(HANDSHAKES | points)}")
    source = points[name].value
    try:
        kind = points[name].load()
    except Exception as error:
        raise ValueError(f"cannot load {source}: {type(error).__name__}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Handshake)) or isabstract(kind):
        raise ValueError(f"{source} is not a complete subclass of pdproxy.engines.base.Handshake")
    return kind


def _problem(engine: str, place: tuple[int | str, ...], kind: str, message: str) -> str:
    if kind == "extra_forbidden":
        message = f"engine {engine} has no such option"
    return f"{'.'.join(map(str, ('handshake', *place)))}: {message.removeprefix('Value error, ')}"
