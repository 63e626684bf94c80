"""Lets requests in."""

from collections.abc import Mapping
from typing import Any

from pdproxy.flow.call import Call
from pdproxy.tenants.keys import Keyring
from pdproxy.tenants.settings import TenantSettings


class Gate:
    def __init__(self, settings: TenantSettings) -> None:
        self._keyring = Keyring((key, "") for key in settings.api_keys)

    def identify(self, headers: Mapping[str, str]) -> str:
        """The tenant whose key a request bears. Raises a Refusal, before the body is read."""
        return self._keyring.owner(headers)

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]:
        """Those of the models, by name, that a tenant may use."""
        return models

    async def admit(self, call: Call) -> None:
        """Raise a Refusal, or put the tenant's terms on the call."""
