"""Works out where a job's root is: this daemon, or one to dial."""

import asyncio
import socket
from ipaddress import ip_address

from ranklink.errors import Cause, InvalidArgument, Timeout, Unavailable
from ranklinkd.addresses import canonical_ip, parse_daemon
from ranklinkd.core.network.listeners import covers
from ranklinkd.core.records.values import Address, HostAddress
from ranklinkd.edges.network import sockets

# In Kubernetes, rank 0's name resolves only once its pod is up.
_LOOKUP_PAUSE = 0.5
# The limit on the addresses in `root`, each of which is dialled.
_MAX_ADDRESSES = 256


class Roots:
    def __init__(self, node: str, served: tuple[Address, ...], *, has_key: bool) -> None:
        self._node = node
        self._served = served
        self._has_key = has_key

    async def locate(
        self, root: str, timeout: float, machine: tuple[HostAddress, ...]
    ) -> tuple[Address, ...]:
        """The addresses to dial, or none if this daemon is the root."""
        if not root:
            return ()
        node, _, listed = root.rpartition("=")
        if node == self._node:
            return ()
        here = tuple(each.address for each in machine)
        if node:
            if len(texts := listed.split(",")) > _MAX_ADDRESSES:
                expected = f"at most {_MAX_ADDRESSES} addresses"
                raise InvalidArgument.of("join", "root", root, expected)
            offered = map(self._literal, filter(None, texts))
            # Several hosts can have one address, such as a container bridge's.
            addresses = tuple(each for each in offered if not self._is_own(each, True, here))
        else:
            host, port = parse_daemon("join", "root", root)
            if port is None and host in self._own_names():
                return ()
            addresses = tuple(self._address(each, port) for each in await _resolve(host, timeout))
            if any(self._is_own(address, port is not None, here) for address in addresses):
                return ()
        if not self._has_key:
            raise Unavailable(
                f"join: the root {root!r} is not this daemon, which has no cluster key and so "
                "serves one node; run ranklinkd with the same --key-file on every node"
            )
        if not addresses:
            raise Unavailable(
                f"join: the root {root!r} has no address that leads away from this node; "
                "run its ranklinkd with --key-file, and a --listen that other nodes can reach"
            )
        return addresses

    def _literal(self, text: str) -> Address:
        host, port = parse_daemon("join", "root", text)
        if not canonical_ip(host):
            raise InvalidArgument.of("join", "root", text, "only IP addresses after NODE=")
        return self._address(host, port)

    def _address(self, host: str, port: int | None) -> Address:
        return Address(host, port or self._served[0].port)

    def _own_names(self) -> tuple[str, ...]:
        return ("localhost",) if self._has_key else ("localhost", socket.gethostname().lower())

    def _is_own(self, address: Address, port_given: bool, here: tuple[str, ...]) -> bool:
        is_loopback = ip_address(address.host).is_loopback
        if not is_loopback and address.host not in here:
            return False
        if any(
            covers(served, address.host) and (served.port == address.port or not port_given)
            for served in self._served
        ):
            return True
        # Daemons that share a machine are told apart by address. A daemon that has its machine to
        # itself is the root for any of its addresses.
        shares_loopback = any(ip_address(served.host).is_loopback for served in self._served)
        return not port_given and (not self._has_key or (is_loopback and not shares_loopback))


async def _resolve(host: str, timeout: float) -> list[str]:
    reason = "the resolver does not answer"
    try:
        async with asyncio.timeout(timeout):
            while True:
                try:
                    return await sockets.resolve(host)
                except socket.gaierror as error:
                    reason = str(error.strerror)
                    await asyncio.sleep(_LOOKUP_PAUSE)
    except TimeoutError as error:
        message = f"join: the root {host!r} does not resolve ({reason}); check the name"
        raise Timeout(message, cause=Cause.LINK_DOWN, ranks=[0]) from error
