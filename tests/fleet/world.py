"""Three regions, each a replica in front of a pair of engines."""

import socket
from time import monotonic

from tests.support.rig import until

NAMES = ("us", "eu", "ap")
KEY = "a-secret-of-the-regions"


class World(dict):
    """The replicas, by region."""

    @classmethod
    async def start(cls, site, own=lambda name: {}, weights=lambda owner, name: 1, settle=True, **sim):
        world = cls()
        world._site, world._own, world._weights = site, own, weights
        world.engines = {name: await site.pair(**sim) for name in NAMES}
        world._ports = {name: site.enter_context(_reserved()).getsockname()[1] for name in NAMES}
        for name in NAMES:
            await world.open(name)
        if settle:
            await world.settled()
        return world

    def settings(self, name):
        prefill, decode = self.engines[name]
        regions = {
            other: {"url": f"127.0.0.1:{port}", "weight": self._weights(name, other)}
            for other, port in self._ports.items()
        }
        return {
            "prefill": [prefill.url],
            "decode": [decode.url],
            "outage_wait_s": 0,
            "region": name,
            "regions": regions,
            "region_keys": [KEY],
            "port": self._ports[name],
            **self._own(name),
        }

    async def open(self, name):
        self[name] = await self._site.replica(**self.settings(name))

    async def settled(self):
        def peers():
            return [each for replica in self.values() for each in replica.app.state()["regions"]]

        await until(lambda: all(each["healthy"] and each["models"] for each in peers()))

    async def agreed(self, session, host):
        visits = [replica.app.pools.regions.spilled for replica in self.values()]
        await until(lambda: all(each.region_of(session, monotonic()) == host for each in visits))

    async def idle(self):
        await until(lambda: not any(replica.app.clients.drain.open for replica in self.values()))


def _reserved():
    """Keeps a port from other tests. A replica can still listen on it, since this socket does not."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
