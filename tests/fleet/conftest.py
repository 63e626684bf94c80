import pytest

from tests.fleet.site import Site
from tests.support.redis import RedisServer


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server
