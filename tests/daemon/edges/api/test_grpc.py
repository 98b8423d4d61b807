"""The API as a client with only generated code sees it."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_health.v1 import health_pb2, health_pb2_grpc

import ranklink
from ranklink.v1 import channel_pb2 as pb
from ranklink.v1 import job_pb2, node_pb2, node_pb2_grpc
from tests.tools.daemons import eventually, free_port
from tests.tools.inside import raises
from tests.tools.raw_rank import RawRank


def together(*calls):
    with ThreadPoolExecutor() as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@pytest.fixture
def bare(daemon):
    """Two ranks that have joined with a secret and never attached."""
    job = secrets.token_hex(4)
    with RawRank(daemon.run_dir) as a, RawRank(daemon.run_dir) as b:
        together(lambda: a.join(job, 0, 2, secret="s"), lambda: b.join(job, 1, 2, secret="s"))
        yield a, b
        for rank in (a, b):
            rank.jobs.Leave(job_pb2.LeaveRequest(lease=rank.lease))


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    details = dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    info = ErrorInfo()
    assert Status.FromString(details).details[0].Unpack(info)
    assert info.domain == "ranklink"
    return caught.value.code().name, info.reason, info.metadata["ranks"]


@pytest.mark.parametrize("service", ["", "ranklink.v1.ChannelService"])
def test_health(daemon, service):
    with daemon.grpc() as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_the_daemon_brokers_any_engine_and_keeps_pairs_by_engine(bare):
    a, b = bare
    for engine in ("aicpu_ts", "CCU"):
        made = together(
            lambda engine=engine: a.create(peer=1, tag="t", engine=engine),
            lambda engine=engine: b.create(peer=0, tag="t", engine=engine),
        )
        assert [(c.state, c.data_path) for c in made] == [("ready", False)] * 2
    listing = pb.ListEndpointPairsRequest(lease=b.lease)
    (pair,) = b.channels.ListEndpointPairs(listing).pairs
    assert (pair.peer, sorted(pair.channels)) == (0, ["aicpu_ts", "ccu"])
    a.channels.CloseEndpointPair(pb.CloseEndpointPairRequest(lease=a.lease, peer=1))
    assert not b.channels.ListEndpointPairs(listing).pairs


def test_a_brief_answer_has_only_what_names_the_channel(bare):
    a, b = bare
    made, _ = together(lambda: a.create(peer=1, tag="t"), lambda: b.create(peer=0, tag="t"))
    again = pb.CreateChannelsRequest(lease=a.lease, channels=[{"peer": 1, "tag": "t"}], brief=True)
    expected = pb.CreatedChannel(channel={"id": made.id, "transport": "shm"}, reused=True)
    assert list(a.channels.CreateChannels(again).channels) == [expected]


def test_listeners_are_counted(bare, daemon):
    port, before = free_port(), daemon.ports()

    def listen(rank, release=False):
        endpoint = {"address": "127.0.0.1", "port": port}
        request = pb.ListenRequest(lease=rank.lease, endpoint=endpoint, release=release)
        return rank.channels.Listen(request).holders

    a, b = bare
    assert [listen(a), listen(a), listen(b), listen(a, release=True)] == [1, 1, 2, 1]
    assert port in daemon.ports()
    b.jobs.Leave(job_pb2.LeaveRequest(lease=b.lease))
    assert daemon.ports() == before


def test_errors_travel_as_a_code_and_error_info(bare):
    a, b = bare

    def create(**fields):
        request = pb.CreateChannelsRequest(**{"lease": a.lease, "timeout": 0.05} | fields)
        return lambda: a.channels.CreateChannels(request)

    good = [{"peer": 1, "tag": "t"}]
    assert failure(create(channels=good)) == ("DEADLINE_EXCEEDED", "NOT_CALLING", "1")
    assert failure(create(lease="none")) == ("NOT_FOUND", "STALE", "")
    assert failure(create(timeout=-1)) == ("INVALID_ARGUMENT", "INVALID", "")
    assert failure(create(channels=[good[0] | {"engine": "gpu"}]))[0] == "INVALID_ARGUMENT"
    assert failure(create(channels=good * 65537))[0] == "INVALID_ARGUMENT"
    assert failure(lambda: a.join("no secret", 0, 1)) == ("PERMISSION_DENIED", "DENIED", "")
    b.jobs.Leave(job_pb2.LeaveRequest(lease=b.lease))
    assert failure(create(channels=good)) == ("ABORTED", "LEFT", "1")


def test_a_caller_with_no_token_lists_only_totals_and_its_own_job(bare):
    nodes = node_pb2_grpc.NodeServiceStub(bare[0].api)
    anonymous = nodes.GetStatus(node_pb2.GetStatusRequest())
    assert (anonymous.totals.ranks, len(anonymous.jobs)) == (2, 0)
    assert len(nodes.GetStatus(node_pb2.GetStatusRequest(lease=bare[0].lease)).jobs) == 1
    forged = (("ranklink-token", "0" * 32),)
    assert (
        failure(lambda: nodes.GetStatus(node_pb2.GetStatusRequest(), metadata=forged))[1]
        == "DENIED"
    )


def test_a_rank_has_a_data_path_once_it_attaches(daemon, launch, flags):
    def rank(group):
        with raises(ranklink.Unavailable, "no data path"):
            group.create_channel(1, "before").notify(0)
        with raises(ranklink.PeerLost, cause="died"):
            group.create_channel(1, "after").wait(0)

    job = launch.start(rank, ranks=[0], RANKLINK_SECRET="s")
    with RawRank(daemon.run_dir) as peer:
        peer.join(job.name, 1, 2, secret="s")
        assert not peer.create(peer=0, tag="before").data_path
        peer.attach()
        channel, stream = peer.open_tcp(peer=0, tag="after")
    stream.close()
    assert channel.data_path
    assert job.results() == [None]


def test_the_daemon_hands_over_shared_memory_that_it_has_not_paid_for(bare, daemon):
    for rank in bare:
        rank.attach()
    bare[0].create(peer=1, automatic=True)
    _, descriptors = bare[1].next("channel_ready")
    blocks = os.fstat(descriptors[0]).st_blocks
    for descriptor in descriptors:
        os.close(descriptor)
    assert blocks == 0
    files = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    assert not any("memfd" in os.path.realpath(file) for file in files)


def test_an_attach_that_cannot_work_is_refused(daemon):
    with RawRank(daemon.run_dir) as old, RawRank(daemon.run_dir) as lost:
        assert "the rank speaks 0 and the daemon 1" in old.attach(version=0).refused.message
        lost.lease = "none"
        assert lost.attach().refused.type == "StaleHandle"
    eventually(lambda: daemon.status()["totals"]["ranks"] == 0)
