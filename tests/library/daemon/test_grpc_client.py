"""The library's gRPC client, against grpcio's server."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from ranklink._async.background import Background
from ranklink._async.steps import run
from ranklink._daemon.grpc_client import GrpcClient, Status
from tests.tools.daemons import eventually

MAX_BYTES = 5 << 20


class Server:
    def __init__(self, path):
        self.path = path
        self.held, self.released = threading.Event(), threading.Event()
        self.start()

    def start(self):
        handlers = {
            "Echo": grpc.unary_unary_rpc_method_handler(lambda data, _: data),
            "Hold": grpc.unary_unary_rpc_method_handler(self._hold),
            "Split": grpc.unary_stream_rpc_method_handler(lambda data, _: iter(data.split(b" "))),
        }
        self._threads = ThreadPoolExecutor(4)
        options = [("grpc.max_receive_message_length", MAX_BYTES)]
        generic = [grpc.method_handlers_generic_handler("Test", handlers)]
        self._server = grpc.server(self._threads, generic, options=options)
        self._server.add_insecure_port(f"unix:{self.path}")
        self._server.start()

    def _hold(self, data, context):
        context.add_callback(self.released.set)
        self.held.set()
        self.released.wait(30)
        return data

    def close(self):
        self._server.stop(None).wait()
        self._threads.shutdown()


@pytest.fixture
def background():
    background = Background()
    yield background
    background.stop()


@pytest.fixture
def server(scratch):
    with closing(Server(scratch / "api.sock")) as server:
        yield server


@pytest.fixture
def api(background, server):
    with closing(GrpcClient(background, server.path, "token")) as api:
        yield api


def outcome(call):
    assert run(call.changes.until(lambda: call.is_over, time.monotonic() + 30))
    return call.status, list(call.answers)


def test_calls_of_any_size_share_a_connection_with_one_that_waits(api, server):
    held = api.start("/Test/Hold", b"held")
    requests = [bytes([n]) * size for n, size in enumerate([MAX_BYTES, 0, 1 << 20, *range(100)])]
    calls = [api.start("/Test/Echo", request) for request in requests]
    assert list(map(outcome, calls)) == [(Status.OK, [request]) for request in requests]
    assert outcome(api.start("/Test/Split", b"a  b")) == (Status.OK, [b"a", b"", b"b"])
    assert not held.is_over
    server.released.set()
    assert outcome(held) == (Status.OK, [b"held"])


def test_a_call_that_is_cancelled_or_refused_spoils_no_other(api, server):
    held = api.start("/Test/Hold", b"")
    assert server.held.wait(30)
    api.finish(held)
    assert server.released.wait(30)
    api.finish(api.start("/Test/Echo", bytes(MAX_BYTES)))
    refused = api.start("/Test/Echo", bytes(MAX_BYTES + 1))
    assert outcome(refused) == (Status.RESOURCE_EXHAUSTED, [])
    assert outcome(api.start("/Test/Echo", b"next")) == (Status.OK, [b"next"])


def test_calls_end_with_their_connection_and_the_next_dials_again(api, server):
    held = api.start("/Test/Hold", b"")
    assert server.held.wait(30)
    server.close()
    assert outcome(held) == outcome(api.start("/Test/Echo", b"")) == (Status.UNAVAILABLE, [])
    server.start()
    assert outcome(api.start("/Test/Echo", b"again")) == (Status.OK, [b"again"])


def test_closing_ends_a_call_that_a_stopped_server_has_not_read(background, scratch):
    with socket.socket(socket.AF_UNIX) as stopped:
        stopped.bind(str(scratch / "api.sock"))
        stopped.listen()
        with closing(GrpcClient(background, scratch / "api.sock", "token")) as api:
            call = api.start("/Test/Echo", bytes(MAX_BYTES))
            eventually(lambda: call.stream)
        assert outcome(call) == outcome(api.start("/Test/Echo", b"")) == (Status.UNAVAILABLE, [])
