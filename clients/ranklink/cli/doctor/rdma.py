"""RDMA, as a rank started from this shell would find it, and as the daemon does."""

import os
import re
from collections.abc import Iterator

from ranklink import nics
from ranklink._channels.drivers.rdma_variables import RdmaVariables
from ranklink.cli.doctor.finding import Finding, fault, ok, text_and_fix, warning
from ranklink.errors import InvalidArgument, Unavailable
from ranklink.nic_filter import NicFilter
from ranklink.v1.node_pb2 import GetStatusResponse

# Linux 5.9 began to copy pinned pages at a fork, and 5.12 huge ones too.
_COPIES_ON_FORK = (5, 12)
_ACCESS = (
    "install the NIC's driver (ibverbs-providers), load the module ib_uverbs, and let this user "
    "or container read and write /dev/infiniband/uverbs*"
)


def has_device() -> bool:
    return bool(nics.device_marks())


def check() -> Iterator[Finding]:
    try:
        ports = nics.list_ports()
    except Unavailable as error:
        if has_device():
            yield warning("rdma.unavailable", *text_and_fix(str(error), _ACCESS))
        else:
            yield ok("rdma.none", f"this host has no RDMA device, and could use none: {error}")
        return
    if ports:
        yield from map(_port, ports)
        yield from check_variables(ports)
        yield _fork()
    elif has_device():
        yield warning("rdma.unavailable", "libibverbs can use none of the RDMA devices", _ACCESS)
    else:
        yield ok("rdma.none", "this host has no RDMA device")


def check_daemon(status: GetStatusResponse) -> Iterator[Finding]:
    if status.nic_absence and has_device():
        reason, fix = text_and_fix(status.nic_absence, _ACCESS)
        yield warning("rdma.unserved", f"the daemon has no RDMA NIC: {reason}", fix)


def check_variables(ports: list[nics.Port]) -> Iterator[Finding]:
    try:
        variables = RdmaVariables()
    except InvalidArgument as error:
        yield fault("rdma.variable", *text_and_fix(str(error).removeprefix("init: "), "unset it"))
        return
    for note in variables.notes:
        yield warning("rdma.variable", *text_and_fix(note, "unset it"))
    options = variables.options
    whose = "NCCL_IB_HCA" if options.devices_from_nccl else "RANKLINK_RDMA_DEVICES"
    devices = NicFilter.parse_as_nccl(options.devices)
    chosen = [port for port in ports if devices.allows(port.device, port.number)]
    if not chosen:
        text = f"{whose} is {options.devices!r}, which leaves out every port"
        yield warning("rdma.variable", text, f"let it match one of {_names(ports)}")
    elif options.devices:
        yield ok("rdma.ok", f"{whose} chooses {_names(chosen)}")
    lacking = [port for port in chosen if not _has_gid(port, options.gid_index)]
    if options.HasField("gid_index") and lacking:
        whose = "NCCL_IB_GID_INDEX" if options.gid_index_from_nccl else "RANKLINK_RDMA_GID_INDEX"
        text = f"{whose} is {options.gid_index}, which is empty or RoCE v1 on {_names(lacking)}"
        yield warning(
            "rdma.variable", text, "unset it, and each port's GID is found by its address"
        )


def _has_gid(port: nics.Port, index: int) -> bool:
    return any(gid.index == index and gid.type != "roce_v1" for gid in port.gids)


def _names(ports: list[nics.Port]) -> str:
    return ", ".join(f"{port.device}:{port.number}" for port in ports)


def _port(port: nics.Port) -> Finding:
    layer = "Ethernet" if port.is_ethernet else "InfiniBand"
    speed = f", {port.megabits / 1000:g} Gbit/s" if port.megabits else ""
    text = f"{port.device} port {port.number} is {port.state}: {layer}, MTU {port.mtu}{speed}"
    if port.state == "active":
        return ok("rdma.ok", text)
    other = "interface" if port.is_ethernet else "subnet manager"
    return warning("rdma.down", text, f"check its cable and its {other}")


def _fork() -> Finding:
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _COPIES_ON_FORK:
        return ok("fork.ok", f"Linux {release} keeps registered memory safe across a fork")
    return warning(
        "fork.unsafe",
        f"on Linux {release}, RDMA may miss a rank's registered memory once the rank has forked, "
        "as a data loader does",
        "use Linux 5.12 or later, or one where `rdma system` says copy-on-fork on; until then, "
        "start the ranks' children with spawn, or set RDMAV_FORK_SAFE=1 and keep children off "
        "every page of a region",
    )
