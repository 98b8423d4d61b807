"""How queue pairs are addressed on hardware, as the shim imitates it."""

import errno
import os

import pytest

import ranklink
from tests.rdma import shim
from tests.rdma.test_choice import downgraded, nics_of
from tests.tools.doctor import doctor, said
from tests.tools.inside import exchange
from tests.tools.rail_tables import note_of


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


def test_ranks_choose_among_their_nodes_nics(launch, rail_nodes):
    def rank():
        ours = {"RANKLINK_RDMA_DEVICES": "=rxe2:1,rxe4", "RANKLINK_RDMA_GID_INDEX": "5"}
        nccls = {"NCCL_IB_HCA": "^=rxe1,rxe3", "NCCL_IB_GID_INDEX": "7"}
        os.environ.update(nccls if os.environ["RANK"] == "1" else ours)
        with ranklink.init() as group:
            return nics_of(connect(group))

    assert launch(rank, on=rail_nodes) == [[("rxe4", 5)], [("rxe5", 7)]]


@pytest.mark.soak
def test_doctor_explains_variables_that_match_nothing(nodes):
    variables = {"NCCL_IB_HCA": "=rxe1", "NCCL_IB_GID_INDEX": "9", "NCCL_IB_TC": "high"}
    found = doctor(nodes[0].run_dir, env=variables)
    assert "NCCL_IB_HCA chooses rxe1:1" in said(found, "rdma.ok")
    assert "9, which is empty or RoCE v1 on rxe1:1" in said(found, "rdma.variable")
    assert "NCCL_IB_TC is 'high', and is ignored" in said(found, "rdma.variable")
