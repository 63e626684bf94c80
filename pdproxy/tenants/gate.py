"""Lets requests in, on their tenants' terms."""

import hashlib
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from time import monotonic
from typing import Any

from pdproxy.apis import APIS
from pdproxy.apis.body import REMOVE
from pdproxy.apis.errors import Refusal, busy
from pdproxy.flow.call import Call
from pdproxy.flow.report import Report
from pdproxy.front.keys import Keyring
from pdproxy.routing.prompts import Estimator
from pdproxy.tenants.rates import Bucket, Rates
from pdproxy.tenants.settings import Tenant, TenantSettings


class Gate:
    def __init__(self, settings: TenantSettings, *, needs_usage: bool = False) -> None:
        self.rates = Rates()
        self._needs_usage = needs_usage
        self._estimator = Estimator()
        self._advances: dict[int, tuple[Bucket, int]] = {}
        """For the `id` of each open request's report: the tokens spent on an estimate."""
        self._guarded = False
        self.configure(settings)

    def configure(self, settings: TenantSettings) -> None:
        self._tenants = tenants = settings.tenants
        owned = [(key, name) for name, tenant in tenants.items() for key in tenant.keys]
        owned += ((key, "") for key in settings.api_keys)
        self._guarded |= bool(owned)  # A reload that revokes the last key must not let everybody in.
        self._keyring = Keyring(owned, open_if_empty=not self._guarded)
        self._salting = any(tenant.cache_salt for tenant in tenants.values())

    def identify(self, headers: Mapping[str, str]) -> str:
        """The tenant whose key a request bears. Raises a Refusal, before the body is read."""
        return self._keyring.owner(headers)

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]:
        """Those of the models, by name, that a tenant may use."""
        terms = self._tenants.get(tenant)
        return {name: entry for name, entry in models.items() if terms is None or _allows(terms, name)}

    async def admit(self, call: Call) -> None:
        """Raise a Refusal, or put the tenant's terms on the call."""
        call.needs_usage |= self._needs_usage
        name = call.report.tenant
        if not (name or self._tenants):
            return
        tenant = self._tenants.get(name)
        if tenant is not None:
            _check_model(tenant, call)
            self._spend(name, tenant, call)
            call.priority, call.share = tenant.priority, tenant.share
        elif name:
            raise Refusal(401, "invalid_api_key", "The key was revoked a moment ago.")
        # The engines have queues too, where a client's own priority would pass other tenants.
        edits: dict[str, Any] = {"priority": REMOVE}
        if self._salting and call.report.route in APIS:
            edits["cache_salt"] = _salt(tenant, call)
        call.body = call.body.edited(edits)

    def settle(self, report: Report, tokens: int) -> None:
        """A request has ended, and used this many tokens."""
        if advance := self._advances.pop(id(report), None):
            bucket, spent = advance
            self.rates.spend(bucket, tokens - spent, monotonic())
            if report.prompt and report.model and report.usage.prompt and not report.usage_is_estimate:
                self._estimator.learn(report.prompt, report.usage.prompt)

    def _spend(self, name: str, tenant: Tenant, call: Call) -> None:
        now = monotonic()
        requests = Bucket.of(name, "request", tenant.requests_per_minute)
        tokens = Bucket.of(name, "token", tenant.tokens_per_minute)
        waits = [(self.rates.wait_s(bucket, now), bucket) for bucket in (requests, tokens) if bucket]
        if waits and (worst := max(waits))[0]:
            raise _over_rate(*worst)
        if requests:
            self.rates.spend(requests, 1, now)
        if tokens:
            estimate = call.prompt(self._estimator).tokens if call.report.route in APIS else 0
            self.rates.spend(tokens, estimate, now)
            self._advances[id(call.report)] = tokens, estimate
            call.needs_usage = True


def _over_rate(wait_s: float, bucket: Bucket) -> Refusal:
    seconds = math.ceil(wait_s)
    message = f"This key is over its {bucket.per_minute:,} {bucket.unit}s a minute. Try again in {seconds} s."
    return busy(429, f"{bucket.unit}_rate", message, seconds)


def _allows(tenant: Tenant, model: str) -> bool:
    return tenant.models is None or any(
        model == pattern or fnmatchcase(model, pattern) for pattern in tenant.models
    )


def _check_model(tenant: Tenant, call: Call) -> None:
    """Another tenant's model looks like one that does not exist."""
    if not _allows(tenant, call.body.text("model") or ""):
        raise Refusal(404, "model_not_found", "No such model is served here. GET /v1/models lists them.")
    if tenant.models is not None and call.body.raw("lora_path"):
        raise Refusal(400, "unsupported", "This key may choose an adapter only by `model`, not `lora_path`.")


def _salt(tenant: Tenant | None, call: Call) -> str:
    """Every request gets one, so that no client can choose another tenant's. Its own is mixed in."""
    salt = tenant.cache_salt if tenant else False
    parts = (salt, call.report.tenant if salt is True else None, call.body.raw("cache_salt"))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
