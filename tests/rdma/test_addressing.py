"""How queue pairs are addressed on hardware, as the shim imitates it."""

import errno
import os
import signal
import threading

import pytest

import ranklink
from tests.compat import release
from tests.rdma import shim
from tests.rdma.test_choice import downgraded, nics_of
from tests.tools.daemons import eventually, free_port
from tests.tools.doctor import doctor, said
from tests.tools.inside import exchange, raises
from tests.tools.rail_tables import note_of, paths_of
from tests.tools.ranks import KILLED


def connect(group):
    exchange(channel := group.create_channel(1 - group.rank, "t"))
    group.barrier()
    assert (channel.transport, note_of(channel)) == ("rdma", "")
    return channel


def test_both_ends_send_a_grh_if_one_needs_it_and_each_finds_its_partition(
    launch, infiniband_nodes
):
    def rank(group):
        connect(group)
        indexes = [n for n in range(4) if shim.count(f"queues_at_pkey{n}")]
        return indexes, shim.count("global_routes") == shim.count("rtr") > 0

    first = shim.on("rxe0", grh_required=0, pkey1=0x0012, pkey2=0x8012)
    settings = shim.environment(shim.INFINIBAND, first, shim.on("rxe1", pkey3=0x0012))
    found = launch(rank, on=infiniband_nodes, RANKLINK_RDMA_PARTITION_KEY="0x12", **settings)
    assert found == [([2], True), ([3], True)]


@pytest.mark.soak
def test_a_port_outside_the_partition_is_named(launch, infiniband_nodes):
    def rank(group):
        return downgraded(group, "rxe1 port 1 is not in partition 0x8012")

    settings = shim.environment(shim.INFINIBAND, shim.on("rxe0", pkey1=0x8012))
    found = launch(rank, on=infiniband_nodes, RANKLINK_RDMA_PARTITION_KEY="0x8012", **settings)
    assert found == ["tcp"] * 2


def test_rtr_is_asked_for_again_when_arp_times_out(launch):
    def rank(group):
        connect(group)
        return shim.count("rtr.times")

    settings = shim.environment(shim.failing("rtr", errno.ETIMEDOUT, times=3))
    assert launch(rank, **settings) == [0, 0]


@pytest.mark.soak
def test_a_path_whose_address_never_resolves_is_lost(launch):
    def rank(group):
        exchange(channel := group.create_channel(1 - group.rank, "t"))
        eventually(lambda: "no route to the peer" in note_of(channel))
        group.barrier()
        return shim.count("rtr") > 10

    settings = shim.environment(shim.failing("rtr", errno.ETIMEDOUT, times=shim.ALWAYS))
    assert launch(rank, **settings) == [True, True]


@pytest.mark.soak
def test_a_peer_that_dies_while_arp_is_awaited_is_named(launch):
    def die_soon():
        eventually(lambda: shim.count("rtr") > 3)
        os.kill(os.getpid(), signal.SIGKILL)

    def rank():
        with ranklink.init() as group:
            if group.rank == 1:
                threading.Thread(target=die_soon).start()
            with raises(ranklink.PeerLost, ranks=[1]):
                group.create_channel(1 - group.rank, "t")

    settings = shim.environment(shim.failing("rtr", errno.ETIMEDOUT, times=shim.ALWAYS))
    assert launch(rank, **settings) == [None, KILLED]


def test_ranks_choose_among_their_nodes_nics(launch, rail_nodes, cables):
    def rank():
        ours = {"RANKLINK_RDMA_DEVICES": "=rxe2:1,rxe4", "RANKLINK_RDMA_GID_INDEX": "5"}
        nccls = {"NCCL_IB_HCA": "^=rxe1,rxe3", "NCCL_IB_GID_INDEX": "7"}
        nccls["NCCL_SOCKET_IFNAME"] = "=veth3"
        os.environ.update(nccls if os.environ["RANK"] == "1" else ours)
        with ranklink.init() as group:
            channel = connect(group)
            return nics_of(channel), paths_of(channel)[-1][0]

    first, second = launch(rank, on=rail_nodes)
    assert (first[0], second) == ([("rxe4", 5)], ([("rxe5", 7)], cables[1].addresses[1]))


@pytest.mark.soak
@pytest.mark.parametrize("old", [0, 1])
def test_a_list_holds_beside_a_daemon_of_the_first_release(
    launch, make_daemon, key_file, cables, old
):
    def rank(group):
        exchange(channel := group.create_channel(1 - group.rank, "t"), nbytes=1 << 20)
        return nics_of(channel)

    assert release.is_built(), f"release {release.COMMIT} is not built; run `make release`"
    port, key = free_port(), f"--key-file={key_file}"
    nodes = [
        make_daemon(key, listen=[f"{cable.addresses[n]}:{port}" for cable in cables[:2]])
        for n in (0, 1)
    ]
    nodes[old].command[0] = release.PYTHONS["old"]
    for node in [node.start(wait=False) for node in nodes]:
        node.wait_ready()
    assert launch(rank, on=nodes, RANKLINK_RDMA_DEVICES="^rxe0,rxe1") == [
        [("rxe2", 1)],
        [("rxe3", 1)],
    ]


@pytest.mark.soak
def test_doctor_explains_variables_that_match_nothing(nodes):
    variables = {"NCCL_IB_HCA": "=rxe1", "NCCL_IB_GID_INDEX": "9", "NCCL_IB_TC": "high"}
    found = doctor(nodes[0].run_dir, env=variables)
    assert "NCCL_IB_HCA chooses rxe1:1" in said(found, "rdma.ok")
    assert "9, which is empty or RoCE v1 on rxe1:1" in said(found, "rdma.variable")
    assert "NCCL_IB_TC is 'high', and is ignored" in said(found, "rdma.variable")
