"""The ports of the listeners that ranks open for a device's NIC.

A restarted daemon learns of them only as ranks come back. So a rank also claims its ports with the
kernel, and moves down the range if one is taken.
"""

from collections import Counter
from collections.abc import Iterator

from ranklinkd.core.context import Context
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Address, Path, RankListener


class RankPorts:
    def __init__(self, context: Context, listeners: Listeners) -> None:
        self._context = context
        self._listeners = listeners
        self._held: dict[object, set[Address]] = {}
        self._taken: Counter[Address] = Counter()

    def assign(self, holder: object, host: str, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        """Gives the paths a listener, unless no port is free. They share its port on the host.

        A NIC keeps the rank table's port if that is free, and else takes the host's number.
        """
        port = next(self._free_ports(host, paths), None)
        if port is None:
            return paths
        lowest = self._context.config.port_range[0]

        def listener(nic: Address) -> RankListener:
            is_free = nic.port and nic not in self._taken
            return RankListener(host, port, nic.port if is_free else port, lowest)

        paths = tuple(path._replace(listener=listener(path.local.socket_address)) for path in paths)
        self.hold(holder, paths)
        return paths

    def hold(self, holder: object, paths: tuple[Path, ...]) -> None:
        """The holder has the ports of these paths from now on, and no others."""
        for address in self._held.pop(holder, ()):
            self._taken[address] -= 1
            if not self._taken[address]:
                del self._taken[address]
        if addresses := set(_addresses(paths)):
            self._held[holder] = addresses
            self._taken.update(addresses)

    def _free_ports(self, host: str, paths: tuple[Path, ...]) -> Iterator[int]:
        """From the top, since daemons and HCCL take ports near the bottom."""
        low, high = self._context.config.port_range
        hosts = {host, *(path.local.address for path in paths)}
        daemons = {listener.port for listener in self._listeners.report()}
        for port in range(high, low - 1, -1):
            if port not in daemons and not any((each, port) in self._taken for each in hosts):
                yield port


def _addresses(paths: tuple[Path, ...]) -> Iterator[Address]:
    for path in paths:
        if listener := path.listener:
            yield Address(listener.address, listener.port)
            yield Address(path.local.address, listener.nic_port)
