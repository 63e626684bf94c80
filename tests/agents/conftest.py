import socket

import pytest

IN_EVERY_NAMESPACE = {
    "lo",
    "tunl0",
    "sit0",
    "gre0",
    "gretap0",
    "erspan0",
    "ip6tnl0",
    "ip6gre0",
    "ip_vti0",
    "ip6_vti0",
}
"""Loopback, and the unconnected tunnels that some kernels add."""


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    """The agents call their makers' servers when they can, so they run only where they cannot."""
    if {name for _, name in socket.if_nameindex()} - IN_EVERY_NAMESPACE:
        pytest.exit("run these tests with `make test-agents`, which cuts off the network", 2)
