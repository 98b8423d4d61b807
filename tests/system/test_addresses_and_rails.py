"""Hosts with several NICs, misleading names, and only one address family."""

import subprocess
import sys

import pytest

import ranklink
from tests.tools.inside import exchange, raises
from tests.tools.network import cable, shaped_rails
from tests.tools.rail_tables import note_of, paths_of, send_one_way, write_table

NBYTES = 12 << 20


def connect(group):
    """The addresses of each path to rank 0, or from it to rank 1, and the channel's note."""
    peers = range(1, group.size) if group.rank == 0 else [0]
    channels = [group.create_channel(peer, "t") for peer in peers]
    for channel in channels:
        exchange(channel, nbytes=1 << 20)
    return [path[:2] for path in paths_of(channels[0])], note_of(channels[0])


def transfer(group):
    channel = group.create_channel(1 - group.rank, "t")
    send_one_way(group, channel, NBYTES)
    return [path[:2] for path in paths_of(channel)]


@pytest.fixture
def start_on(make_daemon, key_file):
    def start(hosts, root, listen=((), (), ()), prefixes=None):
        daemons = []
        for number, host in enumerate(hosts):
            flags = f"--key-file={key_file}", f"--node-name=host{number}"
            prefix = [*host.prefix, *(prefixes[number] if prefixes else ())]
            daemons.append(make_daemon(*flags, listen=listen[number], prefix=prefix))
            daemons[-1].address = root
            daemons[-1].start(wait=False)
        return [daemon.wait_ready() for daemon in daemons]

    return start


def test_two_links_shaped_two_to_one_share_the_bytes_so(start_hosts, launch, scratch):
    daemons = start_hosts(2)
    hosts = [daemon.host for daemon in daemons]
    table = write_table(scratch / "table.json", shaped_rails(hosts, 200))
    launch(transfer, on=daemons, RANK_TABLE_FILE=table)
    wide, narrow, control = map(hosts[0].sent, ("rail1", "rail2", "eth0"))
    assert wide + narrow > NBYTES > 100 * control
    assert wide / narrow == pytest.approx(2, rel=0.1)


def test_with_no_table_nics_are_paired_by_subnet(start_hosts, launch):
    daemons = start_hosts(2)
    one, other = (daemon.host for daemon in daemons)
    cable(one, other, "fast", "10.78.1.1/24", "10.78.1.2/24")
    cable(one, other, "apart", "10.78.2.1/24", "10.78.3.2/24")
    for number, host in enumerate((one, other), 1):
        host.ip("address", "add", f"10.78.4.{number}/24", "dev", "eth0")
    paths = launch(transfer, on=daemons)[0]
    assert paths == [("10.77.0.1", "10.77.0.2"), ("10.78.1.1", "10.78.1.2")]
    assert one.sent("fast") == pytest.approx(NBYTES / 2, rel=0.1)
    assert one.sent("eth0") == pytest.approx(NBYTES / 2, rel=0.1)


def test_hccl_settings_narrow_the_addresses(start_hosts, launch):
    def join_fails():
        with raises(ranklink.Unavailable, "'=fas' (HCCL_SOCKET_IFNAME)", "10.78.1.1 on fast"):
            ranklink.init()

    def create_fails(group):
        with raises(ranklink.Unavailable, "may use only 127.0.0.1", "HCCL_IF_IP"):
            group.create_channel(1 - group.rank, "t")

    daemons = start_hosts(2)
    cable(*(daemon.host for daemon in daemons), "fast", "10.78.1.1/24", "10.78.1.2/24")
    fast = ([("10.78.1.1", "10.78.1.2")], "")
    assert launch(connect, on=daemons, HCCL_SOCKET_IFNAME="^eth")[0] == fast
    halves = [
        launch.start(connect, ranks=[n], on=daemons, job="j", HCCL_IF_IP=f"10.78.1.{n + 1}")
        for n in range(2)
    ]
    first, _ = (half.results()[0] for half in halves)
    assert first == fast
    launch(join_fails, ranks=[0], on=daemons, HCCL_SOCKET_IFNAME="=fas")
    launch(create_fails, on=daemons, HCCL_IF_IP="127.0.0.1")


