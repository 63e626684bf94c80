import uvloop


def pytest_asyncio_loop_factories(config, item):
    """The loop that the proxy really runs on."""
    return {"uvloop": uvloop.new_event_loop}
