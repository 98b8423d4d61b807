"""The largest and most wrong input that one job can give two test daemons.

Each flood checks what it is told. Tests then check the daemons, and a benchmark times them.
"""

import json
import re
import secrets
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc

from ranklink.v1 import attach_pb2, job_pb2, node_pb2, types_pb2
from ranklink.v1 import channel_pb2 as pb
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from ranklinkd.wire.pieces import enclose
from tests.tools.inside import raises
from tests.tools.patience import JOB_PATIENCE
from tests.tools.raw_rank import RawRank

MAX_REGIONS = 65536
# With an empty SETTINGS frame.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")
PATIENCE = 5 * JOB_PATIENCE


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@contextmanager
def job(nodes, attached=False):
    """A rank on each of two nodes."""
    name, options = secrets.token_hex(4), {"secret": "s", "root": nodes[0].address}
    with RawRank(nodes[0].run_dir) as a, RawRank(nodes[1].run_dir) as b:
        for rank in (a, b) if attached else ():
            rank.attach()
        together(
            lambda: a.join(name, 0, 2, lease_ttl=3600, **options),
            lambda: b.join(name, 1, 2, lease_ttl=3600, **options),
        )
        yield a, b
        for rank in (a, b):
            leave(rank)


def leave(rank):
    rank.jobs.Leave(job_pb2.LeaveRequest(lease=rank.lease), timeout=PATIENCE)


def connect(a, b, count=1, memory=()):
    """The ids of new channels. `memory` is the first rank's."""

    def create(rank, peer, regions):
        specs = [pb.ChannelSpec(peer=peer, tag="t", reuse_index=n) for n in range(count)]
        specs[0].memory.extend(regions)
        request = pb.CreateChannelsRequest(
            lease=rank.lease, channels=specs, brief=True, timeout=PATIENCE
        )
        return [made.channel.id for made in rank.channels.CreateChannels(request).channels]

    return together(lambda: create(a, 1, memory), lambda: create(b, 0, ()))[0]


def regions(count, prefix="r", size=0):
    return [
        types_pb2.Region(name=f"{prefix}{n}".ljust(size, "."), opaque=bytes(size))
        for n in range(count)
    ]


def update(rank, *updates):
    request = pb.UpdateMemoryRequest(lease=rank.lease, updates=updates, timeout=PATIENCE)
    return rank.channels.UpdateMemory(request, metadata=rank.metadata).versions


def listed(rank):
    """On a channel that takes answers of any size."""
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"unix:{rank._run_dir}/api.sock", options) as channel:
        call = channel.unary_unary("/ranklink.v1.ChannelService/ListChannels")
        request = pb.ListChannelsRequest(lease=rank.lease).SerializeToString()
        return pb.ListChannelsResponse.FromString(call(request, PATIENCE)).channels


def roster(nodes, job_name="forged", ranks=2):
    """Of a job that never ran. Its root is the first node."""
    sites = []
    for number, node in enumerate(nodes):
        host, port = node.address.split(":")
        endpoints = [{"address": host, "port": int(port)}]
        sites.append({"node": f"node{number}", "endpoints": endpoints, "subnets": [{}]})
    members = [{"site": rank % 2} for rank in range(ranks)]
    names = {"generation": secrets.token_hex(8), "job": job_name, "root": sites[0]["node"]}
    return types_pb2.Roster(**names, sites=sites, members=members)


def restore(rank, roster, **fields):
    rank.lease = secrets.token_hex(16)
    request = job_pb2.RestoreRequest(lease=rank.lease, roster=roster, secret="s", **fields)
    rank.jobs.Restore(request, timeout=PATIENCE)


def table(ranks, padding=0, **server):
    devices = [{"rank_id": rank, "device_id": rank} for rank in range(ranks)]
    servers = [{"server_id": "only", "device": devices, **server}]
    document = {"version": "1.0", "status": "completed", "server_list": servers}
    return json.dumps(document).encode() + b" " * padding


