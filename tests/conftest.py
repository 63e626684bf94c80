import gc

import uvloop


def pytest_collection_finish(session):
    """Otherwise the collector would scan the SDKs' many classes again and again."""
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    """The loop that the proxy really runs on."""
    return {"uvloop": uvloop.new_event_loop}
