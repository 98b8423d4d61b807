"""The C++ data path. A `fault` is a serialized ranklink.v1.Fault, which it carries unread.

Transfers check their own arguments and raise InvalidArgument. A blocking one waits for at most
50 ms, or its `timeout` if that is less, and returns a Pending unless it has succeeded by then.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal

class Code(enum.Enum):
    STATED = 0
    INVALID = 1
    MISMATCH = 2
    STALE = 3
    UNAVAILABLE = 4
    HANGUP = 5
    PROTOCOL = 6
    CUT = 7
    """The network has stopped carrying the channel; the peer may well be alive."""

def describe(buffer: object) -> tuple[int, str]:
    """A buffer's element count and dtype."""

def dtype_of(buffer: object) -> int: ...
def dtype_name(dtype: int) -> str: ...

class Descriptor:
    """Owns a descriptor until a channel takes it. A forked child does not inherit it."""

    def __init__(self, number: int) -> None: ...
    def fileno(self) -> int: ...
    def send_ready(self) -> None:
        """Tells the peer, on a channel's socket, that this rank has its end."""
    def receive_ready(self) -> bool | None:
        """Whether the peer has its end; None until that is known."""

class Gid:
    index: int
    octets: list[int]
    type: str
    """One of "roce_v2", "roce_v1" or "infiniband"."""
    interface: int
    """The network interface's index, or 0."""

class Port:
    device: str
    sysfs: str
    number: int
    state: str
    """One of "active", "armed", "initializing" or "down"."""
    is_ethernet: bool
    mtu: int
    megabits: int
    lid: int
    manager_lid: int
    gids: list[Gid]

def list_ports() -> list[Port]:
    """Raises Unavailable, with the fix, if there is no libibverbs to ask."""

class PortEvents:
    """Readable when a port or GID has changed, on a device that existed at watch_ports()."""

    def fileno(self) -> int: ...
    def clear(self) -> None: ...

def watch_ports() -> PortEvents: ...

class QueueAddress:
    """What the other end of a path needs in order to connect to it."""

    gid: list[int]
    lid: int
    mtu: int
    numbers: list[int]
    first_packet: int
    reads: int
    needs_grh: bool
    def __init__(
        self,
        gid: Sequence[int],
        lid: int,
        mtu: int,
        numbers: Sequence[int],
        first_packet: int,
        reads: int,
        needs_grh: bool = False,
    ) -> None: ...

class PathSettings:
    def __init__(
        self,
        device: str,
        port: int,
        gid_index: int,
        queue_pairs: int,
        traffic_class: int,
        service_level: int,
        timeout: int,
        retry_count: int,
        partition_key: int = 0,
        relaxed_ordering: bool = False,
        peer_node: str = "",
    ) -> None: ...

class ReachabilityCheck:
    """Both ends of a path run it at once, and each keeps it until the other has finished."""

    def address(self) -> QueueAddress: ...
    def run(self, peer: QueueAddress) -> str:
        """Why the peer cannot be reached, or "". It can take seconds."""

def make_reachability_check(settings: PathSettings) -> ReachabilityCheck: ...

class RdmaPath:
    """One NIC's queue pairs to one peer. Making one raises Unavailable, with the reason."""

    def __init__(self, settings: PathSettings) -> None: ...
    def fail(self, reason: str) -> None: ...
    def address(self) -> QueueAddress: ...
    def connect(self, peer: QueueAddress) -> None:
        """It may wait for ARP. If it fails, the path counts as lost once its channel opens."""

class Transport:
    """What an `open_*` function returns. It owns the descriptors, and connects one channel."""

def open_tcp(rails: list[tuple[Descriptor, int]]) -> Transport:
    """Takes each path's socket and weight."""

def openssl_version() -> str:
    """Loads libssl, or raises Unavailable."""

class TlsConnection:
    """A channel's sockets, inside TLS. The handshake takes the place of the ready bytes."""

    failure: str
    """Why the handshake has failed."""

    def __init__(
        self, rails: list[tuple[Descriptor, int]], key: bytes, is_server: bool, /
    ) -> None: ...
    def fileno(self) -> int: ...
    def receive_ready(self) -> bool | None:
        """Goes on with the handshake. Whether it has passed; None until that is known."""
    def awaits_rest(self) -> bool:
        """Whether the peer has sent a part of its handshake, and not the rest."""
    def take(self) -> Transport:
        """The channel finishes the handshake, if need be."""

