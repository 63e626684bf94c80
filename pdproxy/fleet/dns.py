"""Endpoints from DNS: one for each address of a name."""

import asyncio
import socket
from collections.abc import Callable

from yarl import URL

from pdproxy.fleet.endpoint import EndpointSpec
from pdproxy.fleet.settings import DNS, EndpointSettings

INTERVAL_S = 1.0
_TIMEOUT_S = 3.0
_MISSES_TO_BELIEVE = 3


async def resolve(host: str) -> list[str]:
    """A dual-stack server has two addresses and one cache, so IPv6 counts only where there is no IPv4."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family = socket.AF_INET if any(each[0] == socket.AF_INET for each in found) else socket.AF_INET6
    return sorted({str(each[4][0]) for each in found if each[0] == family})


async def watch_dns(
    role_name: str,
    settings: EndpointSettings,
    report: Callable[[list[EndpointSpec] | None, str | None], None],
) -> None:
    """`report` gets the specs, or None to keep the last ones, and what went wrong."""
    url, misses = URL(settings.url.removeprefix(DNS)), 0
    while True:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                addresses = await resolve(url.raw_host or "")
        except (OSError, UnicodeError) as error:
            # A headless Service with no pod has no name at all. Any other failure says nothing of the pods.
            unknown = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
            misses = misses + 1 if unknown else 0
            problem = f"cannot resolve {url.host}: {str(error) or 'timed out'}"
            report([] if misses >= _MISSES_TO_BELIEVE else None, problem)
        else:
            misses = 0
            urls = [str(url.with_host(address)).rstrip("/") for address in addresses]
            report(
                [EndpointSpec(role_name, settings.model_copy(update={"url": u}), "dns") for u in urls], None
            )
        await asyncio.sleep(INTERVAL_S)
