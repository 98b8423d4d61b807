"""Whatever one job sends is served or refused by name, and another job's link stays up."""

import json
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial

import grpc
import psutil
import pytest
from google.rpc.status_pb2 import Status
from h2.connection import H2Connection
from h2.events import ResponseReceived, TrailersReceived

from ranklink.v1 import channel_pb2 as pb
from ranklink.v1 import job_pb2, types_pb2
from tests.tools import floods
from tests.tools.daemons import PATIENCE, eventually, peak_mebibytes
from tests.tools.inside import raises
from tests.tools.raw_rank import RawRank

pytestmark = pytest.mark.timeout(floods.PATIENCE)


def resident(daemon):
    return psutil.Process(daemon.process.pid).memory_info().rss >> 20


@pytest.mark.parametrize(
    ("flood", "quick"),
    [
        (floods.empty_regions, {}),
        (floods.regions_past_the_limit, {}),
        (floods.long_names, {}),
        (floods.largest_memory, {"count": 10_000}),
        (floods.many_channels, {"count": 1000}),
        (floods.event_streams, {"streams": 50, "channels": 300}),
        (floods.attach_packets, {"sockets": 4}),
        (floods.largest_job, {"ranks": 512}),
        (floods.largest_request, {"size": 8 << 20}),
        (floods.oversized_calls, {"size": 1 << 20}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_flood_leaves_the_link_and_another_job_alone(start_nodes, repeats, flood, quick):
    nodes = start_nodes(2)
    with floods.job(nodes) as other:
        # The other job has one of the user's ranks on each node.
        full = {"ranks": 8190} if flood is floods.largest_job else {}
        flood(nodes, **repeats(quick, full))
        assert len(floods.connect(*other, 20)) == 20
        assert not any("link down" in node.log() for node in nodes)


def test_a_burst_past_the_limit_on_calls_is_told_the_limit(start_nodes, repeats):
    count, allowed = repeats((3500, 100), (20_000, 16_384))
    nodes = start_nodes(2, f"--max-pending-per-user={allowed}")
    floods.pending_calls(nodes, count, allowed)


def test_joins_keep_no_rank_table_while_they_wait(make_daemon):
    daemon, count = make_daemon().start(), 60
    before, data = resident(daemon), floods.table(count + 1, padding=4 << 20)
    with RawRank(daemon.run_dir) as rank:
        fields = {"job": "j", "secret": "s", "rank_table": data}
        joins = [rank.jobs.Join.future(job_pb2.JoinRequest(rank=n, **fields)) for n in range(count)]
        eventually(lambda: len(daemon.held()) == count)
        assert resident(daemon) - before < count
        rank.join("j", count, 0, secret="s", rank_table=data)
        assert len({join.result().lease for join in joins}) == count


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_is_served_and_limited_by_its_inflated_size(make_daemon, compression):
    daemon = make_daemon(f"--max-message-bytes={2**20}").start()
    before = peak_mebibytes(daemon.process.pid)
    with RawRank(daemon.run_dir) as rank:
        rank.join("j", 0, 1, secret="s")
        renew = partial(rank.jobs.Renew, compression=compression, timeout=PATIENCE)
        assert renew(job_pb2.RenewRequest(lease=rank.lease)).lease_ttl == 60
        with raises(grpc.RpcError, "RESOURCE_EXHAUSTED", "larger than max"):
            renew(job_pb2.RenewRequest(lease="x" * 2**26))
    assert peak_mebibytes(daemon.process.pid) - before < 32


def test_a_user_s_calls_share_its_memory_and_give_it_back(start_nodes):
    nodes = start_nodes(2, "--max-bytes-per-user=400000")

    def create(tag, count):
        spec = pb.ChannelSpec(peer=1, tag=tag, memory=floods.regions(count))
        request = pb.CreateChannelsRequest(lease=a.lease, channels=[spec], brief=True)
        return a.channels.CreateChannels.future(request)

    with floods.job(nodes) as (a, b), RawRank(nodes[0].run_dir) as other_user:
        with raises(grpc.RpcError, "INVALID_ARGUMENT", "max_bytes_per_user"):
            create("huge", 2000).result()
        first = create("first", 1000)
        eventually(lambda: nodes[0].channels())
        with raises(grpc.RpcError, "UNAVAILABLE", "max_bytes_per_user allows 400000"):
            create("second", 1000).result()
        other_user.attach()
        other_user.join("j", 0, 1, rank_table=floods.table(1, padding=200_000))
        b.create(peer=0, tag="first")
        first.result()
        second = create("second", 1000)
        b.create(peer=0, tag="second")
        second.result()
        # A small request can ask for a large answer.
        again = pb.CreateChannelsRequest(lease=a.lease, channels=[{"peer": 1, "tag": "first"}] * 99)
        with raises(grpc.RpcError, "max_bytes_per_user"):
            a.channels.CreateChannels(again)


def test_restored_jobs_count_against_their_user_s_memory(start_nodes):
    nodes = start_nodes(2, "--max-bytes-per-user=400000")
    with RawRank(nodes[0].run_dir) as rank:
        floods.restore(rank, floods.roster(nodes, ranks=1000))
        with raises(grpc.RpcError, "restored jobs", "max_bytes_per_user"):
            floods.restore(rank, floods.roster(nodes, ranks=1000))


def test_a_rank_that_leaves_too_many_regions_unread_is_cut_off(start_nodes):
    nodes = start_nodes(2, "--max-bytes-per-user=2000000")
    with floods.job(nodes, attached=True) as (a, b):
        (channel,) = floods.connect(a, b)
        with raises(grpc.RpcError, "has no channel"):
            for n in range(100):
                add = floods.regions(500, f"{n}-", 200)
                floods.update(a, pb.MemoryUpdate(channel_id=channel, add=add))
        gone, _ = a.next("rank_gone")
        assert (gone.rank, "max_bytes_per_user" in gone.fault.message) == (1, True)


@pytest.mark.parametrize(
    ("addresses", "words"),
    [
        (",".join(f"198.18.{n >> 8}.{n & 255}" for n in range(300)), "at most 64 addresses"),
        ("fe80::1%" + "x" * 100_000, "device_ip"),
    ],
    ids=["many", "long"],
)
def test_a_rank_s_addresses_are_bounded_before_they_reach_the_root(daemon, addresses, words):
    table = json.loads(floods.table(1))
    table["server_list"][0]["device"][0]["device_ip"] = addresses
    with RawRank(daemon.run_dir) as rank, raises(grpc.RpcError, "INVALID_ARGUMENT", words):
        rank.join("j", 0, 1, secret="s", rank_table=json.dumps(table).encode())


def test_work_for_a_node_that_is_stopped_waits_and_then_goes_on(start_nodes):
    nodes = start_nodes(2, "--node-timeout=600")
    with floods.job(nodes) as (a, b):
        (channel,) = floods.connect(a, b)
        add = floods.regions(60_000, size=200)
        request = pb.UpdateMemoryRequest(
            lease=a.lease, updates=[{"channel_id": channel, "add": add}]
        )
        nodes[1].process.send_signal(signal.SIGSTOP)
        update, counts = a.channels.UpdateMemory.future(request), [0]

        def has_paused():
            counts.append(len(floods.listed(a)[0].local_regions))
            return counts[-1] == counts[-2] > 0

        eventually(has_paused)
        assert counts[-1] < len(add)
        nodes[1].process.send_signal(signal.SIGCONT)
        assert update.result().versions == [1]
        assert list(floods.listed(b)[0].remote_regions) == add


@pytest.mark.parametrize("text", ["x", "训", "\U0001f600", "%\n"])
def test_an_error_with_many_ranks_and_long_words_fits_the_trailers(nodes, text):
    ranks = range(2**32 - 200, 2**32)
    words = {"cause": text * 300, "node": text * 300, "message": text * 3000}
    with floods.job(nodes) as (a, b):
        fault = types_pb2.Fault(type="Timeout", ranks=ranks, **words)
        a.jobs.Leave(job_pb2.LeaveRequest(lease=a.lease, fault=fault))
        with raises(grpc.RpcError, "DEADLINE_EXCEEDED") as caught:
            b.create(peer=0, tag="t")
    status = Status.FromString(dict(caught.error.trailing_metadata())["grpc-status-details-bin"])
    assert status.details[1].Unpack(fault)
    assert fault.message.startswith(text * 200)
    assert fault.ranks[:16] == list(ranks[:16])


@pytest.mark.parametrize("method", ["ranklink.v1.JobService/Renew", "grpc.health.v1.Health/Check"])
def test_requests_that_stall_hold_up_nobody_and_are_given_up(nodes, method):
    """Each announces 200 MB."""
    http, headers = H2Connection(), {":method": "POST", ":scheme": "http", ":path": f"/{method}"}
    headers |= {":authority": "localhost", "te": "trailers", "content-type": "application/grpc"}
    http.initiate_connection()
    for stream in range(1, 40, 2):
        http.send_headers(stream, list(headers.items()))
        http.send_data(stream, b"\0" + (200_000_000).to_bytes(4))
    with ExitStack() as stack:
        stalled = stack.enter_context(closing(socket.socket(socket.AF_UNIX)))
        stalled.settimeout(PATIENCE)
        stalled.connect(f"{nodes[0].run_dir}/api.sock")
        stalled.sendall(http.data_to_send())
        a, _ = stack.enter_context(floods.job(nodes))
        assert a.jobs.Renew(job_pb2.RenewRequest(lease=a.lease), timeout=PATIENCE).lease_ttl
        said = []
        while len(said) < 20:
            for event in http.receive_data(stalled.recv(65536)):
                if isinstance(event, ResponseReceived | TrailersReceived):
                    said += filter(None, [dict(event.headers).get(b"grpc-message")])
            stalled.sendall(http.data_to_send())
    assert all(b"did not arrive within the limit of 2 s" in words for words in said)
