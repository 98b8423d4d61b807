"""Tests that need root, or programs beyond Python and a compiler."""

import os

import pytest

from tests.tools.network import Network
from tests.tools.sites import Site


@pytest.fixture(scope="session", autouse=True)
def _needs_root():
    assert os.geteuid() == 0, "these tests make namespaces, so run them as root"


@pytest.fixture
def network():
    made = Network()
    yield made
    made.close()


@pytest.fixture
def start_hosts(network, make_daemon, key_file):
    """Daemons with default addresses, each in a network namespace of its own."""

    def start(count, *flags):
        daemons = []
        for number in range(count):
            host = network.add_host()
            daemon = make_daemon(
                f"--key-file={key_file}",
                f"--node-name=host{number}",
                *flags,
                listen=(),
                prefix=host.prefix,
            )
            daemon.address, daemon.host = host.address, host
            daemons.append(daemon.start(wait=False))
        return [daemon.wait_ready() for daemon in daemons]

    return start


@pytest.fixture
def make_site(start_hosts, scratch):
    made = []

    def make(count):
        made.append(Site(start_hosts(count), scratch))
        return made[-1]

    yield make
    for site in made:
        site.close()
