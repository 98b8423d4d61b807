"""The link between two daemons, when the cable that it uses fails."""

import time

import pytest

import ranklink
from tests.tools.inside import exchange, raises
from tests.tools.network import cable
from tests.tools.ranks import each

NODE_TIMEOUT = 2


@pytest.mark.parametrize("cut", ["unplugged", "switched off"])
def test_a_node_is_lost_only_with_its_last_address(
    network, make_daemon, key_file, launch, flags, cut
):
    def rank(group):
        flags.set(f"joined-{group.rank}")
        flags.wait("first cut")
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        flags.set(f"unharmed-{group.rank}")
        with raises(ranklink.PeerLost, cause="node_lost"):
            channel.recv(bytearray(1), timeout=5 * NODE_TIMEOUT)

    hosts = one, other = network.add_host(), network.add_host()
    cable(one, other, "spare", "10.78.1.1/24", "10.78.1.2/24")
    daemons = []
    for number, host in enumerate(hosts, 1):
        # Both have this address, and each refuses connections to the other's port there.
        host.ip("link", "add", "docker0", "up", "type", "bridge")
        host.ip("address", "add", "172.17.0.1/16", "dev", "docker0")
        settings = f"--key-file={key_file}", f"--node-timeout={NODE_TIMEOUT}"
        daemon = make_daemon(*settings, listen=[f"0.0.0.0:{16600 + number}"], prefix=host.prefix)
        daemon.address = f"{host.address}:{16600 + number}"
        daemons.append(daemon.start(wait=False))
    job = launch.start(rank, on=[d.wait_ready() for d in daemons], HCCL_SOCKET_IFNAME="spare")
    job.wait_for(flags, *each("joined", range(2)))
    if cut == "unplugged":
        other.unplug()
    else:
        other.ip("link", "set", "eth0", "down")
    time.sleep(1.25 * NODE_TIMEOUT)
    flags.set("first cut")
    job.wait_for(flags, *each("unharmed", range(2)))
    assert any("link down" in daemon.log() for daemon in daemons)
    other.ip("link", "set", "spare", "down")
    job.results()
