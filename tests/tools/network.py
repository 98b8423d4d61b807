"""Hosts in network namespaces, on a bridge that is in one too. Nothing touches the real network."""

import secrets
import subprocess
from dataclasses import dataclass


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

    def unplug(self):
        ip("-n", self.switch, "link", "set", self.port, "down")

    def plug_in(self):
        ip("-n", self.switch, "link", "set", self.port, "up")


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
