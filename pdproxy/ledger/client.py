"""A redis-py client for the same servers, for whatever is off the path of a request."""

from typing import Any

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from pdproxy.ledger.url import Login, RedisUrl

Client = Redis | RedisCluster
REDIS_ERRORS = (RedisError, RedisClusterException, OSError)

MAX_CONNECTIONS = 32
"""For the calls that requests wait for, so that a burst does not open a connection for each."""
TIMEOUT_S = 1.0
CONNECT_TIMEOUT_S = 3.0
"""With TLS, redis-py loads the system's certificates within this time."""


def make_client(url: RedisUrl, timeout_s: float = TIMEOUT_S) -> Client:
    """It connects on first use, and never repeats a command: a repeated increment would count twice."""
    options = _options(url, url.login)
    options["socket_timeout"] = timeout_s
    match url.topology:
        case "standalone":
            return Redis(host=url.addresses[0].host, port=url.addresses[0].port, db=url.db, **options)
        case "sentinel":
            sentinels = Sentinel(url.addresses, sentinel_kwargs=_options(url, url.sentinel_login))
            master: Redis = sentinels.master_for(url.master_name, db=url.db, **options)
            return master
        case "cluster":
            nodes = [ClusterNode(*address) for address in url.addresses]
            return RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)


async def close_client(client: Client) -> None:
    await client.aclose()
    sentinels = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
    for sentinel in sentinels.sentinels if sentinels else ():
        await sentinel.aclose()


def _options(url: RedisUrl, login: Login) -> dict[str, Any]:
    return {
        "username": login.username,
        "password": login.password,
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": CONNECT_TIMEOUT_S,
        "retry": Retry(NoBackoff(), 0),
        **({"ssl": True, **url.tls_files} if url.tls else {}),
    }
