"""Every format but 1.0, and topology files. test_rank_table.py has the basics."""

import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.addresses import canonical_ip
from ranklinkd.core.records.values import Endpoint, Interface
from ranklinkd.topology import fields, read_table
from tests.tools import clusters
from tests.tools.documents import ABSENT, edit, paths, sample

FILES = ("super_pods", "lab", "cloud", "layers", "nodes", "clusterd")
SAMPLES = {name: sample(name) for name in FILES}
SAMPLES["cluster"] = clusters.cluster(9)
TOPOLOGY = clusters.topology()
INSTANCES = "group_list[0].instance_list"
RANK = "node_list[1].ranks[1]"
NPU = "server_list[1].device[0]"
LEVEL = "rank_list[1].level_list[1]"
NIC = f"{LEVEL}.rank_addr_list[0]"
# Of a shape that the reader has met before.
LATE_NIC = "rank_list[8].level_list[1].rank_addr_list[1]"
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["addr", "x"]), inner),
    max_leaves=3,
)


def read(name, changes=(), topology=b""):
    return read_table(edit(SAMPLES[name], dict(changes)), topology)


def layout(table):
    return [(server.pod, server.id, server.ranks) for server in table.servers]


def test_super_pods_and_backups():
    table = read("super_pods")
    assert table.format == "1.2"
    assert layout(table) == [
        ("east", "ash", (0, 1)),
        ("east", "birch", (2,)),
        ("west", "cedar", (3,)),
    ]
    device = Endpoint("198.51.100.1", 17000, location="device")
    assert table.interfaces(0) == (Interface(device, backups=("198.51.100.2",)),)
    assert table.interfaces(2)[0].endpoint.die == 2
    assert table.interfaces(3) == (Interface(Endpoint("198.51.100.4", 17002)),)
    assert (table.host_ip(3), table.host_port(3), table.host_port(0)) == ("192.0.2.3", 17002, None)


@pytest.mark.parametrize("changes", [{"super_pod_list": ABSENT}, {"version": "1.0"}])
def test_pods_are_optional_and_only_in_1_2(changes):
    assert {server.pod for server in read("super_pods", changes).servers} == {None}


def test_a_lab_template_gives_its_ranks():
    table = read("lab")
    assert layout(table) == [(None, "192.0.2.1", (1, 2)), (None, "192.0.2.2", (0,))]
    assert (table.format, table.root_host) == ("group-lab", "192.0.2.2")


def test_a_cloud_template_is_ranked_by_server_as_text_and_then_device():
    table = read("cloud")
    addresses = [table.interfaces(rank)[0].endpoint.address for rank in range(3)]
    assert addresses == ["198.51.100.3", "198.51.100.2", "198.51.100.1"]
    assert (table.format, table.root_host) == ("group-cloud", "192.0.2.10")


def test_version_1_1_has_ranks_on_devices_and_on_hosts():
    table = read("nodes")
    assert layout(table) == [(None, "192.0.2.1", (1, 2)), (None, "192.0.2.2", (0, 3))]
    assert (table.format, table.root_host) == ("1.1", "192.0.2.2")
    assert [device.id for server in table.servers for device in server.devices] == [
        3,
        4,
        None,
        None,
    ]
    assert [table.interfaces(rank) for rank in range(4)] == [
        (Interface(Endpoint("192.0.2.2", 0)),),
        (Interface(Endpoint("198.51.100.1", 17000, location="device")),),
        (Interface(Endpoint("192.0.2.1", 0)),),
        (Interface(Endpoint("203.0.113.2", 17001)),),
    ]
    assert [table.host_port(rank) for rank in range(4)] == [None, 17000, None, 17001]


def test_clusterd_lists_a_server_once_for_each_kubernetes_pod():
    table = read("clusterd")
    assert layout(table) == [("0", "192.0.2.1", (0, 2)), ("7", "192.0.2.2", (1,))]
    assert (table.format, table.root_host) == ("clusterd", "192.0.2.1")
    assert table.interfaces(2) == (Interface(Endpoint("198.51.100.3", 0, "tcp", "device", 5)),)
    assert read("clusterd", {"version": "1.0"}) == read("clusterd", {"version": ""}) == table


