"""Settings of clients' keys, and of the tenants that they name."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pdproxy.common.values import Listed
from pdproxy.front.keys import StoredKey, stored_digest

_MAX_NAME_LENGTH = 128
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

Cache = tuple[bool | str, str | None]
"""A prefix cache, as its salt and its sole owner. Tenants with equal values share it."""


class Tenant(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    keys: Listed[StoredKey] = Field(
        min_length=1,
        description="The tenant's API keys. Each is written as it is, or as its digest in the form "
        "`sha256:HEX`.",
    )
    models: Listed[str] | None = Field(None, description="The models that it may use; `*` matches any text.")
    priority: int = Field(
        0, ge=-1000, le=1000, description="Requests of a higher priority leave the queue first."
    )
    share: float = Field(
        1.0,
        ge=0.001,
        le=1000,
        description="The tenant's weight when tenants of the same priority share the queue.",
    )
    flex: bool = Field(
        False, description="Serve all of the tenant's requests in the flex tier, on spare capacity only."
    )
    requests_per_minute: int | None = Field(
        None, gt=0, description="The tenant's rate limit in requests, over all replicas."
    )
    tokens_per_minute: int | None = Field(
        None, gt=0, description="The tenant's rate limit in prompt and output tokens, over all replicas."
    )
    max_concurrent_requests: int | None = Field(
        None, gt=0, description="The most requests that the tenant may have open at once, over all replicas."
    )
    cache_salt: bool | str | None = Field(
        None,
        description="Each of several tenants has a prefix cache of its own, unless this says otherwise. "
        "Tenants that are given the same text share one, and so do all that are given `false`.",
    )

    def may_use(self, model: str, parent: str | None = None) -> bool:
        """An adapter has a `parent`. A pattern that has a colon is also tried on `PARENT:ADAPTER`."""
        if self.models is None:
            return True
        return any(
            _matches(model, pattern) or (parent and ":" in pattern and _matches(f"{parent}:{model}", pattern))
            for pattern in self.models
        )

    def shares_engines_of(self, model: str) -> bool:
        """Whether it may use the model or any of its adapters."""
        parents = (pattern.rpartition(":")[0] for pattern in self.models or () if ":" in pattern)
        return self.may_use(model) or any(_matches(model, parent) for parent in parents)

    @field_validator("cache_salt", mode="before")
    @classmethod
    def _yes_is_no_salt_to_share(cls, value: object) -> bool | str | None:
        if value is None:
            return None
        text = str(value).strip()
        if not text:
            raise ValueError("it is empty; write true, false, or a text")
        return _TRUTHS.get(text.lower(), text)


class TenantSettings(BaseModel):
    api_keys: Listed[StoredKey] = Field(
        [], description="Clients must send one of these keys. Without these or `tenants`, anyone may call."
    )
    require_keys: bool = Field(
        False, description="Refuse to start without `api_keys` or `tenants`, as when a secret is missing."
    )
    tenants: dict[str, Tenant] = Field(
        {},
        description="Define tenants by name. A tenant is a client with its own keys, priority and rate "
        "limits.",
    )
    trust_cache_salt: bool = Field(
        False,
        description="Say that engines which pdproxy does not know keep apart the cached prompts of requests "
        "that differ in `cache_salt`. Otherwise such an engine serves only tenants that share a cache.",
    )

    def caches(self) -> dict[str, Cache]:
        """By tenant. The keys under `api_keys` have the empty name."""
        salts = {name: tenant.cache_salt for name, tenant in self.tenants.items()}
        if self.api_keys:
            salts[""] = False
        chosen = {name: len(salts) > 1 if salt is None else salt for name, salt in salts.items()}
        return {name: (salt, name if salt is True else None) for name, salt in chosen.items()}

    def kept_apart(self, models: Collection[str]) -> list[str]:
        """One tenant for each cache that is used with any of these models, or with any model at all."""
        users = {
            cache: name or "api_keys"
            for name, cache in self.caches().items()
            if not (name and models) or any(map(self.tenants[name].shares_engines_of, models))
        }
        return list(users.values())

    @field_validator("tenants")
    @classmethod
    def _usable_names(cls, tenants: dict[str, Tenant]) -> dict[str, Tenant]:
        for name in tenants:
            if not (name and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
                raise ValueError(f"a tenant's name is 1 to {_MAX_NAME_LENGTH} printable characters")
        return tenants

    @model_validator(mode="after")
    def _one_owner_for_each_key(self) -> Self:
        lists = {"api_keys": self.api_keys}
        lists |= {f"tenants.{name}.keys": tenant.keys for name, tenant in self.tenants.items()}
        places: dict[bytes, str] = {}
        for place, keys in lists.items():
            for key in keys:
                if (other := places.setdefault(stored_digest(key), place)) != place:
                    raise ValueError(f"{other} and {place} hold the same key; a key names one tenant")
        return self


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
