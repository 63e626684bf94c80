"""Passwords, TLS, Sentinel and Cluster, against the real thing."""

import trustme
from structlog.testing import capture_logs

from tests.ledger.rig import A, B, Replicas, becomes, book, loads, on, prompt, until
from tests.support.redis import Cluster, RedisServer, SentinelGroup


async def share(replicas, pool="pool"):
    """Start two replicas, and check that both a booking and the redis-py client get through."""
    one, two = await replicas.start(pool=pool), await replicas.start(pool=pool)
    await book(one, on(A, session="s"))
    one.remember(prompt(A, [1]))
    await becomes(lambda: loads(two), {A: (1, 100, 0)})
    store = replicas.stores[one]
    assert await store.client.incr(store.key("tenant", pool)) == 1
    return one, two


async def problem(url):
    with capture_logs() as logs:
        async with Replicas(url) as replicas:
            ledger = await replicas.start()
            await book(ledger, on(A))
            status = replicas.stores[ledger].status()
    assert status["degraded"]
    assert "secret" not in f"{status}{logs}"
    return status["problem"]


async def test_a_user_needs_only_the_prefixs_keys_and_channels():
    with RedisServer("user proxy on >p@ss/+secret ~test* &test* +@all -@dangerous") as server:
        async with Replicas(server.url.replace("//", "//proxy:p@ss%2F+secret@")) as replicas:
            await share(replicas)


async def test_a_missing_or_wrong_password_is_named():
    with RedisServer("requirepass right", password="right") as server:
        assert "wants a password" in await problem(server.url)
        assert "WRONGPASS" in await problem(server.url.replace("//", "//:secret@"))


async def test_tls_with_a_client_certificate(tmp_path):
    authority, ca, identity = trustme.CA(), tmp_path / "ca.pem", tmp_path / "identity.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(identity)
    files = [f"tls-cert-file {identity}", f"tls-key-file {identity}", f"tls-ca-cert-file {ca}"]
    with RedisServer("tls-port {spare_port}", *files) as server:
        url = f"rediss://127.0.0.1:{server.client.config_get('tls-port')['tls-port']}"
        async with Replicas(f"{url}?ssl_ca_certs={ca}&ssl_certfile={identity}") as replicas:
            await share(replicas)
        assert "certificate verify failed" in await problem(url)


async def test_sentinel_fails_over_while_the_old_master_still_takes_writes():
    with SentinelGroup() as group:
        assert "no master named 'other'" in await problem(group.url.replace("/main", "/other"))
        async with Replicas(group.url) as replicas:
            one, two = await share(replicas)
            group.fail_over()
            await until(lambda: group.standby.client.info()["role"] == "master")
            await book(two, on(B))
            expected = {A: (1, 100, 0), B: (1, 100, 0)}
            await becomes(lambda: replicas.in_redis(group.standby.client), expected)
            await becomes(lambda: [loads(one), loads(two)], [expected] * 2)


async def test_pools_spread_over_a_cluster_and_survive_the_loss_of_a_master():
    with Cluster() as cluster:
        pools = ["llama", "qwen", "kimi", "glm"]
        async with Replicas(cluster.url) as replicas:
            ledgers = {pool: await share(replicas, pool) for pool in pools}
            held = [node.client.keys("*:state") for node in cluster.masters]
            assert all(held)
            moved = [pool for pool in pools if replicas.key("state", pool).encode() in held[0]]
            assert "redis+cluster://" in await problem(cluster.standby.url)

            cluster.fail_over()
            expected = {A: (1, 100, 0), B: (1, 100, 0)}
            for one, two in ledgers.values():
                await book(two, on(B))
                await becomes(lambda one=one: loads(one), expected)
            for pool in moved:
                await becomes(lambda pool=pool: replicas.in_redis(cluster.standby.client, pool), expected)