class TlsCodec:
    """One end of a TLS connection, with no I/O."""

    is_established: bool

    def __init__(self, key: bytes, is_server: bool) -> None: ...
    def decrypt(self, ciphertext: bytes, /) -> bytes:
        """Raises an Error if it was altered, after which the codec must not be used."""
    def encrypt(self, plaintext: bytes, /) -> bytes:
        """Until it is established, pass no bytes: the result is its part of the handshake."""

def open_healing(connection: Transport, is_first: bool) -> Transport:
    """It reports a failed connection with every path lost, and a resumed stream with none."""

def open_shm(memfd: Descriptor, socket: Descriptor) -> Transport: ...
def interrupt_copies(pid: int) -> None:
    """Has that process give up its copies to fenced channels, even if it is frozen now."""

def open_rdma(paths: list[tuple[RdmaPath, int]], socket: Descriptor) -> Transport:
    """Takes up to 16 connected paths with their weights: the rails, then backups with 0."""

class NicPair:
    def __init__(
        self,
        local: str,
        remote: str,
        port: int,
        local_die: int,
        remote_die: int,
        physical_id: int | None,
    ) -> None: ...

class AscendSettings:
    def __init__(
        self,
        paths: list[NicPair],
        listener: tuple[str, int],
        peer_listener: tuple[str, int],
        traffic_class: int,
        service_level: int,
        timeout: float,
    ) -> None: ...

def open_ascend(
    settings: AscendSettings, connections: list[Descriptor], port_claims: list[Descriptor]
) -> Transport:
    """Takes the connection for frames, then those of the lower and the higher rank's client."""

def load_cann() -> None:
    """Raises Unavailable if CANN is missing or too old."""

def visible_npus() -> list[int]:
    """The physical ids of the devices that this process may use."""

def await_ascend_channels() -> None:
    """Waits briefly for closed channels to stop calling CANN."""

def knows_npu_block(address: int) -> bool: ...
def declare_npu_block(address: int, size: int, device: int, obstacle: str) -> None:
    """Lets NICs register a block of torch_npu's allocator, unless there is an obstacle."""

class OperationKind(enum.Enum):
    CREATE_CHANNEL = 7
    UPDATE_MEM = 8
    DESTROY = 9

class Recorder:
    """The page that the daemon reads. Transfers record themselves."""

    @property
    def operations(self) -> int: ...
    def begin(self, kind: OperationKind, peer: int, tag: int) -> int: ...
    def end(self, number: int, succeeded: bool) -> None: ...
    def show_waits(self, data: bytes) -> None: ...
    def fileno(self) -> int: ...
    def unshare(self) -> None:
        """Closes the memfd."""

class Memory:
    @staticmethod
    def pin(buffer: object) -> Memory: ...
    @staticmethod
    def allocate(nbytes: int) -> Memory: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> Any:
        """The torch.device that has the bytes, or None for the host."""
    def unshare(self) -> None:
        """Closes an allocation's memfd, once no channel publishes it."""
    def __buffer__(self, flags: int) -> memoryview: ...

class Pending:
    """A request in flight. Dropping this abandons the request, unless it is asynchronous."""

    @property
    def id(self) -> int: ...
    @property
    def operation(self) -> str: ...
    @property
    def peer(self) -> int:
        """-1 for a receive from any source, until it is matched."""
    @property
    def tag(self) -> int: ...
    @property
    def slot(self) -> int: ...
    @property
    def started(self) -> float:
        """On the clock of time.monotonic()."""
    def done(self) -> bool: ...
    def wait(self, timeout: float | None) -> bool:
        """Waits for at most 50 ms, and returns done()."""
    def watch(self) -> bool:
        """Has Worker.collect() report the id on completion. False if it has completed already."""
    def abandon(self, fault: bytes) -> bool:
        """Fails it now. True if that broke its channel or subgroup; never for a receive."""
    def undo(self) -> None:
        """Fails a receive or wait, done or not. The next one gets its message or notify."""
    def awaits_stream(self) -> bool:
        """Whether it still waits for the work that was on its caller's stream."""
    def failure(self) -> tuple[Code, bytes] | None: ...

