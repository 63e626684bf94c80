"""Fixtures that start real engines, or use those that are already running."""

import pytest

from tests.real_engines import servers
from tests.real_engines.splits import SPLITS, stack_of

pytest.register_assert_rewrite("tests.real_engines.clients")


@pytest.fixture(scope="module", params=SPLITS)
def stack(request):
    with stack_of(SPLITS[request.param]) as stack:
        yield stack


@pytest.fixture(scope="module")
def vllm_pair():
    with servers.running("vllm-prefill", "vllm-decode") as pair:
        yield pair
