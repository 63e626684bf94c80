"""Authentication, and a tenant's terms: its models, limits, priority and cache."""

from typing import Any

from pdproxy.apis.body import REMOVE
from pdproxy.apis.errors import Refusal
from pdproxy.flow.adapters import ADAPTER_FIELDS, listed_name
from pdproxy.flow.context import RequestContext, replace
from pdproxy.flow.pools import Pools
from pdproxy.front.keys import Keyring
from pdproxy.ledger.store import Ledgers
from pdproxy.tenants.concurrency import ConcurrencyLimiter
from pdproxy.tenants.isolation import check_engines, isolating_edits
from pdproxy.tenants.limits import RateLimiter
from pdproxy.tenants.settings import TenantSettings

_UNLIMITED_ROUTES = ("/v1/models", "other")
"""These are answered from memory, and hold nothing."""


class TenantAuth:
    """The methods from `identify` on are in the order in which a request meets them."""

    def __init__(
        self, settings: TenantSettings, pools: Pools, ledgers: Ledgers, *, needs_usage: bool = False
    ) -> None:
        self.limiter = RateLimiter()
        self.concurrency = ConcurrencyLimiter(ledgers)
        self._pools = pools
        self._needs_usage = needs_usage
        self._guarded = False
        self.configure(settings)

    def configure(self, settings: TenantSettings) -> None:
        self._settings = settings
        self._tenants = tenants = settings.tenants
        owned = [(key, name) for name, tenant in tenants.items() for key in tenant.keys]
        owned += ((key, "") for key in settings.api_keys)
        self._guarded |= bool(owned)  # A reload that revokes the last key must not let everybody in.
        self._keyring = Keyring(owned, open_if_empty=not self._guarded)
        self._caches = settings.caches()
        self._salting = any(salt for salt, _ in self._caches.values())

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]:
        """Those of the models, by name, that a tenant may use."""
        terms = self._tenants.get(tenant)
        if terms is None:
            return models
        return {name: entry for name, entry in models.items() if terms.may_use(name, entry.get("parent"))}

    def identify(self, context: RequestContext) -> RequestContext:
        """The request on the terms of the tenant that owns its key."""
        name, key_id = self._keyring.owner(context.client.headers)
        if (tenant := self._tenants.get(name)) is None:
            return replace(context, key_id=key_id) if key_id else context
        return replace(
            context,
            tenant=name,
            key_id=key_id,
            priority=tenant.priority,
            share=tenant.share,
            flex=tenant.flex,
        )

    async def let_in(self, context: RequestContext) -> None:
        """Check the tenant's limits, before the body is read."""
        tenant = self._tenants.get(context.tenant)
        if tenant is None or context.from_region or context.route in _UNLIMITED_ROUTES:
            return
        if tenant.max_concurrent_requests:
            await self.concurrency.enter(context, tenant.max_concurrent_requests)
        await self.limiter.count_request(context, tenant)

    async def check_model(self, context: RequestContext) -> RequestContext:
        """Another tenant's model looks like one that does not exist. Only listed names pass, since some
        engines answer to any name."""
        tenant = self._tenants.get(context.tenant)
        if tenant is None or tenant.models is None or context.from_region:
            return context
        name = context.body.text("model") or ""
        models = self._pools.models()
        listed = listed_name(name, models)
        if listed is None or not tenant.may_use(listed, models[listed].get("parent")):
            raise self._pools.unknown_model()
        if field := next(filter(context.body.raw, ADAPTER_FIELDS), None):
            message = f"This key may choose an adapter only by `model`, not `{field}`."
            raise Refusal(400, "unsupported", message, param=field)
        return context

    def check_tokens(self, context: RequestContext) -> None:
        """Raises a Refusal if the tenant has run out of tokens since the request was let in."""
        if not context.from_region and (tenant := self._tenants.get(context.tenant)):
            self.limiter.check_tokens(context, tenant)

    async def admit(self, context: RequestContext) -> RequestContext:
        """Put the tenant's terms on the request, and reserve its tokens."""
        if is_salted := self._salting and context.is_metered:
            self._check_isolation(context)  # Also for another region, which cannot see these engines.
        if context.from_region:
            return context
        name = context.tenant
        if not (name or self._tenants):
            return replace(context, needs_usage=True) if self._needs_usage else context
        if name not in self._caches:
            raise Refusal(401, "invalid_api_key", "The key was revoked a moment ago.")
        # The engines have queues too, where a client's own priority would pass other tenants.
        edits: dict[str, Any] = {"priority": REMOVE}
        if is_salted:
            edits |= isolating_edits(self._caches[name], context.api, context.body)
        tenant = self._tenants.get(name)
        is_limited = bool(tenant and tenant.tokens_per_minute) and context.is_metered
        context = replace(
            context, body=context.body.edited(edits), needs_usage=self._needs_usage or is_limited
        )
        if tenant:  # After the edits, so that the prompt is read only once.
            await self.limiter.reserve_tokens(context, tenant)
        return context

    def leave(self, context: RequestContext) -> None:
        self.concurrency.leave(context)

    def _check_isolation(self, context: RequestContext) -> None:
        """The settings do not name every pool's engine, so this cannot be checked at start."""
        flows, aliases = self._pools.flows.values(), self._pools.aliases
        model = context.body.text("model") or ""
        for pool in (flow.pool for flow in flows if flow.pool.handshake.honours_cache_salt is None):
            if len(flows) == 1 or aliases.get(model, model) in pool.models:
                names = [*pool.models, *(alias for alias, name in aliases.items() if name in pool.models)]
                if len(self._settings.kept_apart(names)) > 1:
                    cards = (card for each in pool.endpoints.values() for card in each.models.values())
                    check_engines({str(card.get("owned_by")) for card in cards}, self._settings)
