"""This host's RDMA ports, through libibverbs. The daemon and `doctor` both read them here."""

import os
from contextlib import suppress
from pathlib import Path

from ranklink._native import Gid, Port, PortEvents, list_ports, watch_ports

__all__ = ["Gid", "Port", "PortEvents", "device_marks", "list_ports", "numa_node", "watch_ports"]

_DEVICES = "/sys/class/infiniband"
_VERBS = "/sys/class/infiniband_verbs", "/dev/infiniband"


def device_marks() -> frozenset[tuple[str, int, int]]:
    """A value that changes when a device is added, removed or renamed. Empty if there is none.

    It loads no library. The uverbs files count too: udev makes them usable a moment after a device
    appears, and some kernel drivers remove them first and then wait for users to close the device.
    """
    marks = set()
    for directory in (_DEVICES, *_VERBS):
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if directory == _DEVICES or entry.name.startswith("uverbs"):
                    marks.add((entry.name, entry.inode(), entry.stat().st_mode))
    return frozenset(marks)


def numa_node(port: Port) -> int | None:
    """None for a software device, and on a host with one NUMA node."""
    try:
        node = int(Path(port.sysfs, "device/numa_node").read_text())
    except OSError:
        return None
    return node if node >= 0 else None
