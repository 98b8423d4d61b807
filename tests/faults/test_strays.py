"""Connections to the daemon's port and sockets that are not from ranklink."""

import re
import resource
import secrets
import socket
import struct
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

import ranklink
from ranklink.v1 import attach_pb2, channel_pb2, job_pb2, node_pb2, topology_pb2
from ranklinkd.peers import preamble
from ranklinkd.peers.handshake import Handshake, Identity
from ranklinkd.peers.v1.peers_pb2 import Greeting
from ranklinkd.settings.keyfile import read_keys
from tests.tools.daemons import PATIENCE, eventually, holdings
from tests.tools.inside import exchange, raises
from tests.tools.messages import messages_of
from tests.tools.ranks import each
from tests.tools.raw_rank import RawRank

LINK = preamble.pack(preamble.Purpose.LINK)
HTTP = b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n"
TLS = bytes.fromhex("16030100c8010000c40303") + bytes(196)


def dial(daemon):
    host, port = daemon.address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def rejected(daemon, reason):
    address = re.search(r"metrics=\W*([\d.:]+)", daemon.log())[1]
    with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return float(re.search(rf'rejected_connections_total{{reason="{reason}"}} (.*)', text)[1])


def framed(data):
    return struct.pack(">I", len(data)) + data


def read_framed(stream):
    (length,) = struct.unpack(">I", stream.recv(4, socket.MSG_WAITALL))
    return stream.recv(length, socket.MSG_WAITALL)


def is_closed(stream):
    with suppress(ConnectionResetError):
        while stream.recv(4096):
            pass
    return True


def hello():
    return framed(Handshake(Identity("stray", "boot", (bytes(32),)), dialling=True).start())


def churn(flags):
    def rank(group):
        flags.set(f"up-{group.rank}")
        stop = bytearray(1)
        while not stop[0]:
            channel = group.create_channel(1 - group.rank, "t")
            exchange(channel)
            if group.rank == 0:
                stop[0] = flags.is_set("stop")
                channel.send(stop)
            else:
                channel.recv(stop)
            channel.destroy()
            group.barrier()

    return rank


def test_handshakes_cut_off_at_every_byte_are_counted_and_harm_no_job(start_nodes, launch, flags):
    nodes = start_nodes(2, "--metrics=127.0.0.1:0")
    job = launch.start(churn(flags), on=nodes)
    job.wait_for(flags, *each("up", range(2)))
    opening, lines = LINK + hello(), nodes[0].log().count("\n")
    for length in range(len(opening) + 1):
        for linger in (0, 1):
            with dial(nodes[0]) as stream:
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
                stream.sendall(opening[:length])
    eventually(lambda: rejected(nodes[0], "malformed") == 2 * (len(opening) + 1))
    flags.set("stop")
    job.results()
    assert 0 < nodes[0].log().count("\n") - lines < len(opening) // 2


