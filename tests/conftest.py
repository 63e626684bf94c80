import gc

import uvloop


def pytest_collection_finish(session):
    """Otherwise the garbage collector takes a tenth of the run, mostly to scan what stays alive."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_asyncio_loop_factories(config, item):
    """The loop that the proxy really runs on."""
    return {"uvloop": uvloop.new_event_loop}
