"""Wires up who may call."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from pdproxy.tenants.gate import Gate

if TYPE_CHECKING:
    from pdproxy.app.replica import App


async def start_accounting(app: "App", stack: AsyncExitStack) -> Gate:
    return Gate(app.settings)