@pytest.mark.parametrize("unknown", [-1, -2, ABSENT])
def test_clusterd_has_super_pods_only_if_every_server_is_in_one(unknown):
    changes = {"server_list[1].super_pod_id": unknown, f"{NPU}.super_device_id": "-2"}
    assert {server.pod for server in read("clusterd", changes).servers} == {None}


def test_clusterd_s_virtual_npus_have_no_address():
    changes = {f"server_list[{n}].device[0].device_ip": "127.0.0.1" for n in range(3)}
    assert [read("clusterd", changes).interfaces(rank) for rank in range(3)] == [()] * 3


def test_a_part_of_clusterd_s_table_is_refused_until_the_parts_are_joined():
    with pytest.raises(InvalidArgument, match=r"server_count is '3'.* one of the 2 parts .* join"):
        read("clusterd", {"total": 2, "server_list[2]": ABSENT})
    assert read("clusterd", {"total": 2}) == read("clusterd")
    with pytest.raises(Unavailable, match="initializing"):
        read("clusterd", {"status": "initializing", "server_list": None})


@st.composite
def placements(draw):
    """Each rank's server, device and device address, with the ranks in any order."""
    servers = draw(st.lists(st.integers(1, 4), min_size=1, max_size=9))
    ranks = draw(st.permutations(range(len(servers))))
    return [
        (rank, f"192.0.2.{server}", device, f"2001:db8::{server}:{device + 1}")
        for device, (rank, server) in enumerate(zip(ranks, servers, strict=True))
    ]


@seed(0)
@given(placements())
def test_1_1_and_clusterd_mean_what_1_0_means(placed):
    devices = [
        (host, {"rank_id": str(rank), "device_id": str(device), "device_ip": ip, "rank_ip": ip})
        for rank, host, device, ip in placed
    ]
    hosts = {host: [each for at, each in devices if at == host] for host, _ in devices}
    servers = [{"server_id": host, "host_ip": host, "device": each} for host, each in hosts.items()]
    nodes = [{"node_addr": host, "ranks": each} for host, each in hosts.items()]
    pods = [{"server_id": host, "host_ip": host, "device": [each]} for host, each in devices]
    tables = [
        read_table(json.dumps(document).encode())
        for document in (
            {"status": "completed", "version": "1.0", "server_list": servers},
            {"status": "completed", "version": "1.1", "node_list": nodes},
            {"status": "complete", "server_list": pods, "server_count": str(len(pods))},
        )
    ]
    assert tables[0].servers == tables[1].servers == tables[2].servers
    assert len({table.digest for table in tables}) == 1
    for rank, host, _, ip in placed:
        assert (tables[1].host_ip(rank), tables[2].interfaces(rank)[0].endpoint.address) == (
            host,
            ip,
        )


def test_layers_planes_and_ports():
    table = read("layers")
    assert layout(table) == [(None, "ash", (0,)), (None, "birch", (1,))]
    assert table.interfaces(0) == (
        Interface(Endpoint("a1".zfill(32), 17000, "ub", "device"), 0, "ash", "0 x1"),
        Interface(
            Endpoint("198.51.100.1", 17000, "tcp", "device"), 2, "hall", "a x1", ("198.51.100.9",)
        ),
        Interface(Endpoint("2001:db8::1", 17000, "tcp", "device", 1, 2), 2, "hall", "b x2"),
        Interface(Endpoint("192.0.2.1", 17001), 2, "hall", "front x1"),
    )
    assert (table.root_host, table.host_ip(1)) == ("192.0.2.1", "203.0.113.2")


def test_a_rank_with_no_layer_0_is_a_server_of_its_own():
    table = read("layers", {"rank_list[1].level_list[0]": ABSENT})
    assert [server.id for server in table.servers] == ["ash", "(rank 1)"]


