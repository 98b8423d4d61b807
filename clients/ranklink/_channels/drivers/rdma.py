"""RDMA. The rank makes the queue pairs, since they cannot pass between processes.

A channel's last path is a TCP socket, which carries it once every other path is lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ranklink import _native
from ranklink._base import checks
from ranklink._base.environment import first_set
from ranklink._channels.drivers.interface import Driver, Opener
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import ChannelReady, MakeQueues
from ranklink.v1.types_pb2 import Channel, Path, Queues

_QueuePairs = dict[tuple[str, str], _native.RdmaPath]
"""By a path's two addresses. Dropping the last reference frees them."""


class Settings(NamedTuple):
    queue_pairs: int
    traffic_class: int
    service_level: int
    timeout: int
    """A packet is sent again after 4.096 us times two to this power."""
    retry_count: int


class Rdma(Driver):
    name = "rdma"
    prepares_paths = True
    needs_region_keys = True

    def __init__(self) -> None:
        self.settings = Settings(
            queue_pairs=nic_setting("QUEUE_PAIRS", "QPS_PER_CONNECTION", 1, 32, default=1),
            traffic_class=nic_setting("TRAFFIC_CLASS", "TC", 0, 255, default=0),
            service_level=nic_setting("SERVICE_LEVEL", "SL", 0, 15, default=0),
            # With 0, a NIC would never give up.
            timeout=nic_setting("TIMEOUT", "TIMEOUT", 1, 31, default=18),
            # With 7, Soft-RoCE retries for ever.
            retry_count=nic_setting("RETRY_COUNT", "RETRY_CNT", 0, 7, default=6),
        )

    def prepare_paths(self, request: MakeQueues) -> tuple[list[Queues], _QueuePairs]:
        answers, prepared = [], {}
        for path in request.paths:
            nic = path.nic
            try:
                settings = _native.PathSettings(nic.device, nic.port, nic.gid_index, *self.settings)
                queues = _native.RdmaPath(settings)
            except Unavailable as error:
                answers.append(Queues(refusal=str(error)))
            else:
                prepared[_addresses(path)] = queues
                answers.append(_to_wire(queues.address()))
        return answers, prepared

    def descriptor_count(self, channel: Channel) -> int:
        return 1

    def connect(self, ready: ChannelReady, prepared: _QueuePairs) -> Opener:
        """The queue pairs of paths that the daemons did not keep are freed."""
        kept = []
        for peer, path in zip(ready.queues[:], ready.channel.paths, strict=False):
            queues = prepared[_addresses(path)]
            queues.connect(_from_wire(peer))
            kept.append((queues, path.weight))
        return lambda descriptors: _native.open_rdma(kept, *descriptors)

    def on_paths_lost(self, channel: Channel, lost: int, reason: str) -> str:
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


def nic_setting(ours: str, hccl: str, lowest: int, highest: int, *, default: int) -> int:
    named = first_set(f"RANKLINK_RDMA_{ours}", f"HCCL_RDMA_{hccl}", parse=int)
    return checks.integer("init", *named, lowest, highest) if named else default


def _in_use(paths: Sequence[Path]) -> list[Path]:
    left = [path for path in paths if not path.is_lost]
    return [path for path in left if path.weight] or left[:1]


def _names(paths: list[Path]) -> str:
    return " and ".join(dict.fromkeys(path.nic.device or "TCP" for path in paths))


def _addresses(path: Path) -> tuple[str, str]:
    return path.local.address, path.remote.address


def _to_wire(mine: _native.QueueAddress) -> Queues:
    return Queues(
        gid=bytes(mine.gid),
        lid=mine.lid,
        mtu=mine.mtu,
        numbers=mine.numbers,
        first_packet=mine.first_packet,
        reads=mine.reads,
    )


def _from_wire(peer: Queues) -> _native.QueueAddress:
    return _native.QueueAddress(
        list(peer.gid), peer.lid, peer.mtu, list(peer.numbers), peer.first_packet, peer.reads
    )