def empty_regions(nodes):
    """2 MB and 8 MB of them, without a lease and with one."""
    with job(nodes) as (a, b):
        (channel,) = connect(a, b)
        call = a.api.unary_unary("/ranklink.v1.ChannelService/UpdateMemory")
        for count in (1_000_000, 4_000_000):
            one = [pb.MemoryUpdate(channel_id=channel).SerializeToString(), b"\x12\x00" * count]
            updates = b"".join(enclose(pb.UpdateMemoryRequest.UPDATES_FIELD_NUMBER, one))
            for lease, words in (
                ("none", "no such lease"),
                ("", "at most 65536 regions"),
                (a.lease, "at most 65536 regions"),
            ):
                with raises(grpc.RpcError, words):
                    call(
                        pb.UpdateMemoryRequest(lease=lease).SerializeToString() + updates, PATIENCE
                    )


def regions_past_the_limit(nodes):
    """Three updates of 45,000 in one batch, and two specs of a create."""
    with job(nodes) as (a, b):
        (channel,) = connect(a, b)
        parts = [regions(45_000, prefix) for prefix in "abc"]
        with raises(grpc.RpcError, "at most 65536 at one end"):
            update(a, *(pb.MemoryUpdate(channel_id=channel, add=part) for part in parts))
        specs = [pb.ChannelSpec(peer=1, tag="t", memory=part) for part in parts[:2]]
        with raises(grpc.RpcError, "at most 65536 at one end"):
            a.channels.CreateChannels(pb.CreateChannelsRequest(lease=a.lease, channels=specs))
        assert not listed(b)[0].remote_regions


def long_names(nodes, size=65 << 20):
    """In each place from which text would reach the other node."""
    long = "x" * size
    with RawRank(nodes[0].run_dir) as rank:
        with raises(grpc.RpcError, "INVALID_ARGUMENT", "expected at most"):
            restore(rank, roster(nodes, long))
        forged = roster(nodes)
        forged.members[1].note = long[: 1 << 20]
        with raises(grpc.RpcError, "Member.note", "at most 65536 bytes"):
            restore(rank, forged)
        with raises(grpc.RpcError, "1 to 255 bytes"):
            restore(rank, roster(nodes, long[:256]))
        end = {"address": "127.0.0.1", "protocol": long[:60_000]}
        with raises(grpc.RpcError, "at most 512 bytes"):
            restore(rank, roster(nodes), channels=[{"id": "c", "peer": 1, "local": end}])
        with raises(grpc.RpcError, "max_ranks_per_user"):
            restore(rank, roster(nodes, ranks=8194))


def largest_memory(nodes, count=MAX_REGIONS):
    """All the regions that one end may have: created with it, listed, and replaced."""
    with job(nodes) as (a, b):
        (channel,) = connect(a, b, memory=regions(count, size=254))
        assert len(listed(b)[0].remote_regions) == count
        old = [region.name for region in listed(a)[0].local_regions]
        new = regions(count, "new", 254)
        assert update(a, pb.MemoryUpdate(channel_id=channel, add=new, remove=old)) == [2]
        assert list(listed(b)[0].remote_regions) == new


@contextmanager
def rank_with_channels(nodes, count=60_000):
    """Makes them in one batch, and gives a function that ends their rank."""

    def end():
        leave(a)
        # It takes its turn after the closing of the channels.
        while listed(b):
            b.channels.DestroyChannels(pb.DestroyChannelsRequest(lease=b.lease))

    with job(nodes) as (a, b):
        assert len(set(connect(a, b, count))) == len(listed(a)) == count
        yield end


def many_channels(nodes, count=60_000):
    with rank_with_channels(nodes, count) as end:
        end()


def waiting_joins(nodes, count=200):
    """Each with a table of 4 MiB. The last rank then comes."""
    name, data = secrets.token_hex(4), table(count + 1, padding=4 << 20)
    with RawRank(nodes[0].run_dir) as rank:
        fields = {"job": name, "secret": "s", "rank_table": data, "timeout": PATIENCE}
        joins = [rank.jobs.Join.future(job_pb2.JoinRequest(rank=n, **fields)) for n in range(count)]
        joins.append(rank.jobs.Join.future(job_pb2.JoinRequest(rank=count, **fields)))
        for join in joins:
            rank.jobs.Leave(job_pb2.LeaveRequest(lease=join.result().lease))