def test_an_accent_may_be_composed_either_way():
    names = {f"rank_list[{n}].level_list[1].net_instance_id": "é" for n in range(2)}
    assert read("layers", names | {f"{LEVEL}.net_instance_id": "e\u0301"}) == read("layers", names)


def test_every_rank_of_one_shape_keeps_its_backups():
    changes = {
        f"{NIC}.backup_addr": ["198.51.100.9"],
        f"{LEVEL}.rank_addr_list[2].plane_id": "front",
    }
    table = read("layers", changes)
    assert table.interfaces(1)[1].backups == table.interfaces(0)[1].backups == ("198.51.100.9",)


def test_a_topology_file_limits_each_address_to_the_ports_of_its_edges():
    narrow = edit(TOPOLOGY, {"edge_list[28].local_a_ports": ["1/0", "1/1", "1/7"]})
    table = read("cluster", topology=narrow)
    assert layout(table)[1] == ("pod-0", "server-1", (8,))
    outer = [(i.endpoint.location, i.endpoint.die, i.plane) for i in table.interfaces(0) if i.layer]
    assert outer == [("device", 1, "b x2"), ("host", 0, "0 x1")]
    planes = [{i.plane for i in table.interfaces(rank) if i.layer == 0} for rank in (2, 5)]
    assert planes[0] & planes[1] == {"2:0/5 to 5:0/2, direct"}
    assert table.digest != read("cluster", topology=edit(TOPOLOGY, {})).digest


def test_repeated_edges_merge():
    twice = edit(TOPOLOGY, {"edge_list": TOPOLOGY["edge_list"] * 2, "edge_count": ABSENT})
    assert read("cluster", topology=twice) == read("cluster", topology=edit(TOPOLOGY, {}))


def test_the_spare_is_wired_as_the_device_that_it_replaces():
    spare = {"rank_list[1].local_id": 64, "rank_list[1].replaced_local_id": 1}
    topology = edit(TOPOLOGY, {})
    assert read("cluster", spare, topology) == read("cluster", {}, topology)
    with pytest.raises(InvalidArgument, match=r"an unused id, but rank_list\[2\] has it"):
        read("cluster", spare | {"rank_list[1].replaced_local_id": 2})
    with pytest.raises(InvalidArgument, match="one spare in a table"):
        read("cluster", spare | {"rank_list[2].local_id": 64})


def untidy(value, key=""):
    if isinstance(value, dict):
        return {f" {k.title()}": untidy(v, k) for k, v in value.items()} | {"note": [{}]}
    if isinstance(value, list):
        return [untidy(item, key) for item in value]
    if key in ("addr_type", "net_type", "status", "addr", "net_position", "link_type", "protocols"):
        return f" {value.swapcase()} "
    if key == "version":
        return float(value)
    return str(value) if isinstance(value, int) else int(value) if value.isdigit() else f"{value} "


@pytest.mark.parametrize("name", SAMPLES)
def test_a_table_as_people_write_it_means_the_same(name):
    def saved(document):
        text = json.dumps(document, indent=1).replace("}\n", "}, // so\n").replace("\n", "\r\n")
        return text.encode("utf-8-sig")

    tidy = read(name)
    assert read_table(saved(SAMPLES[name])) == tidy
    assert read_table(saved(untidy(SAMPLES[name]))) == tidy
    assert read_table(gzip.compress(edit(SAMPLES[name], {}))) == tidy


def test_an_untidy_topology_file_means_the_same():
    files = edit(TOPOLOGY, {}), edit(untidy(TOPOLOGY), {})
    assert read("cluster", topology=files[0]) == read("cluster", topology=files[1])


