import pytest

from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def redis_server():
    """Shared between tests, each under a prefix of its own."""
    with RedisServer() as server:
        yield server