def largest_request(nodes, size=256 << 20):
    """A rank table that is not compressed."""
    with RawRank(nodes[0].run_dir) as rank:
        request = job_pb2.JoinRequest(job="j", secret="s", rank_table=table(1).ljust(size))
        rank.lease = rank.jobs.Join(request, timeout=PATIENCE).lease
        leave(rank)


def oversized_calls(nodes, count=16, size=64 << 20):
    """All at once, to a method whose requests are read without waiting for a turn."""
    data = job_pb2.RenewRequest(lease="x" * size).SerializeToString()
    with RawRank(nodes[0].run_dir) as rank:
        renew = rank.api.unary_unary("/ranklink.v1.JobService/Renew")
        for call in [renew.future(data, PATIENCE) for _ in range(count)]:
            assert re.search("at most 65536 bytes|max_bytes_per_user|limit of 2 s", call.details())


def strays(probes, rounds=10):
    """Each round has more than either port's slots. Every other round's say something."""
    for number in range(rounds):
        with ExitStack() as stack:
            for port, opening in ((probes.grpc_port, HTTP2_PREFACE), (probes.http_port, b"GET")):
                for _ in range(400):
                    stray = socket.create_connection(("127.0.0.1", port), PATIENCE)
                    stack.enter_context(stray).sendall(opening * (number % 2))
            assert probes.get("/healthz") == (200, "ok\n")


def pending_calls(nodes, count=20_000, allowed=16_384):
    """All at once, and past max_pending_per_user."""
    with job(nodes) as (a, b):
        request = pb.CreateChannelsRequest(
            lease=a.lease, channels=[{"peer": 1, "tag": "t"}], brief=True, timeout=PATIENCE
        )
        calls, ended = [], threading.Semaphore(0)
        for _ in range(count):
            calls.append(a.channels.CreateChannels.future(request))
            calls[-1].add_done_callback(lambda _: ended.release())
        assert all(ended.acquire(timeout=PATIENCE) for _ in range(count - allowed))
        b.create(peer=0, tag="t")
        codes = Counter(call.code().name for call in calls)
        assert codes == {"OK": allowed, "UNAVAILABLE": count - allowed}
        assert all("max_pending_per_user" in c.details() for c in calls if c.exception())


def event_streams(nodes, streams=2000, channels=5000):
    """They are never read, while their job makes channels."""
    with job(nodes) as (a, b), ExitStack() as stack:
        for _ in range(streams):
            events = NodeServiceStub(a.api).WatchEvents(node_pb2.WatchEventsRequest(lease=a.lease))
            stack.callback(events.cancel)
            assert not next(events).events
        assert len(connect(a, b, channels)) == channels


def attach_packets(nodes, sockets=64, packets=50):
    """The largest, and the slowest to parse, on many sockets at once."""
    made = attach_pb2.QueuesMade.FromString(b"\x12\x00" * 32_000)
    packet = attach_pb2.FromRank(queues_made=made).SerializeToString()

    def send():
        with RawRank(nodes[0].run_dir) as rank:
            assert rank.attach().HasField("attached")
            for _ in range(packets):
                rank.socket.send(packet)

    together(*[send] * sockets)


def largest_job(nodes, ranks=8192):
    """As many ranks as two nodes allow one user: restored, diagnosed and listed."""
    with RawRank(nodes[0].run_dir) as rank:
        restore(rank, roster(nodes, ranks=ranks))
        stub = NodeServiceStub(rank.api)
        assert len(stub.Diagnose(node_pb2.DiagnoseRequest(lease=rank.lease)).ranks) == ranks
        (status,) = stub.GetStatus(node_pb2.GetStatusRequest(lease=rank.lease)).jobs
        assert len(status.ranks) == ranks // 2
