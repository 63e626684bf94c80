"""A handshake that the config describes, for an engine that pdproxy does not know."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, StringConstraints, field_validator, model_validator

from pdproxy.apis import APIS
from pdproxy.apis.body import REMOVE, Body
from pdproxy.common.values import Listed
from pdproxy.engines.base import (
    OPENAI_AND_ANTHROPIC,
    Handshake,
    Leg,
    Options,
    Peer,
    Request,
    one_token,
    shortened,
    unstreamed,
)
from pdproxy.engines.placeholders import ANSWER, Missing, Values, fill, names_in

_SET_BY_PDPROXY = {
    "host",
    "content-length",
    "content-type",
    "transfer-encoding",
    "connection",
    "authorization",
}
_PUBLIC_FIELDS = {"model", "stream", "choices", "usage", "content", "output"}.union(
    *(api.prompt_fields + api.limit_fields for api in APIS.values())
)


def _known_path(path: str) -> str:
    if (path := path.rstrip("/")) not in APIS:
        raise ValueError(f"choose from {', '.join(APIS)}")
    return path


def _own_header(name: str) -> str:
    if name.lower() in _SET_BY_PDPROXY:
        raise ValueError("pdproxy sets this header itself")
    return name


FieldPath = Annotated[str, StringConstraints(pattern=r"^[^.]+(\.[^.]+)*$")]
"""A field's name, with dots for the objects that it lies in."""
HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(_own_header)]
HeaderValue = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]


class DeclaredLeg(Options):
    remove: Listed[FieldPath] = Field([])
    set: dict[FieldPath, JsonValue] = Field({})
    headers: dict[HeaderName, HeaderValue | int] = Field({})

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        list(self.names())
        return self

    def names(self) -> Iterator[str]:
        return names_in([self.set, self.headers])

    def reads_answer(self) -> bool:
        return any(name.startswith(ANSWER) for name in self.names())


class DeclaredPrefill(DeclaredLeg):
    one_token: bool = True


class Declaration(Options):
    order: Literal["sequential", "concurrent"] = "sequential"
    prefill: DeclaredPrefill = DeclaredPrefill()
    decode: DeclaredLeg = DeclaredLeg()
    private_fields: Listed[str]
    paths: Listed[Annotated[str, AfterValidator(_known_path)]] = Field(
        sorted(OPENAI_AND_ANTHROPIC), min_length=1
    )
    health_path: str = Field("/health", pattern=r"^/[!-~]*$")
    serves_whole: bool = True
    lease_s: float | None = Field(30.0, gt=0)
    release: bool = False

    @field_validator("private_fields")
    @classmethod
    def _not_part_of_an_api(cls, fields: list[str]) -> list[str]:
        if public := _PUBLIC_FIELDS.intersection(fields):
            raise ValueError(f"clients need {', '.join(sorted(public))}")
        return fields

    @model_validator(mode="after")
    def _answer_comes_first(self) -> Self:
        if self.prefill.reads_answer():
            raise ValueError("the prefill leg cannot use <answer...>, which is its own answer")
        if self.order == "concurrent" and self.decode.reads_answer():
            raise ValueError("the decode leg can use <answer...> only with `order: sequential`")
        return self


class Declared(Handshake):
    options_type = Declaration
    vitals_paths = ("/metrics",)

    def __init__(self, options: Declaration) -> None:
        self._declared = options
        self.concurrent = options.order == "concurrent"
        self.serves_whole = options.serves_whole
        self.lease_s = options.lease_s
        self.pins_ranks = (
            "prefill.rank" in options.prefill.names() and "decode.rank" in options.decode.names()
        )
        self.private_fields = frozenset(options.private_fields)
        self.paths = frozenset(options.paths)
        self.health_paths = (options.health_path,)

    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg:
        declared = self._declared.prefill
        body = one_token(request.api, request.body) if declared.one_token else unstreamed(request.body)
        return _leg(declared, body, Values(request, prefill, decode))

    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        try:
            return _leg(self._declared.decode, request.body, Values(request, prefill, decode, prefill_answer))
        except Missing:
            return None

    def release_leg(self, decode_leg: Leg) -> Leg | None:
        return shortened(decode_leg) if self._declared.release else None


def _leg(declared: DeclaredLeg, body: Body, values: Values) -> Leg:
    for path in declared.remove:
        body = _edited(body, path, REMOVE)
    for path, template in declared.set.items():
        body = _edited(body, path, fill(template, values))
    filled = {name: fill(template, values) for name, template in declared.headers.items()}
    headers = {name: str(value) for name, value in filled.items() if value is not None}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise Missing  # The text came from prefill's answer, and could end the header.
    return Leg(values.request.api.path, body, headers)


def _edited(body: Body, path: str, value: Any) -> Body:
    key, _, rest = path.partition(".")
    if not rest:
        return body.edited({key: value})
    child = body.child(key)
    if value is REMOVE and not child.fields:
        return body
    return body.edited({key: _edited(child, rest, value).encode()})