class Channel:
    """Requests are queued until the channel is connected."""

    @property
    def id(self) -> int: ...
    def connect(self, transport: Transport) -> None:
        """Starts the data path. Raises Unavailable if the transport cannot be set up."""
    def reconnect(self, transport: Transport) -> None:
        """Goes on over the connection of another `open_healing`, or hangs that up."""
    def is_disconnected(self) -> bool:
        """Whether it heals, and is waiting for `reconnect`."""
    def stop_healing(self) -> None:
        """From now on, a connection that has failed fails the channel."""
    def send(self, buffer: object, timeout: float | None, async_op: bool) -> Pending | None: ...
    def recv(self, buffer: object, timeout: float | None, async_op: bool) -> Pending | None: ...
    def put(
        self,
        local: object,
        token: int,
        size: int,
        where: int,
        notify: int | None,
        timeout: float | None,
        async_op: bool,
    ) -> Pending | None: ...
    get = put
    def put_batch(
        self,
        local: Memory,
        token: int,
        size: int,
        where: object,
        notify: int | None,
        timeout: float | None,
        async_op: bool,
    ) -> Pending | None:
        """`where` is int64, in three rows: local offsets, remote offsets and lengths."""
    get_batch = put_batch
    def notify(self, slot: int, timeout: float | None, async_op: bool) -> Pending | None: ...
    def wait(self, slot: int, timeout: float | None, async_op: bool) -> Pending | None: ...
    def undo(self, subject: object, result: Pending | None) -> None:
        """As Pending.undo, for this thread's last recv or wait, of that buffer or slot."""
    def grant(self, token: int, memory: Memory) -> None:
        """The caller keeps `memory` alive until revoke() or release() has returned True."""
    def expose(self, token: int) -> bytes:
        """A granted region's keys, for the peer's learn(). Empty if the transport has no NIC.

        Raises Unavailable if the region cannot be registered.
        """
    def learn(self, token: int, keys: bytes) -> None:
        """Takes the peer's keys to a region. Until then, puts and gets on it go as frames."""
    def revoke(self, token: int) -> bool:
        """True once the peer can no longer touch the memory; until then, call it again."""
    def close(self, fault: bytes) -> None:
        """Fails pending and later requests, here and at the peer."""
    def close_after_reading(self, fault: bytes) -> None:
        """The same, but what the peer has sent can still be received."""
    def failure(self) -> tuple[Code, bytes] | None: ...
    def is_sending(self) -> bool: ...
    def fence(self) -> bool:
        """After a close, for a peer that has been excluded: whether it has stopped copying."""
    def is_released(self) -> bool:
        """After a close: whether the peer has hung up too."""
    def release(self, impatient: bool) -> bool:
        """After a close: frees the transport if the peer has been told, or if `impatient`.

        While the peer is copying to or from this process, this frees nothing and returns False.
        """

class Worker:
    """One rank's channels and its progress thread."""

    def __init__(self, rank: int) -> None: ...
    @property
    def recorder(self) -> Recorder: ...
    def check(self) -> None:
        """Raises StaleHandle in a forked child, as every other call does."""
    def default_channel(self, peer: int) -> Channel:
        """The channel that every group uses for a peer."""
    def make_channel(self, peer: int, threaded: bool) -> Channel: ...
    def close_default_channels(self, fault: bytes) -> None: ...
    def are_default_channels_closed(self) -> bool: ...
    def failed_default_channels(self) -> list[int]: ...
    def reopen_default_channels(self) -> None: ...
    def reset_default_channel(self, peer: int, fault: bytes) -> None: ...
    def silent_channels(self, at_least: float) -> list[tuple[int, float, int]]:
        """Each channel whose peer's kernel has not answered for that many seconds.

        Gives its id, the seconds of silence, and the packets that have gone unanswered.
        """
    def fileno(self) -> int:
        """Readable when there is something to collect."""
    def collect(self) -> list[tuple[int, str, int]]:
        """The ids of watched requests that have completed, of stopped groups, and of channels.

        For a channel, the text says why it now takes a slower path, and the number has a bit for
        each path that is lost. An empty text means that the peer has hung up.
        """
    def stop(self) -> None: ...

class StreamWork:
    """The work that was queued on a caller's streams at a call."""

    def done(self) -> bool: ...
    def failure(self) -> tuple[Code, bytes] | None: ...
    def finish(self, fault: bytes | None) -> None: ...

class Copies:
    """It keeps the host memory of a batch of copies."""