@pytest.mark.parametrize(
    ("name", "path", "value", "expected"),
    [
        ("super_pods", "super_pod_list[1].super_pod_id", "east", "super_pod_list[0] has it too"),
        ("super_pods", "super_pod_list[1].server_list[0].server_id", "elm", "in server_list"),
        ("super_pods", "super_pod_list[1].server_list[0].server_id", "ash", "one pod"),
        ("super_pods", "server_list[1].device[0].super_device_id", "1", "unique in its super pod"),
        ("super_pods", "server_list[1].device[0].super_device_id", ABSENT, "a whole number"),
        ("super_pods", "server_list[1].device[0].backup_device_ip", "198.51.100.1", "has it too"),
        ("super_pods", "server_list[1].device[0].backup_device_port", "0", "1 to 65535"),
        ("super_pods", "server_list[1].device[0].net_position", "cpu", "host, device"),
        ("lab", "status", ABSENT, "'completed'"),
        ("lab", "group_count", "2", "1, the length of group_list"),
        ("lab", "group_list[0].device_num", "4", "3, the number of devices"),
        ("lab", "group_list[0].server_num", "1", "2, the number of servers"),
        ("lab", f"{INSTANCES}[2].rank_id", "2", "rank 1 is missing"),
        ("lab", f"{INSTANCES}[1].devices[0].device_ip", "198.51.100.1", "has it too"),
        ("cloud", "group_list[0].instance_count", "1", "2, the length of instance_list"),
        ("cloud", "group_list[0].device_count", "3abc", "a whole number"),
        ("cloud", f"{INSTANCES}[1].pod_name", "trainer-0", "a unique name"),
        ("cloud", f"{INSTANCES}[1].devices[1].device_id", "5", "unique in its server"),
        ("nodes", "status", "complete", "'completed'"),
        ("nodes", "node_list", ABSENT, "at least one entry"),
        ("nodes", "node_list[1].node_addr", "birch", "an IPv4 or IPv6 address"),
        ("nodes", "node_list[1].node_addr", "192.0.2.1", "node_list[0] has it too"),
        ("nodes", "node_list[1].ranks", [], "at least one entry"),
        ("nodes", f"{RANK}.rank_id", "1", "rank 3 is missing"),
        ("nodes", f"{RANK}.device_id", "-2", "from -1 to"),
        ("nodes", f"{RANK}.port", "65536", "0 to 65535"),
        ("nodes", f"{RANK}.rank_ip", "192.0.2.1", "node_list[0] has it too"),
        ("nodes", f"{RANK}.rank_ip", "198.51.100.1", "node_list[0].ranks[0] has it too"),
        ("clusterd", "version", "3", "ClusterD's status 'complete'"),
        ("clusterd", "server_count", "2", "3, the length of server_list"),
        ("clusterd", "server_list[2].host_ip", "192.0.2.9", "the same as in server_list[0]"),
        ("clusterd", "server_list[2].super_pod_id", 1, "the same as in server_list[0]"),
        ("clusterd", f"{NPU}.rank_id", "4", "rank 1 is missing"),
        ("clusterd", f"{NPU}.device_id", "-1", "from 0 to"),
        ("clusterd", f"{NPU}.device_ip", "198.51.100.1", "has it too"),
        ("layers", "rank_count", 3, "2, the length of rank_list"),
        ("layers", "rank_list", [], "at least one entry"),
        ("layers", "rank_list[1].rank_id", 0, "rank 1 is missing"),
        ("layers", "rank_list[1].local_id", 65, "0 to 64"),
        ("layers", "rank_list[1].control_plane.addr", "birch", "address"),
        ("layers", f"{LEVEL}.net_layer", 0, "a layer above 0"),
        ("layers", f"{LEVEL}.net_layer", 8, "0 to 7"),
        ("layers", f"{LEVEL}.net_instance_id", ABSENT, "text"),
        ("layers", f"{LEVEL}.net_type", "RING", "CLOS"),
        ("layers", f"{LEVEL}.rank_addr_list", [], "a list of 3, as in rank_list[0].level_list[1]"),
        ("layers", f"{NIC}.addr_type", "MAC", "EID, IPV4, IPV6"),
        ("layers", f"{NIC}.addr", "2001:db8::7", "as addr_type says"),
        ("layers", f"{NIC}.addr", "198.51.100.1", "server 'ash' has it too"),
        ("layers", f"{NIC}.addr", ABSENT, "address"),
        ("layers", f"{NIC}.ports", ["0/1", "0/1"], "1 to 16 different"),
        ("layers", f"{NIC}.backup_addr", ["::1"], "each an IPv4 address"),
        ("cluster", f"{LATE_NIC}.addr", "abc", "32 hex digits"),
        ("cluster", f"{LATE_NIC}.addr", clusters.eid(0, 9), "server 'server-0' has it too"),
        ("cluster", f"{LATE_NIC}.backup_addr", ["192.0.2.1"], "an EID has no backups"),
    ],
)
def test_a_fault_is_named_with_its_path_and_value(name, path, value, expected):
    with pytest.raises(InvalidArgument) as caught:
        read(name, {path: value})
    shown = "missing" if value is ABSENT else repr(value)
    assert str(caught.value).startswith(f"rank table: {path} is {shown}; expected ")
    assert expected in str(caught.value)


