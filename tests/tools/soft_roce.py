"""Soft-RoCE devices inside rdma-vm, and their faults."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.tools.daemons import eventually

_SUBNETS = ("192.0.2", "198.51.100", "203.0.113")


def run(*lines, tool="ip"):
    subprocess.run([tool, "-b", "-"], input="\n".join(lines), text=True, check=True)


class Cable:
    """A veth pair with a device on each end: cable 0 joins rxe0 and rxe1, cable 1 rxe2 and rxe3."""

    def __init__(self, number):
        self.interfaces = [f"veth{2 * number + end}" for end in (0, 1)]
        self.devices = [f"rxe{2 * number + end}" for end in (0, 1)]
        self.addresses = [f"{_SUBNETS[number]}.{end + 1}" for end in (0, 1)]

    def lay(self):
        a, b = self.interfaces
        run(
            f"link add {a} mtu 9000 type veth peer name {b} mtu 9000",
            *map("address add {}/24 dev {}".format, self.addresses, self.interfaces),
            *map("link set {} up".format, self.interfaces),
        )
        run(
            *map("link add {} type rxe netdev {}".format, self.devices, self.interfaces),
            tool="rdma",
        )
        eventually(self._is_active)
        return self

    def sent(self, end):
        """The bytes that have left one end. TCP between the two addresses goes over lo instead."""
        return int(Path(f"/sys/class/net/{self.interfaces[end]}/statistics/tx_bytes").read_text())

    def counter(self, end, name):
        return int((self._port(end) / "hw_counters" / name).read_text())

    @contextmanager
    def down(self, end):
        run(f"link set {self.interfaces[end]} down")
        try:
            yield
        finally:
            run(f"link set {self.interfaces[end]} up")
            eventually(self._is_active)

    @contextmanager
    def muted(self, end):
        """That end still takes in data, but nothing leaves it, not even an acknowledgement."""
        run(f"qdisc add dev {self.interfaces[end]} root netem loss 100%", tool="tc")
        try:
            yield
        finally:
            run(f"qdisc del dev {self.interfaces[end]} root", tool="tc")

    def _port(self, end):
        return Path(f"/sys/class/infiniband/{self.devices[end]}/ports/1")

    def _is_active(self):
        return all("ACTIVE" in (self._port(end) / "state").read_text() for end in (0, 1))
