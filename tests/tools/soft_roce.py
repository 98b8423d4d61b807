"""Soft-RoCE devices inside rdma-vm, and their faults."""

import json
import socket
import struct
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.tools.daemons import eventually

_SUBNETS = ("192.0.2", "198.51.100", "203.0.113", "198.18.0")


def run(*lines, tool="ip"):
    subprocess.run([tool, "-b", "-"], input="\n".join(lines), text=True, check=True)


class Cable:
    """A veth pair with a device on each end: cable 0 joins rxe0 and rxe1, cable 1 rxe2 and rxe3."""

    def __init__(self, number):
        self._subnet = _SUBNETS[number]
        self.interfaces = [f"veth{2 * number + end}" for end in (0, 1)]
        self.devices = [f"rxe{2 * number + end}" for end in (0, 1)]
        self.addresses = [f"{self._subnet}.{end + 1}" for end in (0, 1)]

    def lay(self, gid_indexes=(1, 1)):
        """Each address gets that GID index, with holes below it. None leaves out the device."""
        a, b = self.interfaces
        run(f"link add {a} mtu 9000 type veth peer name {b} mtu 9000")
        run(*map("link set {} up".format, self.interfaces))
        for end, index in enumerate(gid_indexes):
            if index:
                run(
                    f"link add {self.devices[end]} type rxe netdev {self.interfaces[end]}",
                    tool="rdma",
                )
            self._add_address(end, index)
        return self

    def _add_address(self, end, index):
        on = f"dev {self.interfaces[end]}"
        fillers = [f"{self._subnet}.{100 + 10 * end + n}/32 {on}" for n in range(1, index or 0)]
        run(*(f"address add {each}" for each in [*fillers, f"{self.addresses[end]}/24 {on}"]))
        if index:
            gid = self._port(end) / f"gids/{index}"
            eventually(lambda: gid.read_text().strip("0:\n"))
            run(*(f"address del {each}" for each in fillers))

    def sent(self, end):
        """The bytes that have left one end. TCP between the two addresses goes over lo instead."""
        return sent_by(self.interfaces[end])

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


class Router:
    """Joins rxe8 and rxe9, each in a subnet of its own, through a network namespace."""

    devices = ("rxe8", "rxe9")
    addresses = ("10.81.0.1", "10.81.1.1")

    @contextmanager
    def laid(self):
        run("netns add router")
        for n, device in enumerate(self.devices):
            run(
                f"link add leaf{n} mtu 9000 type veth peer name port{n} mtu 9000 netns router",
                f"link set leaf{n} up",
            )
            self._inside(f"ip address add 10.81.{n}.254/24 dev port{n}; ip link set port{n} up")
            run(f"link add {device} type rxe netdev leaf{n}", tool="rdma")
            run(
                f"address add {self.addresses[n]}/24 dev leaf{n}",
                f"route add 10.81.{1 - n}.0/24 via 10.81.{n}.254 dev leaf{n} metric 9",
            )
        self._forward(1)
        try:
            yield self
        finally:
            run(*map("link delete {}".format, self.devices), tool="rdma")
            run("link delete leaf0", "link delete leaf1", "netns delete router")

    def forwarded(self):
        """The bytes that have reached rxe9."""
        return int(Path("/sys/class/net/leaf1/statistics/rx_bytes").read_text())

    @contextmanager
    def closed(self):
        """It still answers ARP, but forwards nothing."""
        self._forward(0)
        try:
            yield
        finally:
            self._forward(1)

    def _forward(self, switch):
        self._inside(f"echo {switch} >/proc/sys/net/ipv4/ip_forward")

    def _inside(self, script):
        subprocess.run(["ip", "netns", "exec", "router", "sh", "-ec", script], check=True)


def sent_by(interface):
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def sent_over_tcp():
    """The bytes that this process's open TCP sockets have delivered."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
        total += struct.unpack_from("Q", info, 120)[0]  # tcpi_bytes_acked
    return total


def resources(kind):
    """This process's objects of one kind. The kernel lists each under the thread that made it."""
    threads = {int(task.name) for task in Path("/proc/self/task").iterdir()}
    listed = subprocess.check_output(["rdma", "-j", "resource", "show", kind])
    return [each for each in json.loads(listed) if each.get("pid") in threads]


def verbs_objects():
    """How many objects of each kind the whole machine has."""
    totals = Counter()
    for device in json.loads(subprocess.check_output(["rdma", "-j", "resource", "show"])):
        totals.update({kind: device[kind] for kind in ("pd", "cq", "qp", "mr", "ctx")})
    return totals


def pinned_kib():
    return int(Path("/proc/self/status").read_text().split("VmPin:")[1].split()[0])


@contextmanager
def cut_tcp(ports):
    """Drops what these local ports send. The rule for local addresses has to move down first."""
    rules = [f"pref 1 ipproto tcp sport {port} dport {other} blackhole" for port, other in ports]
    run("rule add pref 2 lookup local", "rule del pref 0", *(f"rule add {r}" for r in rules))
    try:
        yield
    finally:
        run("rule add pref 0 lookup local", "rule del pref 2", *(f"rule del {r}" for r in rules))
