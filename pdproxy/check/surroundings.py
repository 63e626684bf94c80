"""Checks what the proxy needs besides its engines: Redis, its files and its keys."""

import os
from collections.abc import Iterator
from pathlib import Path

from pdproxy.apis.errors import Refusal
from pdproxy.check.findings import Finding, fail, ok, warn
from pdproxy.common.repeat import wait_until
from pdproxy.front.settings import is_loopback
from pdproxy.ledger.client import REDIS_ERRORS, close_client, make_client
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.ledger.url import parse_url
from pdproxy.settings import Settings
from pdproxy.stored.chain import new_id, region_tag
from pdproxy.stored.in_redis import RedisStore
from pdproxy.stored.store import Limits

_SCRATCH_POOL = "pdproxy-check"
_SCRATCH_LIMITS = Limits(ttl_s=60, tenant_bytes=100_000, chain_bytes=100_000)
_REDIS_TIMEOUT_S = 10.0


def examine(settings: Settings) -> Iterator[Finding]:
    for name, path in (("usage_file", settings.usage_file), ("record", settings.record)):
        if path is not None and not _appendable(path.expanduser()):
            yield fail(name, f"{path} cannot be written.", "Make its folder, and let this user write there.")
    if not is_loopback(settings.host) and not (settings.api_keys or settings.tenants):
        text = f"whoever can reach {settings.host}:{settings.port} may use the engines."
        yield warn("host", text, "Set api_keys, unless a gateway in front checks keys.")
    if not is_loopback(settings.admin_host) and not settings.admin_token:
        text = "off loopback and without a token, the admin listener serves only /metrics."
        yield warn("admin_host", text, "Set admin_token to use the status page.")


async def try_redis(settings: RedisSettings) -> Finding:
    """Joins a ledger of its own, as a replica would, so that scripts, channels and ACLs are tried too."""
    if settings.redis_url is None:
        return ok("Redis", "not used. The ledger is in memory, which is right for one replica.")
    ledgers = Ledgers(settings)
    ledgers.open(_SCRATCH_POOL)
    try:
        await ledgers.start()
        has_synced = await wait_until(lambda: ledgers.synced, _REDIS_TIMEOUT_S)
        problem = ledgers.status()["problem"] if has_synced else "it does not answer"
    finally:
        await ledgers.close()
    if problem is None:
        return ok("Redis", "a replica can join the ledger.")
    fix = "Check that Redis runs, and the address, user and password in redis_url. Use rediss:// for TLS."
    return fail("Redis", f"{problem.rstrip('.')}.", fix)


async def try_response_store(settings: Settings) -> list[Finding]:
    """Stores an empty response under a tenant of its own, reads it back and deletes it."""
    if not settings.store_responses:
        return []
    if (url := settings.responses_redis_url or settings.redis_url) is None:
        text = "responses are kept in memory, so other replicas cannot find them and a restart loses them."
        return [warn("store_responses", text, "Set redis_url or responses_redis_url.")]
    store = RedisStore(url.get_secret_value(), settings.redis_prefix, _SCRATCH_LIMITS)
    response_id = new_id(region_tag(""))
    try:
        await store.save(_SCRATCH_POOL, [response_id], b"")
        await store.load(_SCRATCH_POOL, response_id)
        await store.delete(_SCRATCH_POOL, response_id)
    except Refusal:
        name = "responses_redis_url" if settings.responses_redis_url else "redis_url"
        fix = f"Check that the Redis in {name} runs, has free memory, and lets this user run scripts."
        return [fail("store_responses", "a response cannot be stored.", fix)]
    finally:
        await store.close()
    return await _ways_to_lose(url.get_secret_value()) or [
        ok("store_responses", "a response can be stored in Redis.")
    ]


async def _ways_to_lose(url: str) -> list[Finding]:
    """A Redis whose user may not ask about its settings gets the benefit of the doubt."""
    client, found = make_client(parse_url(url)), []
    try:
        info = await client.info()
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            text = f"with maxmemory-policy {policy}, a full Redis evicts stored responses."
            found.append(warn("store_responses", text, "Set maxmemory-policy noeviction."))
        if not info.get("aof_enabled") and (await client.config_get("save")).get("save") == "":
            text = "this Redis keeps nothing on disk, so a restart loses the stored responses."
            found.append(warn("store_responses", text, "Set appendonly yes."))
    except REDIS_ERRORS:
        pass
    finally:
        await close_client(client)
    return found


def _appendable(path: Path) -> bool:
    if os.path.exists(path):
        return os.access(path, os.W_OK) and not path.is_dir()
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
