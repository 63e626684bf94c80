import pytest

from tests.ledger.rig import Replicas
from tests.support.redis import RedisServer, Relay


@pytest.fixture(scope="session")
def redis_server():
    """Shared between tests, each under a prefix of its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def own_server():
    """For a test to break."""
    with RedisServer() as server:
        yield server


@pytest.fixture
async def relay(redis_server):
    async with Relay(redis_server.port) as relay:
        yield relay


@pytest.fixture
async def replicas(redis_server):
    async with Replicas(redis_server.url) as replicas:
        yield replicas