class Copier:
    """The device copies that a rank's requests need. `stager` is a `_device.stager.Stager`."""

    def __init__(self, worker: Worker, stager: object) -> None: ...
    def set_pool(self, pinned: object, address: int, size: int) -> None: ...
    def set_region_devices(self, devices: list[Any]) -> None:
        """Notifies and barriers then follow the current streams of these."""
    def take(self, seconds: float) -> list[tuple[Any, bool, list[Any], Copies]]:
        """Waits for copies, or for wake(). A batch has a device, and is on its way in or out.

        Each of its parts is a target, a source and a size. The first two are a flat tensor or a
        memoryview, with an offset.
        """
    def wake(self) -> None: ...
    def finish(self, copies: Copies, fault: bytes | None) -> None: ...
    def stop(self) -> None:
        """Fails later copies, and lets go of the stager and the pool."""

MAX_SEGMENT_MEMBERS: int
SLOT_BYTES: int
SLOT_HEADER_BYTES: int

class Program:
    """One rank's schedule for a collective, compiled to tables of steps."""

    def __init__(
        self,
        passes: list[tuple[Any, int, int]],
        shortcut: list[tuple[Any, int, int]],
        in_segment: list[tuple[Any, int, int]],
        variant: int,
        scratch_bytes: int,
        shortcut_scratch_bytes: int,
        algorithm: int,
        has_even_splits: bool,
    ) -> None:
        """Each pass is a table of steps, its repeats and its stride. They are trusted."""

class Recording:
    """The calls of a plan."""

    @property
    def scratch_bytes(self) -> int: ...
    @property
    def peers(self) -> list[int]: ...
    def use_scratch(self, scratch: object) -> None: ...
    @property
    def length(self) -> int: ...
    def add_wait(self, task: int) -> None:
        """Records a wait for the asynchronous message at that index in the recording."""

_Signature = tuple[int, int]
_StopReason = tuple[int, tuple[Code, bytes] | None, _Signature | None]

class Group:
    """Its calls take ranks in the group. While it captures, they are recorded and return True."""

    def __init__(
        self, worker: Worker, ranks: Sequence[int], context: int, default_timeout: float
    ) -> None: ...
    @property
    def id(self) -> int: ...
    def send(
        self, buffer: object, peer: int, tag: int, timeout: float | None, async_op: bool
    ) -> Pending | Literal[True] | None: ...
    def recv(
        self, buffer: object, peer: int | None, tag: int, timeout: float | None, async_op: bool
    ) -> Any:
        """Returns the source if it is done, and otherwise as send() does."""
    def undo(self, buffer: object, result: object) -> None:
        """As Channel.undo."""
    def barrier(
        self,
        output: object,
        second: object,
        third: object,
        algorithm: str | None,
        compile: Callable[..., Program],
        timeout: float | None,
        async_op: bool,
    ) -> Pending | Literal[True] | None:
        """`second` and `third` are those of input, op, root and splits that the operation has.

        An asynchronous collective keeps its own deadline.
        """
    all_reduce = barrier
    reduce = barrier
    broadcast = barrier
    all_gather = barrier
    reduce_scatter = barrier
    gather = barrier
    scatter = barrier
    all_to_all = barrier
    def capture(self, recording: Recording | None) -> None: ...
    def replay(
        self, recording: Recording, timeout: float | None, async_op: bool
    ) -> Pending | None: ...
    @property
    def uses_segment(self) -> bool: ...
    def is_busy(self) -> bool: ...
    def status(self) -> tuple[int, _Signature, float, list[int], _StopReason | None, bool]:
        """The running collective's number, signature, start, awaited ranks and reason to stop.

        The reason is a peer, with a failure or with that peer's different signature. With neither,
        the deadline has passed. A stopped collective waits for abort(). The last value is as
        Pending.awaits_stream.
        """
    def fail_unstarted(self, fault: bytes) -> None:
        """Stops every collective that has yet to start, with this failure as the reason."""
    def abort(self, fault: bytes) -> None:
        """Fails the running collective and all later ones, at every member."""
    def fail_any_source(self, fault: bytes) -> None: ...
    def break_messages(self, fault: bytes) -> None:
        """Fails the group's messages, at every member."""
    def close(self, own: bytes, told: bytes) -> None:
        """Ends a subgroup. This rank's calls fail with `own`, and the other members' with `told`.

        Sends that are under way go on.
        """
