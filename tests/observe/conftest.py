import secrets

import pytest

from tests.fleet.site import Site
from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def shared(redis_server):
    """The settings that make replicas one fleet, apart from the fleets of other tests."""
    return {"redis_url": redis_server.url, "redis_prefix": secrets.token_hex(4)}


@pytest.fixture
async def site():
    async with Site() as site:
        yield site
