import gc

import pytest
import uvloop
from structlog.testing import capture_logs


def pytest_collection_finish(session):
    """Otherwise the garbage collector takes a tenth of the run, mostly to scan what stays alive."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_asyncio_loop_factories(config, item):
    """The loop that the proxy really runs on."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def logged():
    """Gives the lines of one event that this process has logged during the test."""
    with capture_logs() as lines:
        yield lambda event: [line for line in lines if line["event"] == event]
