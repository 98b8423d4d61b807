"""Ascend's on-chip NICs, through CANN's HIXL.

A channel's paths are its pairs of NICs and then three TCP connections: one for its frames, and one
for the control of each direction. Once every pair is lost, device bytes are staged on the first.
"""

import errno
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ranklink import _native, npus
from ranklink._base import checks
from ranklink._base.environment import first_set
from ranklink._channels.drivers.interface import Opener
from ranklink._channels.drivers.rdma_variables import HCCL_DEFAULTS, nic_setting
from ranklink._channels.drivers.tcp import Tcp
from ranklink._device.vendors import npu
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import ChannelReady, MakeQueues
from ranklink.v1.types_pb2 import Channel, Path, Queues, RankListener

# A RoCE NIC with CANN's settings gives up after about as long.
_DEFAULT_TIMEOUT, _MAX_TIMEOUT = 30.0, 86400.0


class _Claim(NamedTuple):
    """Ports that no other rank on this host can take while these sockets are open."""

    listeners: dict[str, RankListener]
    """By the NIC's address."""
    sockets: list[_native.Descriptor]


class Ascend(Tcp):
    name = "ascend"
    prepares_paths = True
    needs_region_keys = True

    def __init__(self) -> None:
        traffic_class = nic_setting("TRAFFIC_CLASS", "TC", 0, 255)
        level = nic_setting("SERVICE_LEVEL", "SL", 0, 15)
        self._traffic_class = (
            HCCL_DEFAULTS.traffic_class if traffic_class is None else traffic_class
        )
        self._service_level = HCCL_DEFAULTS.service_level if level is None else level
        named = first_set("RANKLINK_ASCEND_TIMEOUT", parse=float)
        timeout = checks.seconds("init", *named) if named else _DEFAULT_TIMEOUT
        self._timeout = min(timeout, _MAX_TIMEOUT)
        try:
            _native.load_cann()
            npu.track_blocks()
        except Unavailable as error:
            self.obstacle = str(error)

    def prepare_paths(self, request: MakeQueues) -> tuple[list[Queues], _Claim | None]:
        try:
            claim = _claim_ports(request.paths) if request.paths else _Claim({}, [])
        except OSError as error:
            refusal = f"cannot listen on {request.paths[0].listener.address}: {error.strerror}"
            return [Queues(refusal=refusal) for _ in request.paths], None
        listeners = (claim.listeners[path.local.address] for path in request.paths)
        return [Queues(opaque=listener.SerializeToString()) for listener in listeners], claim

    def descriptor_count(self, channel: Channel) -> int:
        return len(channel.paths) - len(_nic_paths(channel))

    def connect(self, ready: ChannelReady, prepared: _Claim) -> Opener:  # type: ignore[override]
        paths, pairs = _nic_paths(ready.channel), []
        physical_ids = {nic.address: nic.physical_id for nic in npus.list_nics()}
        for path in paths:
            local, remote = path.local, path.remote
            # A daemon that restarts must hear of the ports that the rank really has.
            path.listener.CopyFrom(prepared.listeners[local.address])
            pairs.append(
                _native.NicPair(
                    local=local.address,
                    remote=remote.address,
                    port=path.listener.nic_port,
                    local_die=local.die,
                    remote_die=remote.die,
                    physical_id=physical_ids.get(local.address),
                )
            )
        mine, theirs = paths[0].listener, RankListener.FromString(ready.queues[0].opaque)
        settings = _native.AscendSettings(
            paths=pairs,
            listener=(mine.address, mine.port),
            peer_listener=(theirs.address, theirs.port),
            traffic_class=self._traffic_class,
            service_level=self._service_level,
            timeout=self._timeout,
        )
        return lambda connections: _native.open_ascend(settings, connections, prepared.sockets)

    def on_paths_lost(self, channel: Channel, lost: int, reason: str) -> str:
        before = _in_use(channel)
        for index, path in enumerate(_nic_paths(channel)):
            path.is_lost |= bool(lost >> index & 1)
        return f"moved from {before} to {_in_use(channel) or 'the staged path'}: {reason}"

    def close(self) -> None:
        """The process may exit next, and unload CANN."""
        _native.await_ascend_channels()

    def device_path(self, channel: Channel) -> str:
        return "direct" if _in_use(channel) else "staged"

    @staticmethod
    def display_name(channel: Channel) -> str:
        return "tcp(was ascend)" if channel.paths and not _in_use(channel) else "ascend"


def _nic_paths(channel: Channel) -> list[Path]:
    return [path for path in channel.paths if path.HasField("listener")]


def _in_use(channel: Channel) -> str:
    """The addresses of the NICs that carry the channel, if any do."""
    left = (path for path in _nic_paths(channel) if not path.is_lost)
    return next((f"the NICs {path.local.address} and {path.remote.address}" for path in left), "")


def _claim_ports(paths: Sequence[Path]) -> _Claim:
    """Takes the ports that the daemon has planned or, if another process has one, lower ones."""
    planned = paths[0].listener
    for port in range(planned.port, planned.lowest_port - 1, -1):
        with ExitStack() as stack:
            if not (on_host := _bound(stack, planned.address, port)):
                continue
            # Now HIXL, which sets this too, can bind the port. Another claim still cannot.
            on_host.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sockets, listeners = [on_host], {}
            for nic, wanted in {p.local.address: p.listener.nic_port for p in paths}.items():
                for nic_port in (wanted, port):
                    if name := _bound(stack, f"\0ranklink/{nic}/{nic_port}"):
                        sockets.append(name)
                        listeners[nic] = RankListener(
                            address=planned.address, port=port, nic_port=nic_port
                        )
                        break
            if all(path.local.address in listeners for path in paths):
                return _Claim(listeners, [_native.Descriptor(each.detach()) for each in sockets])
    raise OSError(errno.EADDRINUSE, "every port in the daemon's port_range is taken")


def _bound(stack: ExitStack, address: str, port: int | None = None) -> socket.socket | None:
    """None if it is taken. The host cannot bind a NIC's port, so a Unix name stands for that."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    made = stack.enter_context(socket.socket(socket.AF_UNIX if port is None else family))
    try:
        made.bind(address if port is None else (address, port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return made
