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
        None,
        description="A prefill endpoint's bootstrap port. It is read from the engine when this is not set.",
    )
    group: str = Field(
        "",
        description="The endpoint's group. A prefill and a decode endpoint are paired only within one group.",
    )
    ranks: Ranks | None = Field(
        None,
        description="The number of data-parallel ranks behind this URL, if it differs from the pool's "
        "`ranks`.",
    )
    capacity_tokens: int | None = Field(
        None,
        gt=0,
        description="The KV capacity of one rank, in tokens. It is read from the engine, or learned, when "
        "this is not set.",
    )
    tokens_per_s: float | None = Field(
        None,
        gt=0,
        description="The endpoint's prefill speed, in tokens a second. It is learned when this is not set.",
    )
    lockstep_group: str = Field(
        "",
        description="Give the same name to data-parallel ranks that have URLs of their own but run each "
        "step together. Ranks behind one URL, and those found in Kubernetes, need none.",
    )
    revision: str = Field(
        "",
        description="The rollout that the endpoint belongs to. Endpoints of different revisions are not "
        "paired. In Kubernetes it is read from the pod.",
    )
    image: str = Field(
        "",
        description="The engine's container image, which stands in for a version that the engine does not "
        "report. In Kubernetes it is read from the pod.",
    )
    peer_port: Port | None = Field(
        None,
        description="The port of this vLLM server's peer tier, if it differs from the pool's `peer_port`.",
    )
    drain: bool = Field(False, description="Send this endpoint no new requests.")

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

    min_prompt_tokens: int = Field(
        0, ge=0, description="The shortest prompt that the pool is for, in estimated tokens."
    )
    max_prompt_tokens: int | None = Field(None, ge=0, description="The longest prompt that the pool is for.")
    min_output_tokens: int = Field(
        0,
        ge=0,
        description="The lowest output limit, such as `max_tokens`, that the pool is for. A request without "
        "a limit counts as endless.",
    )
    max_output_tokens: int | None = Field(
        None, ge=0, description="The highest output limit that the pool is for."
    )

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
    prefill_selector: Listed[str] = Field(
        [], description="Use the pods that have these labels, written as `key=value`, as prefill endpoints."
    )
    decode_selector: Listed[str] = Field(
        [], description="Use the pods that have these labels as decode endpoints."
    )
    unsplit_selector: Listed[str] = Field(
        [], description="Use the pods that have these labels as endpoints that do both."
    )
    kubernetes_namespace: str | None = Field(
        None,
        description="Look for pods in this namespace, or in all of them with `*`. The proxy's own namespace "
        "is used when this is not set.",
    )
    kubernetes_port: Port = Field(
        8000, description="Call the engines on this port, unless a pod has the annotation `pdproxy/port`."
    )
    kubernetes_group_label: str = Field("pdproxy/group", description="Read a pod's group from this label.")
    kubernetes_url: Url | None = Field(
        None,
        description="Call this Kubernetes API server, in place of the one of the cluster that the proxy "
        "runs in.",
    )
    kubernetes_token_file: FilePath | None = Field(
        None,
        description="Read the API server's token from this file before each call, in place of the service "
        "account's.",
    )
    kubernetes_ca_file: FilePath | None = Field(
        None, description="Trust these CA certificates for the API server, in place of the service account's."
    )

    def selectors(self) -> dict[str, str]:
        """By the role's name."""
        return {role: ",".join(terms) for role in ROLES if (terms := getattr(self, f"{role}_selector"))}


class FleetSettings(EngineSettings):
    prefill: Listed[EndpointSettings] = Field(
        [], description="These endpoints compute prompts and hand over the KV cache."
    )
    decode: Listed[EndpointSettings] = Field(
        [], description="These endpoints take over the KV cache and generate the answers."
    )
    unsplit: Listed[EndpointSettings] = Field(
        [],
        description="These endpoints each do both prefill and decode. Use them in place of `prefill` and "
        "`decode`.",
    )
    start_empty: bool = Field(
        False, description="Start without any endpoints, so that the admin API can add them later."
    )
    allowed_prefills: Listed[Allowed] = Field(
        [],
        description="Obey the header `x-prefiller-host-port` where it names one of these: `HOST:PORT`, "
        "`*.DOMAIN:PORT` or `NETWORK/BITS:PORT`. The header is ignored when not set.",
    )
    models: Listed[str] = Field(
        [],
        description="Name the models that the pool serves. They are read from the engines' `/v1/models` "
        "when this is not set.",
    )
    shape: Shape | None = Field(
        None,
        description="When a model has several pools, this says which prompt and output lengths this pool is "
        "for.",
    )
    groups: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = Field(
        {},
        description="Give each group of endpoints a weight, which is its share of the sessions. Without "
        "weights, load decides.",
    )
    ranks: Ranks | None = Field(
        None,
        description="This many data-parallel ranks are behind each URL. With 1, the engine chooses the "
        "rank. The number is read from the engine when this is not set.",
    )
    peer_port: Port = Field(
        5710,
        description="vLLM servers that have a peer tier were started with this port for it. A conversation "
        "that moves then pulls its cache from the server that holds it.",
    )
    converts_kv: bool = Field(
        False,
        description="Pair endpoints even if their engine version, revision, page size, KV dtype or model "
        "name differs. Different weights are never paired.",
    )
    engine_api_key: Key | None = Field(None, description="Send this API key on every call to the engines.")
    engine_ca_file: FilePath | None = Field(
        None, description="Trust these CA certificates for `https` endpoints, in place of the system's."
    )
    decode_fallback: bool = Field(
        True,
        description="When no prefill endpoint is usable, let decode serve requests alone, if its engine can.",
    )
    strip_billing_line: bool = Field(
        False, description="Remove Claude Code's billing line, which changes every turn, from prompts."
    )
    connect_timeout_s: float = Field(
        3.0, gt=0, description="Wait this many seconds for a connection to an engine."
    )
    probe_interval_s: float = Field(
        1.0,
        gt=0,
        description="Check each server's health at this interval, in seconds. "
        "In a pool of over 200 servers, it grows in proportion for those that are up.",
    )
    hang_timeout_s: float = Field(
        10.0,
        gt=0,
        description="An endpoint that owes an answer and shows no progress for this many seconds is hung, "
        "unless a long prompt explains it. It gets a one-token probe after half of that time.",
    )
    pause_timeout_s: float = Field(
        600.0,
        gt=0,
        description="Hold requests for a paused engine for at most this many seconds from the start of its "
        "pause.",
    )
    probe_timeout_s: float = Field(
        2.0, gt=0, description="Wait this many seconds for the answer to a health check."
    )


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
