"""Hosts in network namespaces, on a bridge that is in one too. Nothing touches the real network."""

import json
import secrets
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

# The packets wait in the socket until standard input closes.
_CAPTURE = """
import socket, struct, sys
ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20)
tap.bind(("eth0", ETH_P_ALL))
print("ready", flush=True)
sys.stdin.read()
count, missed = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
for _ in range(count - missed):
    sys.stdout.buffer.write(tap.recv(1 << 17))
sys.exit(missed > 0)
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@dataclass
class Host:
    namespace: str
    address: str
    switch: str
    port: str

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace]

    def ip(self, *arguments):
        ip("-n", self.namespace, *arguments)

    def shape(self, device, megabits):
        tbf = ["tbf", "rate", f"{megabits}mbit", "burst", "128kb", "latency", "20ms"]
        command = ["tc", "-n", self.namespace, "qdisc", "add", "dev", device, "root", *tbf]
        subprocess.run(command, check=True, timeout=30)

    def sent(self, device):
        command = ["ip", "-n", self.namespace, "-json", "-stats", "link", "show", device]
        return json.loads(subprocess.check_output(command, timeout=30))[0]["stats64"]["tx"]["bytes"]

    def drop(self, port):
        """Drops every packet of the TCP connections that have this port at either end."""
        rules = f"tcp sport {port} drop; tcp dport {port} drop;"
        chain = f"chain input {{ type filter hook input priority 0; {rules} }};"
        self._nft(f"table inet ranklink {{ {chain} }}")

    def drop_new_connections(self):
        chain = "chain new { type filter hook input priority 0; tcp flags == syn drop; };"
        self._nft(f"table inet ranklink {{ {chain} }}")

    def drop_address(self, address):
        chain = f"chain source {{ type filter hook input priority 0; ip saddr {address} drop; }};"
        self._nft(f"table inet ranklink {{ {chain} }}")

    def redirect(self, port, to_port):
        """For connections from other hosts."""
        rule = f"iifname eth0 tcp dport {port} redirect to :{to_port};"
        chain = f"chain redirects {{ type nat hook prerouting priority -100; {rule} }};"
        self._nft(f"table ip ranklink {{ {chain} }}")

    @contextmanager
    def capture(self):
        """Yields a bytearray that has, afterwards, every packet that this host sent or got."""
        packets = bytearray()
        command = [*self.prefix, sys.executable, "-I", "-S", "-c", _CAPTURE]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"ready\n"
            yield packets
            packets += process.communicate(timeout=30)[0]
        assert process.returncode == 0, "the capture has missed packets"

    def reset_connections(self):
        """All of this host's: the ranks', and the daemons' links."""
        command = [*self.prefix, "ss", "--kill", "--tcp", "state", "established"]
        subprocess.run(command, check=True, timeout=30, capture_output=True)

    def drop_nothing(self):
        self._nft("flush ruleset")

    def _nft(self, script):
        subprocess.run([*self.prefix, "nft", script], check=True, timeout=30)

    def unplug(self):
        ip("-n", self.switch, "link", "set", self.port, "down")

    def plug_in(self):
        ip("-n", self.switch, "link", "set", self.port, "up")


def cable(one, other, device, *addresses):
    """Joins two hosts directly. Each address, with its prefix length, is for one of them."""
    one.ip("link", "add", device, "type", "veth", "peer", "name", device, "netns", other.namespace)
    for host, address in zip((one, other), addresses, strict=True):
        host.ip("address", "add", address, "dev", device)
        host.ip("link", "set", device, "up")


def shaped_rails(hosts, megabits):
    """Two cables, the first twice as fast. Returns the ranks for a table that says so."""
    for number, width in ((1, 2), (2, 1)):
        cable(*hosts, f"rail{number}", f"10.78.{number}.1/24", f"10.78.{number}.2/24")
        for host in hosts:
            host.shape(f"rail{number}", megabits * width)
    return [(n, [(f"10.78.1.{n + 1}", 2), (f"10.78.2.{n + 1}", 1)]) for n in range(2)]


class Network:
    def __init__(self):
        self._name = f"ranklink-{secrets.token_hex(3)}"
        self._hosts = []
        ip("netns", "add", self._name)
        ip("-n", self._name, "link", "add", "bridge0", "up", "type", "bridge")

    def add_host(self):
        number = len(self._hosts) + 1
        host = Host(f"{self._name}-{number}", f"10.77.0.{number}", self._name, f"port{number}")
        ip("netns", "add", host.namespace)
        self._hosts.append(host)
        peer = ["peer", "name", "eth0", "netns", host.namespace]
        ip("-n", self._name, "link", "add", host.port, "type", "veth", *peer)
        ip("-n", self._name, "link", "set", host.port, "master", "bridge0", "up")
        ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip("-n", host.namespace, "link", "set", device, "up")
        return host

    def close(self):
        for namespace in (self._name, *(host.namespace for host in self._hosts)):
            ip("netns", "delete", namespace)
