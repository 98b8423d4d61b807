"""RDMA. The rank makes the queue pairs, since they cannot pass between processes.

A channel's last path is a TCP socket, which carries it once every other path is lost.
"""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

from ranklink import _native, nic_filter, nics
from ranklink._channels.drivers import nic_affinity
from ranklink._channels.drivers.interface import Driver, Opener
from ranklink._channels.drivers.rdma_variables import DEFAULTS, HCCL_DEFAULTS, RdmaVariables
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import ChannelReady, MakeQueues
from ranklink.v1.job_pb2 import JoinRequest
from ranklink.v1.types_pb2 import Channel, GidSlot, Path, Queues

# For this long, a check's result stands for later channels over the same two ports.
_CHECK_LIFETIME = 60.0
_log = logging.getLogger("ranklink")

_Addresses = tuple[str, str]


@dataclass
class _QueuePairs:
    """Of one path. Dropping the last reference frees them."""

    path: _native.RdmaPath
    check: _native.ReachabilityCheck | None


@dataclass
class _Prepared:
    by_path: dict[_Addresses, _QueuePairs] = field(default_factory=dict)
    connected: Future[None] = field(default_factory=Future)
    unconnected: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def count_down(self) -> None:
        with self.lock:
            self.unconnected -= 1
            if not self.unconnected:
                self.connected.set_result(None)


