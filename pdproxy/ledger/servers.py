"""Finds the Redis server that holds a key, through Sentinel or Cluster where the URL says so."""

import asyncio
from collections.abc import Callable
from typing import Any

from redis.crc import key_slot

from pdproxy.ledger.link import Argument, Link, LinkError, open_link
from pdproxy.ledger.url import Address, Login, RedisUrl

GUIDE_TIMEOUT_S = 1.0


class Servers:
    def __init__(self, url: RedisUrl) -> None:
        self.url = url
        self._guides = list(url.addresses)
        """The Sentinels or Cluster nodes to ask, the last that answered first."""

    async def connect(self, address: Address) -> Link:
        return await open_link(address, self.url.login, self.url.tls, self.url.db)

    async def locate(self, key: str) -> Address:
        match self.url.topology:
            case "standalone":
                return self.url.addresses[0]
            case "sentinel":
                command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.url.master_name)
                return await self._ask_guides(self.url.sentinel_login, command, self._master)
            case "cluster":
                slot = key_slot(key.encode())
                return await self._ask_guides(
                    self.url.login,
                    ("CLUSTER", "SLOTS"),
                    lambda guide, shards: self._owner(guide, shards, slot),
                )

    async def _ask_guides(
        self, login: Login, command: tuple[Argument, ...], read: Callable[[Address, Any], Address]
    ) -> Address:
        problem = ""
        for guide in list(self._guides):
            try:
                async with asyncio.timeout(GUIDE_TIMEOUT_S):
                    link = await open_link(guide, login, self.url.tls)
                    try:
                        return read(guide, *await link.ask(command))
                    finally:
                        link.end("answered")
            except (LinkError, OSError) as error:
                problem = f"{guide}: {str(error) or 'no answer'}"
                self._guides.sort(key=guide.__eq__)
        raise LinkError(problem)

    def _master(self, guide: Address, reply: Any) -> Address:
        if not reply:
            raise LinkError(f"the Sentinel knows no master named {self.url.master_name!r}")
        return Address(reply[0].decode(), int(reply[1]))

    def _owner(self, guide: Address, shards: Any, slot: int) -> Address:
        def address(node: Any) -> Address:
            return Address(node[0].decode() if node[0] else guide.host, node[1])

        # Remember every node, so that the cluster can still be found once those in the URL are gone.
        nodes = [address(node) for shard in shards for node in shard[2:]]
        self._guides = list(dict.fromkeys([guide, *nodes, *self.url.addresses]))
        for first, last, master, *_ in shards:
            if first <= slot <= last:
                return address(master)
        raise LinkError(f"no shard serves slot {slot}")
