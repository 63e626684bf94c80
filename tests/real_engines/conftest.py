"""Fixtures that start real engines, or use those that are already running.

The make targets choose tests by name. A test has `sglang`, `llamacpp` or `mooncake` in its name or its
parameters exactly when it needs such a server.
"""

import contextlib

import pytest

from tests.real_engines import servers
from tests.real_engines.splits import SPLITS, stack_of

pytest.register_assert_rewrite("tests.real_engines.clients")

SHARED_PAIRS = ("vllm", "sglang")


@pytest.fixture(scope="session")
def shared():
    """Gives servers that stay up until the end of the run, because several files use them."""
    with contextlib.ExitStack() as kept:
        yield lambda *names: kept.enter_context(servers.running(*names))


@pytest.fixture(scope="session")
def shared_pair(shared):
    return lambda name: shared(f"{name}-prefill", f"{name}-decode")


@pytest.fixture(scope="session")
def vllm_pair(shared_pair):
    return shared_pair("vllm")


@pytest.fixture(scope="module", params=SPLITS)
def stack(request, shared_pair):
    split = SPLITS[request.param]
    if split.pair in SHARED_PAIRS:
        shared_pair(split.pair)
    with stack_of(split) as stack:
        yield stack