class Rdma(Driver):
    name = "rdma"
    prepares_paths = True
    needs_region_keys = True

    def __init__(self) -> None:
        self._variables = RdmaVariables()
        self.settings = DEFAULTS._replace(**self._variables.given)
        self._checked: dict[_Addresses, tuple[float, str]] = {}
        """When each result expires, and why the peer could not be reached, if it could not."""
        self._threads: list[threading.Thread] = []

    def on_join(self, request: JoinRequest) -> None:
        if request.rank_table:
            self.settings = HCCL_DEFAULTS._replace(**self._variables.given)
        request.rdma.CopyFrom(self._variables.options)
        request.rdma.nearest.extend(nic_affinity.nearest_devices()[: nic_filter.MAX_NEAREST])

    def prepare_paths(self, request: MakeQueues) -> tuple[list[Queues], _Prepared]:
        # Only now do they matter, so a job with no RDMA never sees them.
        while self._variables.notes:
            _log.warning("ranklink: %s", self._variables.notes.pop(0))
        answers, prepared = [], _Prepared()
        for path in request.paths:
            try:
                queues = prepared.by_path[_addresses(path)] = self._prepare(path, request.peer_node)
            except Unavailable as error:
                answers.append(Queues(refusal=str(error)))
            else:
                answers.append(_to_wire(queues))
        return answers, prepared

    def _prepare(self, path: Path, peer_node: str) -> _QueuePairs:
        expiry, failure = self._checked.get(_addresses(path), (0.0, ""))
        is_known = time.monotonic() < expiry
        if is_known and failure:
            raise Unavailable(failure)
        nic, variables = path.nic, self._variables
        self._require_allowed(nic)
        settings = _native.PathSettings(
            nic.device,
            nic.port,
            self._gid_index(nic),
            *self.settings,
            partition_key=variables.partition_key,
            relaxed_ordering=variables.relaxed_ordering,
            peer_node=peer_node,
        )
        needs_check = path.is_guess and not is_known
        check = _native.make_reachability_check(settings) if needs_check else None
        return _QueuePairs(_native.RdmaPath(settings), check)

    def _require_allowed(self, nic: GidSlot) -> None:
        """A daemon of an earlier release proposes any port."""
        options = self._variables.options
        devices = nic_filter.NicFilter.parse_as_nccl(options.devices)
        if not (options.devices_from_nccl or devices.allows(nic.device, nic.port)):
            raise Unavailable(f"RANKLINK_RDMA_DEVICES leaves out {nic.device}:{nic.port}")

    def _gid_index(self, nic: GidSlot) -> int:
        """On RoCE the index stands for an address, so the daemon has applied it already."""
        options = self._variables.options
        if not options.HasField("gid_index") or options.gid_index == nic.gid_index:
            return nic.gid_index
        if (nic.device, nic.port, options.gid_index) in self._infiniband_gids:
            return options.gid_index
        if options.gid_index_from_nccl:
            return nic.gid_index
        raise Unavailable(
            f"RANKLINK_RDMA_GID_INDEX is {options.gid_index}, and this path has the GID "
            f"{nic.gid_index} of {nic.device}:{nic.port}"
        )

    @cached_property
    def _infiniband_gids(self) -> set[tuple[str, int, int]]:
        ports = (port for port in nics.list_ports() if not port.is_ethernet)
        return {(port.device, port.number, gid.index) for port in ports for gid in port.gids}

    def descriptor_count(self, channel: Channel) -> int:
        return 1

    def connect(self, ready: ChannelReady, prepared: _Prepared) -> Opener:
        """The queue pairs of paths that the daemons did not keep are freed."""
        paths = list(zip(ready.channel.paths, ready.queues[:], strict=False))
        kept = [(prepared.by_path[_addresses(path)], path.weight) for path, _ in paths]
        prepared.by_path.clear()
        prepared.unconnected = len(kept)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        # Each path can wait seconds for ARP or for its check, which must hold up nothing else.
        for (path, peer), (queues, _) in zip(paths, kept, strict=True):
            work = _addresses(path), queues, peer, prepared
            thread = threading.Thread(None, self._connect, "ranklink-rdma", work, daemon=False)
            try:
                thread.start()
            except RuntimeError:
                self._connect(*work)
            else:
                self._threads.append(thread)
        # The opener keeps the checks, which answer the peer's until its ready byte has come.
        return lambda descriptors: _native.open_rdma(
            [(queues.path, weight) for queues, weight in kept], *descriptors
        )

    def _connect(
        self, addresses: _Addresses, queues: _QueuePairs, peer: Queues, prepared: _Prepared
    ) -> None:
        try:
            if queues.check and peer.check_number:
                address = _from_wire(peer, [peer.check_number], peer.check_first_packet)
                if failure := queues.check.run(address):
                    failure = f"it cannot reach {addresses[1]}: {failure}"
                    queues.path.fail(failure)
                self._checked[addresses] = time.monotonic() + _CHECK_LIFETIME, failure
            queues.path.connect(_from_wire(peer, peer.numbers[:], peer.first_packet))
        finally:
            prepared.count_down()

    def connecting(self, prepared: _Prepared) -> Future[None]:
        return prepared.connected

    def close(self) -> None:
        for thread in self._threads:
            thread.join()

    def is_path_report(self, lost: int) -> bool:
        """With no bit set, the last lost path has come back."""
        return True

    def on_paths_lost(self, channel: Channel, lost: int, reason: str) -> str:
        back = [p for index, p in enumerate(channel.paths) if p.is_lost and not lost >> index & 1]
        for path in back:
            path.is_lost = False
        if back:
            return f"regained {_names(back)}: {reason}"
        before = _in_use(channel.paths)
        newly = [p for index, p in enumerate(channel.paths) if lost >> index & 1 and not p.is_lost]
        for path in newly:
            path.is_lost = True
        if any(path.is_lost for path in before):
            return f"moved from {_names(newly)} to {_names(_in_use(channel.paths))}: {reason}"
        return f"lost the backup {_names(newly)}: {reason}"

    @staticmethod
    def display_name(channel: Channel) -> str:
        has_moved = len(channel.paths) > 1 and all(path.is_lost for path in channel.paths[:-1])
        return "tcp(was rdma)" if has_moved else "rdma"


def _in_use(paths: Sequence[Path]) -> list[Path]:
    left = [path for path in paths if not path.is_lost]
    return [path for path in left if path.weight] or left[:1]


def _names(paths: list[Path]) -> str:
    return " and ".join(dict.fromkeys(path.nic.device or "TCP" for path in paths))


def _addresses(path: Path) -> _Addresses:
    return path.local.address, path.remote.address


def _to_wire(queues: _QueuePairs) -> Queues:
    mine, check = queues.path.address(), queues.check.address() if queues.check else None
    return Queues(
        gid=bytes(mine.gid),
        lid=mine.lid,
        mtu=mine.mtu,
        numbers=mine.numbers,
        first_packet=mine.first_packet,
        reads=mine.reads,
        needs_grh=mine.needs_grh,
        check_number=check.numbers[0] if check else 0,
        check_first_packet=check.first_packet if check else 0,
    )


def _from_wire(peer: Queues, numbers: list[int], first_packet: int) -> _native.QueueAddress:
    return _native.QueueAddress(
        list(peer.gid), peer.lid, peer.mtu, numbers, first_packet, peer.reads, peer.needs_grh
    )
