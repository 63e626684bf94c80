import pytest

from tests.fleet.site import Site
from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def redis_server():
    """Shared between tests, each under a prefix of its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture
async def site():
    async with Site() as site:
        yield site
