"""RDMA devices, as sysfs lists them."""

from collections.abc import Iterator
from pathlib import Path

from ranklink.cli.checks.finding import Finding, ok, warning

_DEVICES = Path("/sys/class/infiniband")


def devices() -> list[Path]:
    return sorted(_DEVICES.glob("*"))


def check(found: list[Path]) -> Iterator[Finding]:
    if not found:
        yield ok("rdma.none", "this host has no RDMA device")
    for device in found:
        for port in sorted(device.glob("ports/*")):
            # The file reads, for example, "4: ACTIVE".
            state = _read(port / "state").rpartition(" ")[2]
            link = f"{_read(port / 'link_layer')}, {_read(port / 'rate')}"
            text = f"{device.name} port {port.name} is {state.lower()}: {link}"
            if state == "ACTIVE":
                yield ok("rdma.ok", text)
            else:
                fix = "check its cable and its interface, and on InfiniBand the subnet manager"
                yield warning("rdma.down", text, fix)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "unknown"  # Drivers fail the read of a rate when there is no link.