def test_other_protocols_and_silent_connections_keep_no_job_out(start_nodes, launch):
    nodes = start_nodes(2, "--metrics=127.0.0.1:0", "--handshake-timeout=600")
    root = nodes[0]
    resource.prlimit(root.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack:
        for noise in (HTTP, TLS, preamble.pack(preamble.Purpose.DATA, bytes(16))):
            with dial(root) as stream:
                stream.sendall(noise)
                assert is_closed(stream)
        for number in range(200):
            stack.enter_context(dial(root)).sendall(LINK if number % 2 else b"")
        launch(lambda group: exchange(group.create_channel(1 - group.rank, "t")), on=nodes)
        assert holdings(root.process.pid)[0] < 80
    assert rejected(root, "limit") >= 200 - 128 // 4
    assert (rejected(root, "ticket"), rejected(root, "malformed") >= 2) == (1, True)
    assert "max_unauthenticated" in root.log()


def test_silent_connections_are_closed_on_the_deadline(start_nodes):
    (node,) = start_nodes(1, "--metrics=127.0.0.1:0", "--handshake-timeout=0.2")
    with dial(node) as mute, dial(node) as stalled, RawRank(node.run_dir) as raw:
        stalled.sendall(LINK + hello())
        raw.socket.connect(f"{node.run_dir}/attach.sock")
        assert is_closed(mute)
        assert is_closed(stalled)
        assert "handshake_timeout" in raw.packet()[0].refused.message
    eventually(lambda: rejected(node, "silent") == 3)


def test_a_handshake_recorded_on_a_real_link_cannot_be_replayed(nodes, key_file):
    handshake = Handshake(Identity("recorded", "boot", read_keys(key_file)), dialling=True)
    recording = [LINK + framed(handshake.start())]
    with dial(nodes[0]) as stream:
        stream.sendall(recording[0])
        recording.append(framed(handshake.receive(read_framed(stream))))
        stream.sendall(recording[1])
        handshake.receive(read_framed(stream))
        assert handshake.framer
        stream.sendall(framed(b"a malformed frame"))
        assert is_closed(stream)
    with dial(nodes[0]) as stream:
        stream.sendall(b"".join(recording))
        read_framed(stream)
        assert "different cluster keys" in Greeting.FromString(read_framed(stream)).refusal
        assert is_closed(stream)


def test_bad_requests_get_typed_errors_and_the_next_one_works(daemon):
    with RawRank(daemon.run_dir) as raw:
        assert raw.attach().HasField("attached")
        raw.join(secrets.token_hex(4), 0, 1)
        with raises(grpc.RpcError) as caught:
            raw.api.unary_unary("/ranklink.v1.ChannelService/CreateChannels")(b"\xff" * 9)
        assert caught.error.code() is grpc.StatusCode.INVALID_ARGUMENT
        with raises(grpc.RpcError, "peer is 7") as caught:
            raw.create(peer=7, tag="t")
        assert caught.error.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert not raw.channels.ListChannels(
            channel_pb2.ListChannelsRequest(lease=raw.lease)
        ).channels
    with RawRank(daemon.run_dir) as raw:
        raw.socket.connect(f"{daemon.run_dir}/attach.sock")
        raw.socket.send(b"\xff" * 9)
        assert raw.packet()[0].refused.type == "InvalidArgument"


def test_arbitrary_bytes_at_the_port_only_close_their_connection(nodes, repeats):
    @settings(max_examples=repeats(60, 2000))
    @given(
        st.sampled_from([b"", LINK, LINK + hello()]), st.lists(st.binary(max_size=60), max_size=3)
    )
    def check(opening, parts):
        with dial(nodes[1]) as stream:
            with suppress(OSError):
                stream.sendall(opening + b"".join(map(framed, parts[:-1])) + b"".join(parts[-1:]))
                stream.shutdown(socket.SHUT_WR)
            assert is_closed(stream)
        assert nodes[1].held() is not None

    check()


def test_arbitrary_packets_only_close_their_session(daemon, repeats):
    @settings(max_examples=repeats(60, 2000))
    @given(
        st.booleans(),
        st.lists(
            st.binary(min_size=1, max_size=40)
            | messages_of(attach_pb2.FromRank).map(lambda m: m.SerializeToString() or b"\0"),
            max_size=4,
        ),
    )
    def check(attached, packets):
        with RawRank(daemon.run_dir) as raw:
            if attached:
                raw.attach()
            else:
                raw.socket.connect(f"{daemon.run_dir}/attach.sock")
            with suppress(OSError):
                for packet in packets:
                    raw.socket.send(packet)
                raw.socket.shutdown(socket.SHUT_WR)
            assert is_closed(raw.socket)
        assert daemon.held() is not None

    check()


METHODS = [
    method
    for module in (job_pb2, channel_pb2, node_pb2, topology_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if not method.server_streaming
]


@pytest.mark.timeout(600)
def test_arbitrary_requests_get_an_answer_or_a_typed_error(make_daemon, repeats):
    """It has no key, so no request can make it dial."""
    daemon = make_daemon().start()

    @settings(max_examples=repeats(400, 5000))
    @given(st.sampled_from(METHODS), st.data())
    def check(method, data):
        request = data.draw(messages_of(GetMessageClass(method.input_type)))
        for name, value in {"lease": raw.lease, "timeout": 0}.items():
            if name in request.DESCRIPTOR.fields_by_name and method.name not in (
                "Leave",
                "Restore",
            ):
                setattr(request, name, value)
        call = raw.api.unary_unary(f"/{method.containing_service.full_name}/{method.name}")
        error = call.future(request.SerializeToString(), PATIENCE, raw.metadata).exception()
        assert error is None or "grpc-status-details-bin" in dict(error.trailing_metadata())

    with RawRank(daemon.run_dir) as raw, RawRank(daemon.run_dir) as peer:
        raw.attach()
        joining = peer.jobs.Join.future(
            job_pb2.JoinRequest(job="fuzzed", rank=1, world_size=2, secret="s", lease_ttl=3600)
        )
        raw.join("fuzzed", 0, 2, secret="s")
        joining.result()
        check()


def test_a_daemon_out_of_descriptors_harms_no_job_and_recovers(make_daemon, launch, flags):
    def rank(group):
        held = group.create_channel(1 - group.rank, "held")
        flags.set(f"up-{group.rank}")
        flags.wait("short")
        with raises(ranklink.Unavailable, "limit on open files"):
            group.create_channel(1 - group.rank, "t")
        exchange(held)
        flags.set(f"refused-{group.rank}")
        flags.wait("plenty")
        exchange(group.create_channel(1 - group.rank, "t"))

    daemon = make_daemon().start()
    job = launch.start(rank, on=[daemon])
    job.wait_for(flags, *each("up", range(2)))
    _, hard = before = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (16, hard))
    flags.set("short")
    late = launch.start(lambda group: group.barrier(), on=[daemon])
    job.wait_for(flags, *each("refused", range(2)))
    eventually(lambda: "cannot accept" in daemon.log())
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, before)
    flags.set("plenty")
    job.results()
    late.results()
