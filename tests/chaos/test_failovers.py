"""Redis loses its master under traffic, and its standby takes over."""

import asyncio

import pytest

from tests.chaos.run import Chaos
from tests.chaos.site import Site
from tests.replicas.processes import eventually
from tests.support.redis import Cluster, SentinelGroup


def kill_the_master(group):
    """Sentinel has to notice the death, and promote the standby, by itself."""
    group.master.kill()


@pytest.mark.parametrize(
    ("topology", "fail_over"), [(SentinelGroup, kill_the_master), (Cluster, Cluster.fail_over)]
)
async def test_a_failover_costs_no_request_and_no_bill(topology, fail_over):
    async with Site("vllm", speed=2) as site:
        await site.open(topology(), replicas=2)
        redis, chaos = site.main.redis, Chaos(site, seed=2, clients=16)

        async def share_one_ledger():
            ledgers = [(await replica.state())["ledger"] for replica in site.main.replicas]
            return all(not ledger["degraded"] and ledger["replicas"] == 2 for ledger in ledgers)

        async def standby_holds_the_ledger():
            standby = redis.standby.client
            return standby.info()["role"] == "master" and bool(
                standby.info("commandstats").get("cmdstat_evalsha")
            )

        async with chaos.traffic():
            await eventually(share_one_ledger)
            await chaos.more_requests(40)
            await asyncio.to_thread(fail_over, redis)
            await eventually(standby_holds_the_ledger)
            await eventually(share_one_ledger)
            await chaos.more_requests(40)
        assert not chaos.problems(), "\n".join(chaos.problems())
        assert not chaos.verdicts["unresumable"]
