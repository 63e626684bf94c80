from tests.observe.conftest import redis_server, shared, site

__all__ = ["redis_server", "shared", "site"]
