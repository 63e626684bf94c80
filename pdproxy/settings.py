"""All the settings. Each has one name, in the file, in the environment and as a flag."""

from typing import Any, Self

from pydantic import Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from pdproxy.billing.settings import BillingSettings
from pdproxy.engines.settings import make_handshake
from pdproxy.fleet.kv_events.settings import KvEventsSettings
from pdproxy.fleet.settings import ROLES, PoolSettings
from pdproxy.flow.settings import FlowSettings
from pdproxy.front.settings import FrontSettings
from pdproxy.ledger.settings import RedisSettings
from pdproxy.migration.settings import MigrationSettings
from pdproxy.observe.settings import ObserveSettings
from pdproxy.regions.settings import RegionSettings
from pdproxy.stored.settings import StoredResponsesSettings
from pdproxy.tenants.settings import TenantSettings

DEFAULT_POOL = "default"
_OWN_TO_A_POOL = {*ROLES, *(f"{role}_selector" for role in ROLES), "allowed_prefills", "models", "shape"}


class Settings(
    BaseSettings,
    RedisSettings,
    MigrationSettings,
    StoredResponsesSettings,
    RegionSettings,
    ObserveSettings,
    BillingSettings,
    TenantSettings,
    FlowSettings,
    PoolSettings,
    FrontSettings,
):
    """A pool's settings at the top level describe the one pool, or are the defaults of those in `pools`."""

    model_config = SettingsConfigDict(extra="forbid", env_prefix="PDPROXY_", enable_decoding=False)

    pools: dict[str, PoolSettings] = Field(
        {},
        description="Define several pools, by name. The pool settings at the top level are then their "
        "defaults.",
    )
    aliases: dict[str, str] = Field(
        {}, description="Let clients use other names for models. Each entry maps such a name to the real one."
    )
    workers: int = Field(
        1,
        ge=1,
        le=256,
        description="Run this many processes on the same ports, to use several cores. More than one needs "
        "`redis_url`.",
    )
    kv_events: KvEventsSettings = Field(
        KvEventsSettings(),
        description="These settings say whether and where to follow the engines' KV events.",
    )

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # `config.load` merges the sources, so that an error can name its own.

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.workers > 1 and self.redis_url is None:
            raise ValueError("workers share their ledger through Redis: add --redis-url, or use one worker")
        if self.pools and (stray := [name for name in sorted(_OWN_TO_A_POOL) if getattr(self, name)]):
            raise ValueError(f"with `pools`, set `{stray[0]}` inside each pool, not at the top level")
        if chained := [alias for alias, model in self.aliases.items() if model in self.aliases]:
            raise ValueError(f"aliases.{chained[0]}: it names an alias; name the model itself")
        if self.old_router is not None:
            self._check_old_router()
        for name, pool in self.pool_settings().items():
            pool.check(f"pools.{name}." if self.pools else "")
            if make_handshake(pool).honours_cache_salt is False:
                self._check_one_cache(pool)
        return self

    def _check_old_router(self) -> None:
        """Its requests pass unchanged, so any term that needs their bodies or counts could be evaded."""
        asked = [name for name in ("prices", "usage_file") if getattr(self, name)]
        for name, tenant in self.tenants.items():
            terms = tenant.model_dump(include={"models", "tokens_per_minute", "flex"}, exclude_defaults=True)
            asked += (f"tenants.{name}.{term}" for term in terms)
        if asked:
            raise ValueError(
                f"{asked[0]}: it cannot be applied to the requests that old_router passes on unchanged. "
                "Remove it until the move is done, or replace old_router with `unsplit` and the same URL"
            )
        if len(users := self.kept_apart([])) > 1:
            raise ValueError(
                f"tenants: old_router passes requests on unchanged, so the cached prompts of {users[0]} and "
                f"{users[1]} cannot be kept apart. Let them share a cache with `cache_salt: false`, or "
                "replace old_router with `unsplit` and the same URL"
            )

    def _check_one_cache(self, pool: PoolSettings) -> None:
        """Tenants whose caches must stay apart cannot share a pool whose engine has only one."""
        names = [*pool.models, *(alias for alias, model in self.aliases.items() if model in pool.models)]
        if len(users := self.kept_apart(names)) > 1:
            one, other, *_ = users
            raise ValueError(
                f"tenants: {pool.engine} cannot keep the cached prompts of {one} and {other} apart. Give "
                "each a pool of its own, with `models` set on the pools and the tenants, or let them share "
                "a cache with `cache_salt: false`"
            )

    def pool_settings(self) -> dict[str, PoolSettings]:
        shared = {field: getattr(self, field) for field in PoolSettings.model_fields}
        shared["start_empty"] |= self.old_router is not None  # The pools get their engines later.
        if not self.pools:
            return {DEFAULT_POOL: PoolSettings.model_construct(**shared).resolved()}
        return {name: _inheriting(pool, shared).resolved() for name, pool in self.pools.items()}


def _inheriting(pool: PoolSettings, shared: dict[str, Any]) -> PoolSettings:
    own = pool.model_fields_set | _OWN_TO_A_POOL
    if "engine" in own and pool.engine != shared["engine"]:
        own.add("handshake")
    return pool.model_copy(update={key: shared[key] for key in shared.keys() - own})
