"""The stand-in refuses what CANN does, and aborts where CANN's rules are broken."""

import ctypes
import os
import signal
import socket
import struct
import threading
import time
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p

import pytest

from tests.devices.ascend.cann import BUILT, FAILED, count, cut, nic_of
from tests.tools.daemons import eventually, free_port

BAD, TIMEOUT, EXHAUSTED, NO_CONTEXT = 103900, 103901, 203900, 107002
SIZE = 4096


def packed(size, layout, *fields):
    return ctypes.create_string_buffer(struct.pack(f"={layout}", *fields), size)


def endpoint(rank, protocol=1, physical_id=0):
    return packed(160, "ii36siI", protocol, 0, socket.inet_aton(nic_of(rank)), 0, physical_id)


class Cann:
    """Each of HIXL's calls by its name, less the prefix. `pair` makes a server and its client."""

    def __init__(self, *, has_context=True):
        self.acl = ctypes.CDLL(BUILT / "libascendcl.so")
        self._hixl = ctypes.CDLL(BUILT / "libcann_hixl.so")
        self.port, self._kept = free_port(), []
        if has_context:
            self.acl.aclInit(None)
            assert self.acl.aclrtSetDevice(0) == 0

    def __getattr__(self, name):
        return getattr(self._hixl, f"HixlCS{name}")

    def pointer(self, value):
        self._kept.append(ctypes.create_string_buffer(value) if type(value) is bytes else value)
        return ctypes.addressof(self._kept[-1])

    def config(self, json):
        return packed(128, "Q", self.pointer(json.encode()) if json else 0)

    def make_server(self, json="", nics=1, port=None, spare=0, rank=0):
        fields = self.pointer(endpoint(rank)), self.pointer(b"127.0.0.1"), port or self.port, nics
        self.server = c_void_p()
        description = packed(128, "QQIIB", *fields, spare)
        return self.ServerCreate(description, self.config(json), byref(self.server))

    def make_client(self, json="", port=None, remote=None, local=None):
        ends = map(self.pointer, (local or endpoint(1), remote or endpoint(0), b"127.0.0.1"))
        self.client = c_void_p()
        description = packed(128, "QQQI", *ends, self.port if port is None else port)
        return self.ClientCreate(description, self.config(json), byref(self.client))

    def allocate(self, size=SIZE, *, pinned=False):
        made, call = c_void_p(), self.acl.aclrtMallocHost if pinned else self.acl.aclrtMalloc
        assert call(byref(made), c_size_t(size), 0) == 0
        return made.value

    def register(self, side, address, size=SIZE, kind=0, tag=b"t"):
        self.memory, owner = c_void_p(), getattr(self, side.lower())
        memory = packed(24, "iiQQ", kind, 0, address, size)
        return getattr(self, f"{side}RegMem")(owner, tag, memory, byref(self.memory))

    def pair(self, json="", *, connects=True):
        self.remote, self.local = self.allocate(), self.allocate(pinned=True)
        assert self.make_server(json) == self.register("Server", self.remote) == 0
        self.server_memory = self.memory
        assert self.ServerListen(self.server, 1) == 0
        self.add_client(json, connects=connects)
        return self

    def add_client(self, json="", *, connects=True):
        assert self.make_client(json) == 0
        for offset in (0, SIZE // 2):
            assert self.register("Client", self.local + offset, SIZE // 2, kind=1) == 0
        assert not connects or self.ClientConnect(self.client, 5000) == 0

    def operation(self, remote=None, local=None, size=SIZE):
        return packed(24, "QQQ", remote or self.remote, local or self.local, size)

    def put(self, *operation, number=1):
        self.transfer = c_void_p()
        listed = self.operation(*operation)
        return self.ClientBatchPutAsync(self.client, number, listed, byref(self.transfer))

    def state(self):
        state = c_int32()
        assert self.ClientQueryCompleteStatus(self.client, self.transfer, byref(state)) == 0
        return state.value

    def tags(self):
        memory, tags, size = c_void_p(), ctypes.POINTER(c_char_p)(), c_uint32()
        outputs = map(byref, (memory, tags, size))
        assert self.ClientGetRemoteMem(self.client, *outputs, 5000) == 0
        return tuple(tags[: size.value])


def alone(launch, function, **options):
    return launch.start(function, 1, setup=lambda: None, **options)


def test_bad_parameters_are_refused(launch):
    def rank():
        cann = Cann(has_context=False)
        assert cann.make_server() == cann.make_client() == NO_CONTEXT
        assert cann.acl.aclrtMallocHost(byref(c_void_p()), c_size_t(8)) == NO_CONTEXT
        cann = Cann().pair(connects=False)
        server, client = cann.server, cann.client
        assert cann.put() == BAD
        for address, size in (cann.local, 0), (cann.local, SIZE // 2), (cann.local + 8, SIZE):
            assert cann.register("Client", address, size, kind=1) == BAD
        assert cann.ClientUnregMem(client, c_void_p(999)) == BAD
        assert cann.ServerUnregMem(server, c_void_p(999)) == BAD
        assert cann.ClientConnect(client, 5000) == 0
        assert cann.put(number=0) == cann.put(None, None, 0) == BAD
        assert cann.put(cann.remote + 1) == cann.put(None, cann.local + 1) == BAD
        assert count("bytes_put") == 0
        assert cann.ServerCreate(None, None, None) == cann.ClientConnect(None, 1) == BAD
        assert cann.make_server(nics=0) == cann.make_server(port=65536) == BAD
        assert cann.make_client(port=0) == cann.make_client(port=65536) == BAD
        assert cann.make_client(local=endpoint(1, physical_id=2)) == BAD
        key = "comm_resource_config."
        for json in ("{", "[1]", f'{{"{key}max_active_channels": 7}}', f'{{"{key}qos": 8}}'):
            assert cann.make_client(json) == BAD
        assert cann.make_server(f'{{"{key}listen_port": 0}}') == BAD

    alone(launch, rank).results()


def test_wrong_endpoints_and_taken_ports_are_refused(launch):
    def rank():
        cann = Cann().pair()
        for options in {"remote": endpoint(5)}, {"remote": endpoint(0, 7)}, {"port": free_port()}:
            assert cann.make_client(**options) == 0
            assert cann.ClientConnect(cann.client, 5000) != 0
        assert cann.make_server(port=free_port()) == FAILED
        assert cann.make_server(rank=2) == 0
        assert cann.ServerListen(cann.server, 1) == FAILED

    alone(launch, rank).results()


def test_bytes_move_late_and_limits_and_failures_hold(launch):
    def rank():
        one_stream = '{"comm_resource_config.max_active_channels": 1}'
        cann = Cann().pair(one_stream)
        assert {cann.tags() for _ in range(64)} == {
            (b"t", b"_hixl_builtin_dev_trans_flag"),
            (b"_hixl_builtin_dev_trans_flag", b"t"),
        }
        ctypes.memset(cann.local, 7, SIZE)
        assert cann.ClientBatchPutSync(cann.client, 1, cann.operation(), 5000) == 0
        ctypes.memset(cann.local, 0, SIZE)
        assert cann.ClientBatchGetSync(cann.client, 1, cann.operation(), 5000) == 0
        assert ctypes.string_at(cann.local, SIZE) == b"\7" * SIZE
        assert cann.put() == 0
        eventually(lambda: count("bytes_put") == 2 * SIZE)
        assert (cann.state(), eventually(cann.state)) == (0, 1)

        cut(nic_of(0))
        assert (cann.put(), eventually(cann.state), cann.put()) == (0, 3, FAILED)

    def limits():
        one_stream = '{"comm_resource_config.max_active_channels": 1}'
        cann = Cann().pair(one_stream)
        first = cann.client
        cann.add_client(one_stream)
        cut(nic_of(0), waits=True)
        assert [cann.put() for _ in range(4097)] == [0] * 4096 + [EXHAUSTED]
        second, cann.client = cann.client, first
        assert cann.put() == EXHAUSTED
        assert cann.ClientDestroy(second) == 0
        assert cann.ClientBatchPutSync(first, 1, cann.operation(), 10) == TIMEOUT
        assert cann.put() == FAILED

    alone(launch, rank).results()
    alone(launch, limits).results()


def late_server_region(cann):
    cann.register("Server", late := cann.allocate())
    cann.tags()
    cann.ClientBatchPutSync(cann.client, 1, cann.operation(late), 5000)


def late_client_region(cann):
    cann.register("Client", late := cann.allocate())
    cann.put(None, late)


def spent_transfer(cann):
    cann.put()
    eventually(cann.state)
    cann.state()


def destroy_during_a_call(cann):
    cut(nic_of(0), waits=True)
    arguments = cann.client, 1, cann.operation(), 60_000
    threading.Thread(target=cann.ClientBatchPutSync, args=arguments).start()
    eventually(lambda: count("HixlCSClientBatchPutSync"))
    time.sleep(0.1)
    cann.ClientDestroy(cann.client)


def after_fork(cann):
    if not (child := os.fork()):
        cann.put()
        os._exit(0)
    os.kill(os.getpid(), os.WTERMSIG(os.waitpid(child, 0)[1]))


MISUSES = {
    "a server's region is used that was registered after Connect": late_server_region,
    "a client's region is used that was registered after Connect": late_client_region,
    "unregistered while a client": lambda cann: cann.ServerUnregMem(
        cann.server, cann.server_memory
    ),
    "unregistered while it is connected": lambda cann: cann.ClientUnregMem(
        cann.client, cann.memory
    ),
    "destroyed with a client connected": lambda cann: cann.ServerDestroy(cann.server),
    "is still registered": lambda cann: cann.acl.aclrtFree(c_void_p(cann.remote)),
    "freed while it is registered": lambda cann: cann.acl.aclrtFreeHost(c_void_p(cann.local)),
    "polled after its end": spent_transfer,
    "Destroy overlaps": destroy_during_a_call,
    "used after Destroy": lambda cann: (cann.ClientDestroy(cann.client), cann.put()),
    "used after a fork": after_fork,
    "the wrong type": lambda cann: cann.register("Server", cann.allocate(), kind=1),
    "spare bytes": lambda cann: cann.make_server(spare=1),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_cann_forbids_without_checking_aborts(launch, message):
    (rank,) = alone(launch, lambda: MISUSES[message](Cann().pair())).ranks
    assert rank.process.wait() == -signal.SIGABRT
    assert message in rank.output()


def test_host_code_crashes_on_device_memory(launch):
    (rank,) = alone(launch, lambda: ctypes.string_at(Cann().allocate(), 1)).ranks
    assert rank.process.wait() == -signal.SIGSEGV