@pytest.mark.parametrize("resolves", [True, False], ids=["to 127.0.1.1", "not at all"])
def test_host_names_do_not_choose_addresses(network, start_on, launch, scratch, resolves):
    def rank(group):
        return connect(group), [e.address for each in (0, 1) for e in group.endpoints(each)]

    hosts, prefixes = [network.add_host() for _ in range(2)], []
    for number, name in enumerate(("first", "second")):
        lines = f"127.0.1.1 {name}\n" + ("10.77.0.1 first\n" if number else "")
        (scratch / name).write_text(lines if resolves else "")
        set_up = f'hostname {name} && mount --bind {scratch / name} /etc/hosts && exec "$@"'
        prefixes.append(["unshare", "--uts", "--mount", "sh", "-c", set_up, "sh"])
    daemons = start_on(hosts, "first" if resolves else "10.77.0.1", prefixes=prefixes)
    addresses = ["10.77.0.1", "10.77.0.2"]
    assert launch(rank, on=daemons)[0] == (([tuple(addresses)], ""), addresses)


def test_bridges_and_veths_that_lead_elsewhere_are_not_used(network, start_on, launch):
    hosts = [network.add_host() for _ in range(3)]
    for host in hosts[:2]:
        host.ip("link", "add", "docker0", "up", "type", "bridge")
        host.ip("address", "add", "172.17.0.1/16", "dev", "docker0")
    # The first two seem to share a subnet, but on the second that address is the third's.
    hosts[0].ip("link", "add", "veth0", "up", "type", "veth", "peer", "name", "veth1")
    hosts[0].ip("address", "add", "10.78.1.1/24", "dev", "veth0")
    cable(hosts[1], hosts[2], "veth0", "10.78.1.2/24", "10.78.1.1/24")
    daemons = start_on(hosts, "10.77.0.1")
    (paths, note), (_, theirs) = launch(connect, on=daemons[:2])
    assert paths == [("10.77.0.1", "10.77.0.2")]
    assert "from 10.78.1.1 to 10.78.1.2 is left out" in note
    assert "from 10.78.1.2 to 10.78.1.1 is left out" in theirs
    assert "is not the daemon of node host0" in daemons[1].log()


def test_the_root_is_reached_at_the_address_that_faces_each_node(network, start_on, launch):
    hosts = [network.add_host() for _ in range(3)]
    hosts[2].ip("link", "set", "eth0", "down")
    cable(hosts[0], hosts[2], "direct", "10.78.1.1/24", "10.78.1.3/24")
    daemons = start_on(hosts, "")
    jobs = [
        launch.start(connect, 3, ranks=[rank], on=daemons, job="j", RANKLINK_ROOT=root)
        for rank, root in enumerate(("10.77.0.1", "10.77.0.1", "10.78.1.1"))
    ]
    paths = [job.results()[0][0] for job in jobs]
    assert paths[1:] == [[("10.77.0.2", "10.77.0.1")], [("10.78.1.3", "10.78.1.1")]]


@pytest.mark.parametrize(
    ("prefix", "root", "listen"),
    [
        ("fd77::", "[fd77::1]:16600", ""),
        ("fe80::", "fe80::1%eth0", ""),
        ("fe80::", "[fe80::1%eth0]:16700", "[fe80::{}%eth0]:16700"),
    ],
    ids=["global", "link-local", "link-local listeners"],
)
def test_hosts_with_only_ipv6(network, start_on, launch, prefix, root, listen):
    hosts = [network.add_host() for _ in range(2)]
    for number, host in enumerate(hosts, 1):
        host.ip("address", "flush", "dev", "eth0")
        host.ip("link", "set", "eth0", "addrgenmode", "none")
        host.ip("address", "add", f"{prefix}{number}/64", "dev", "eth0", "nodad")
    daemons = start_on(hosts, root, [[listen.format(n)] if listen else () for n in (1, 2)])
    assert launch(connect, on=daemons)[0] == ([(f"{prefix}1", f"{prefix}2")], "")


def test_a_host_with_ipv6_disabled(network, start_on, launch):
    hosts = [network.add_host() for _ in range(2)]
    disable = "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6"
    subprocess.run([*hosts[0].prefix, "sh", "-c", disable], check=True, timeout=30)
    hosts[1].ip("address", "add", "fd77::2/64", "dev", "eth0", "nodad")
    paths, _ = launch(connect, on=start_on(hosts, "10.77.0.1"))[0]
    assert paths == [("10.77.0.1", "10.77.0.2")]


def test_an_ambiguous_address_stops_the_daemon_from_starting(scratch):
    command = [sys.executable, "-m", "ranklinkd", f"--run-dir={scratch}", "--listen=::1:1660"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode != 0
    assert "is ambiguous; write [::1]:1660" in done.stderr
