"""Settings of pools and their endpoints."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, field_validator, model_validator

from pdproxy.common.values import Key, Listed, Port, Url, canonical_url
from pdproxy.engines.settings import EngineSettings, make_handshake
from pdproxy.fleet.allow_list import Allowed
from pdproxy.routing.claims import Role
from pdproxy.routing.settings import RoutingSettings

UNSPLIT = "unsplit"
ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE, UNSPLIT: Role.DECODE}
"""By the name that operators use. To routing, an unsplit endpoint is a decode that serves requests whole."""
DNS = "dns+"
MAX_RANKS = 1024

Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]


class EndpointSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    url: str = Field(
        description="The engine's address. `dns+http://name:port` stands for every address of that name."
    )
    bootstrap_port: Port | None = Field(
        None, description="A prefill's bootstrap port. Read from the engine when not set."
    )
    group: str = Field("", description="Legs pair only within a group.")
    ranks: Ranks | None = Field(None, description="Its data-parallel ranks. The pool's `ranks` when not set.")
    capacity_tokens: int | None = Field(
        None, gt=0, description="The KV capacity of a rank. Read from the engine, or learned, when not set."
    )
    tokens_per_s: float | None = Field(None, gt=0, description="Its prefill speed. Learned when not set.")
    lockstep_group: str = Field(
        "",
        description="Give the same name to data-parallel ranks that have URLs of their own but run each "
        "step together. Ranks behind one URL, and those found in Kubernetes, need none.",
    )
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
        if not (text := text.strip()).lower().startswith(DNS):
            return canonical_url(text)
        if (url := canonical_url(text[len(DNS) :])).startswith("https"):
            raise ValueError("a certificate would not match the addresses: use dns+http, or list the hosts")
        return DNS + url


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    min_prompt_tokens: int = Field(0, ge=0, description="The shortest prompt, by estimate.")
    max_prompt_tokens: int | None = Field(None, ge=0, description="The longest.")
    min_output_tokens: int = Field(0, ge=0, description="The least output limit. No limit counts as endless.")
    max_output_tokens: int | None = Field(None, ge=0, description="The greatest.")

    def fits(self, prompt_tokens: int, output_tokens: float) -> bool:
        return _within(prompt_tokens, self.min_prompt_tokens, self.max_prompt_tokens) and _within(
            output_tokens, self.min_output_tokens, self.max_output_tokens
        )

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.fits(self.min_prompt_tokens, self.min_output_tokens):
            raise ValueError("a minimum is above its maximum, so no request fits")
        return self


class KubernetesSettings(BaseModel):
    prefill_selector: Listed[str] = Field([], description="The labels of the prefill pods, as `key=value`.")
    decode_selector: Listed[str] = Field([], description="The labels of the decode pods.")
    unsplit_selector: Listed[str] = Field([], description="The labels of unsplit engines' pods.")
    kubernetes_namespace: str | None = Field(
        None, description="The pods' namespace; `*` for all. The proxy's own when not set."
    )
    kubernetes_port: Port = Field(
        8000, description="The engines' port, unless a pod has the annotation `pdproxy/port`."
    )
    kubernetes_group_label: str = Field("pdproxy/group", description="The label that holds a pod's group.")
    kubernetes_url: Url | None = Field(None, description="The API server. The cluster's own when not set.")
    kubernetes_token_file: FilePath | None = Field(
        None, description="The token for it, read again for each call. The service account's when not set."
    )
    kubernetes_ca_file: FilePath | None = Field(
        None, description="Its CA certificates. The service account's when not set."
    )

    def selectors(self) -> dict[str, str]:
        """By the role's name."""
        return {role: ",".join(terms) for role in ROLES if (terms := getattr(self, f"{role}_selector"))}


class FleetSettings(EngineSettings):
    prefill: Listed[EndpointSettings] = Field([], description="The prefill endpoints.")
    decode: Listed[EndpointSettings] = Field([], description="The decode endpoints.")
    unsplit: Listed[EndpointSettings] = Field(
        [], description="Endpoints that do both, in place of `prefill` and `decode`."
    )
    start_empty: bool = Field(False, description="Start without endpoints; the admin API will add them.")
    allowed_prefills: Listed[Allowed] = Field(
        [],
        description="Obey the header `x-prefiller-host-port` where it names one of these: `HOST:PORT`, "
        "`*.DOMAIN:PORT` or `NETWORK/BITS:PORT`. The header is ignored when not set.",
    )
    models: Listed[str] = Field([], description="The models it serves. Read from `/v1/models` when not set.")
    shape: Shape | None = Field(
        None, description="The requests that it is tuned for, where a model has several pools."
    )
    groups: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(
        {}, description="Each group's weight: its share of the sessions. By load when not set."
    )
    ranks: Ranks | None = Field(
        None,
        description="The data-parallel ranks behind each URL; 1 leaves the choice of rank to the engine. "
        "Read from the engine when not set.",
    )
    converts_kv: bool = Field(
        False, description="Pair endpoints even if their page size, KV dtype or model name differs."
    )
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
    hang_timeout_s: float = Field(
        10.0,
        gt=0,
        description="An endpoint that owes an answer and shows no progress for this many seconds is hung, "
        "unless a long prompt explains it. It gets a one-token probe after half of that time.",
    )
    probe_timeout_s: float = Field(2.0, gt=0, description="The wait for a probe's answer.")


class PoolSettings(KubernetesSettings, RoutingSettings, FleetSettings):
    def listed(self) -> Iterator[tuple[str, EndpointSettings]]:
        """The endpoints that the settings name, each after its role's name."""
        return ((role, endpoint) for role in ROLES for endpoint in getattr(self, role))

    def roles(self) -> set[str]:
        """Those for which the settings name a source of endpoints."""
        roles = {role for role, _ in self.listed()} | self.selectors().keys()
        return roles | {"prefill"} if self.allowed_prefills else roles

    def resolved(self) -> Self:
        if self.unsplit or self.unsplit_selector:  # They need no handshake, whatever their engine is.
            return self.model_copy(update={"engine": UNSPLIT, "handshake": {}})
        if self.allowed_prefills:  # The scheduler in front decides what is split.
            return self.model_copy(update={"disaggregate": "always"})
        return self

    def check(self, prefix: str) -> None:
        """Raise a ValueError unless it can serve. `prefix` is what stands before its settings' names."""
        try:
            handshake = make_handshake(self)
        except ValueError as error:
            raise ValueError(f"{prefix}{error}") from None
        roles, needed = self.roles(), [UNSPLIT] if self.engine == UNSPLIT else ["prefill", "decode"]
        if roles - set(needed):
            raise ValueError(
                f"{prefix}unsplit: a pool has unsplit endpoints, or prefill and decode ones, not both"
            )
        for role in needed:
            if role not in roles and not self.start_empty:
                place = f"under {prefix}{role}" if prefix else f"with --{role} URL, or in a --config file"
                raise ValueError(f"there is no {role} endpoint: name one {place}")
        urls = [endpoint.url for _, endpoint in self.listed()]
        if twice := next((url for url in urls if urls.count(url) > 1), None):
            raise ValueError(f"{twice} is listed twice; an endpoint has one role and one entry")
        ranks = max(each or 1 for each in (self.ranks, *(endpoint.ranks for _, endpoint in self.listed())))
        if ranks > 1 and not handshake.pins_ranks:
            raise ValueError(f"{prefix}ranks: `{self.engine}` cannot address a rank; remove this")


def _within(value: float, least: int, most: int | None) -> bool:
    return least <= value and (most is None or value <= most)