def test_every_server_must_be_in_a_pod():
    with pytest.raises(InvalidArgument, match=r"server_list\[2\].server_id is 'cedar'.* in a pod"):
        read("super_pods", {"super_pod_list[1]": ABSENT})


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("version", "1.0"),
        ("peer_count", 7),
        ("edge_count", 0),
        ("peer_list[1].local_id", 0),
        ("edge_list[0].link_type", "BUS"),
        ("edge_list[0].protocols", ["SMOKE"]),
        ("edge_list[0].local_a", 9),
        ("edge_list[0].local_b", 0),
        ("edge_list[0].local_b_ports", []),
    ],
)
def test_a_fault_in_the_topology_file_is_named(path, value):
    with pytest.raises(InvalidArgument) as caught:
        read("cluster", topology=edit(TOPOLOGY, {path: value}))
    assert str(caught.value).startswith(f"topology file: {path} is {value!r}; expected ")


def test_a_rank_must_be_in_the_topology_file():
    with pytest.raises(InvalidArgument, match=r"local_id is 9; expected .* peer_list"):
        read("cluster", {"rank_list[0].local_id": 9}, edit(TOPOLOGY, {}))


def test_too_many_ranks_and_damaged_gzip_are_refused():
    with pytest.raises(InvalidArgument, match="at most 65,536 ranks"):
        read("layers", {"rank_list": [0] * 65537})
    with pytest.raises(InvalidArgument, match="a whole gzip file"):
        read_table(gzip.compress(b"{}")[:-3])


@settings(max_examples=20)
@given(st.permutations(SAMPLES["cluster"]["rank_list"]))
def test_the_order_of_ranks_does_not_matter(entries):
    assert read("cluster", {"rank_list": entries}).digest == read("cluster").digest


@pytest.mark.parametrize("name", FILES)
@given(data=st.data(), value=ANYTHING | st.just(ABSENT))
def test_any_value_anywhere_is_sound_or_refused(name, data, value):
    with suppress(InvalidArgument):
        table = read(name, {data.draw(st.sampled_from(paths(SAMPLES[name]))): value})
        for rank in range(table.world_size):
            assert rank in table.server_of(rank).ranks
            assert all(each.endpoint.bandwidth > 0 for each in table.interfaces(rank))


@given(st.sampled_from(paths(TOPOLOGY)), ANYTHING)
def test_any_topology_file_is_sound_or_refused(path, value):
    with suppress(InvalidArgument):
        assert read("layers", topology=edit(TOPOLOGY, {path: value})).world_size == 2


@given(st.lists(st.sampled_from(["0", "0", "1", "FFFF"]), min_size=8, max_size=8).map(":".join))
def test_tables_spell_addresses_as_the_rest_of_the_daemon_does(text):
    assert fields.address(text) == canonical_ip(text)
