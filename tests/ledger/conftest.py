from collections import defaultdict

import pytest

from pdproxy.routing.index import PrefixIndex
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


@pytest.fixture
def indexed(monkeypatch):
    """`indexed(ledger)`: the prompts that its index was given and has not forgotten, with their times."""
    calls = defaultdict(list)
    add, forget = PrefixIndex.add, PrefixIndex.forget

    def record_add(index, prompt, now):
        calls[index].append((prompt, now))
        return add(index, prompt, now)

    def record_forget(index, endpoint):
        calls[index] = [call for call in calls[index] if call[0].endpoint != endpoint]
        forget(index, endpoint)

    monkeypatch.setattr(PrefixIndex, "add", record_add)
    monkeypatch.setattr(PrefixIndex, "forget", record_forget)
    return lambda ledger: dict(calls[ledger.mirror.index])
