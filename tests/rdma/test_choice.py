"""Which transport, NICs and GIDs two ranks end up with."""

import ctypes
import os

import pytest

import ranklink
from tests.tools.inside import exchange, limit_locked_memory, raises
from tests.tools.rail_tables import note_of

_CLONE_NEWNS = 0x20000


def hide_devices():
    """As in a container that was not given /dev/infiniband."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(_CLONE_NEWNS) == 0
    assert libc.mount(b"none", b"/dev/infiniband", b"tmpfs", ctypes.c_ulong(0), None) == 0


def nics_of(channel):
    return [(p.nic.device, p.nic.gid_index) for p in channel._end.info.paths if p.nic.device]


def downgraded(group, *phrases):
    peer = 1 - group.rank
    with raises(ranklink.Unavailable, "cannot use rdma", *phrases):
        group.create_channel(peer, "required", transport="rdma")
    channel = group.create_channel(peer, "any")
    exchange(channel)
    assert all(phrase in note_of(channel) for phrase in ("TCP, not RDMA", *phrases))
    return channel.transport


def test_rdma_is_the_default_only_between_nodes(launch):
    def rank(group):
        near, far = group.rank ^ 1, group.rank ^ 2
        specs = [ranklink.ChannelSpec(near, "t"), ranklink.ChannelSpec(far, "t")]
        channels = group.create_channels([*specs, ranklink.ChannelSpec(far, "u", transport="tcp")])
        for channel in channels:
            exchange(channel)
        return [channel.transport for channel in channels], note_of(channels[1])

    assert launch(rank, 4) == [(["shm", "rdma", "tcp"], "")] * 4


def test_an_encrypted_job_takes_tcp_and_says_why(launch):
    def rank(group):
        transport = downgraded(group, "no encryption")
        reused = group.create_channel(1 - group.rank, "any")
        group.barrier()
        return transport, reused.encrypted

    assert launch(rank, RANKLINK_ENCRYPT=1) == [("tcp", True)] * 2


def test_a_node_with_no_rdma_on_the_link_means_tcp_or_an_error(launch, over, lopsided_cable):
    def rank(group):
        return downgraded(group, "node1", lopsided_cable.addresses[1])

    assert launch(rank, **over((lopsided_cable, 1))) == ["tcp"] * 2


@pytest.mark.parametrize(
    ("handicap", "phrases"),
    [(hide_devices, ["/dev/infiniband"]), (limit_locked_memory, ["65536 bytes", "ulimit -l"])],
    ids=["no-device", "memlock"],
)
def test_a_rank_that_cannot_use_its_nic_means_tcp_or_an_error(launch, handicap, phrases):
    def rank():
        if os.environ["RANK"] == "1":
            handicap()
        with ranklink.init() as group:
            return downgraded(group, "rank 1", *phrases)

    assert launch(rank) == ["tcp"] * 2


def test_a_rail_that_one_node_lacks_is_left_out_at_both_ends(launch, over, cables, lopsided_cable):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel, nbytes=1 << 20)
        assert "left out" in note_of(channel)
        assert lopsided_cable.addresses[1] in note_of(channel)
        return nics_of(channel)

    options = over((lopsided_cable, 2), (cables[1], 1))
    assert launch(rank, **options) == [[("rxe2", 1)], [("rxe3", 1)]]


def test_each_end_finds_its_gid_in_a_table_with_holes(launch, over, cables):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel, nbytes=1 << 20)
        return nics_of(channel)

    before = cables[2].sent(0)
    assert launch(rank, **over((cables[2], 1))) == [[("rxe4", 5)], [("rxe5", 7)]]
    assert cables[2].sent(0) - before > 1 << 20


@pytest.mark.soak
def test_bench_loops_back_through_a_nic(nodes):
    found = nodes[0].report("bench", "--transport=rdma", "--size=100K", "--seconds=0.05")
    assert [(each["transport"], each["operation"]) for each in found["results"]] == [
        ("rdma", "ping-pong"),
        ("rdma", "put"),
    ]
