"""Authentication, and a tenant's terms: its models, rate limits, priority and cache salt."""

import hashlib
from fnmatch import fnmatchcase
from typing import Any

from pdproxy.apis.body import REMOVE
from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.front.keys import Keyring
from pdproxy.tenants.limits import RateLimiter
from pdproxy.tenants.settings import Tenant, TenantSettings


class TenantAuth:
    def __init__(self, settings: TenantSettings, *, needs_usage: bool = False) -> None:
        self.limiter = RateLimiter()
        self._needs_usage = needs_usage
        self._guarded = False
        self.configure(settings)

    def configure(self, settings: TenantSettings) -> None:
        self._tenants = tenants = settings.tenants
        owned = [(key, name) for name, tenant in tenants.items() for key in tenant.keys]
        owned += ((key, "") for key in settings.api_keys)
        self._guarded |= bool(owned)  # A reload that revokes the last key must not let everybody in.
        self._keyring = Keyring(owned, open_if_empty=not self._guarded)
        self._salting = any(tenant.cache_salt for tenant in tenants.values())

    def identify(self, context: RequestContext) -> None:
        """Find the tenant that owns the request's key. Raises a Refusal, before the body is read."""
        context.tenant, context.key_id = self._keyring.owner(context.client_headers)

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]:
        """Those of the models, by name, that a tenant may use."""
        terms = self._tenants.get(tenant)
        return {name: entry for name, entry in models.items() if terms is None or _allows(terms, name)}

    async def admit(self, context: RequestContext) -> None:
        """Raise a Refusal, or put the tenant's terms on the request."""
        context.needs_usage |= self._needs_usage
        name = context.tenant
        if not (name or self._tenants):
            return
        tenant = self._tenants.get(name)
        if tenant is not None:
            _check_model(tenant, context)
            context.priority, context.share = tenant.priority, tenant.share
        elif name:
            raise Refusal(401, "invalid_api_key", "The key was revoked a moment ago.")
        # The engines have queues too, where a client's own priority would pass other tenants.
        edits: dict[str, Any] = {"priority": REMOVE}
        if self._salting and context.generates:
            edits["cache_salt"] = _salt(tenant, context)
        context.body = context.body.edited(edits)
        if tenant is not None:  # After the edits, so that the prompt is read only once.
            await self.limiter.reserve(context, tenant)


def _allows(tenant: Tenant, model: str) -> bool:
    return tenant.models is None or any(
        model == pattern or fnmatchcase(model, pattern) for pattern in tenant.models
    )


def _check_model(tenant: Tenant, context: RequestContext) -> None:
    """Another tenant's model looks like one that does not exist."""
    if not _allows(tenant, context.body.text("model") or ""):
        raise Refusal(404, "model_not_found", "No such model is served here. GET /v1/models lists them.")
    if tenant.models is not None and context.body.raw("lora_path"):
        raise Refusal(400, "unsupported", "This key may choose an adapter only by `model`, not `lora_path`.")


def _salt(tenant: Tenant | None, context: RequestContext) -> str:
    """Every request gets one, so that no client can choose another tenant's. Its own is mixed in."""
    salt = tenant.cache_salt if tenant else False
    parts = (salt, context.tenant if salt is True else None, context.body.raw("cache_salt"))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
