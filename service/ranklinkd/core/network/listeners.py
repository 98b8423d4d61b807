"""This node's endpoints, and the listeners that serve them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from ipaddress import ip_address

from ranklink.errors import Error, InvalidArgument
from ranklinkd.core.context import Context
from ranklinkd.core.records.effects import CloseListener, OpenListener
from ranklinkd.core.records.events import ListenerOpened
from ranklinkd.core.records.reports import ListenerStatus
from ranklinkd.core.records.values import Address, Endpoint, HostAddress, RdmaAddress, Site, Subnet

OnOpened = Callable[[Error | None], None]


@dataclass(slots=True)
class _Listener:
    on_demand: bool
    is_open: bool
    holders: dict[object, int | None] = field(default_factory=dict)
    """Each holder, with its user."""
    waiting: list[tuple[object, OnOpened]] = field(default_factory=list)


def covers(served: Address, host: str) -> bool:
    """Whether a listener accepts connections to `host`, if that is an address of this machine."""
    return served.host in (host, "::" if ":" in host else "0.0.0.0")


def is_implied(host: str, *, with_loopback: bool) -> bool:
    """Whether a wildcard listener offers this address. Never if it is link-local."""
    address = ip_address(host)
    return not address.is_link_local and (with_loopback or not address.is_loopback)


class Listeners:
    """Listeners are shared, and one that was opened on demand closes with its last holder."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._served = context.config.served
        self._listeners = {
            address: _Listener(on_demand=False, is_open=True) for address in self._served
        }
        self._machine: dict[str, HostAddress] = {}
        self.rdma: tuple[RdmaAddress, ...] = ()

    def refresh(self, machine: Iterable[HostAddress]) -> None:
        self._machine = {each.address: each for each in machine}

    def addresses(self) -> list[str]:
        """All this machine's addresses, whether the daemon listens on them or not."""
        hosts = dict.fromkeys((*self._machine, *(served.host for served in self._served)))
        return [host for host in hosts if not ip_address(host).is_unspecified]

    def serves(self, host: str) -> bool:
        return any(covers(served, host) for served in self._served)

    def subnet(self, host: str) -> Subnet:
        if known := self._machine.get(host):
            return known.subnet
        # The loopback interface accepts all of 127.0.0.0/8, but lists only one address.
        return Subnet("lo" if ip_address(host).is_loopback else "")

    def offered(self) -> tuple[Endpoint, ...]:
        """The endpoints that any other node may be told of."""
        return self._endpoints((), with_loopback=False)

    def site(self, *via: str) -> Site:
        """This node's endpoints, with `via` first: the addresses that other nodes reach it at.

        With no `via`, the job is on this node alone. Otherwise a wildcard listener does not offer
        loopback, since on another node that address is the other node.
        """
        found = self._endpoints(via, with_loopback=not via)
        found = tuple(sorted(found, key=lambda endpoint: endpoint.address not in via))
        subnets = tuple(self.subnet(each.address) for each in found)
        return Site(self._context.node, found, subnets, rdma=self.rdma)

    def _endpoints(self, via: tuple[str, ...], *, with_loopback: bool) -> tuple[Endpoint, ...]:
        speeds = {host: each.speed for host, each in self._machine.items() if self.serves(host)}
        # A NIC that does not tell its speed counts as equal to the fastest.
        fastest = max(speeds.values(), default=0) or 1
        return tuple(
            Endpoint(host, served.port, bandwidth=speeds.get(host) or fastest)
            for served in self._served
            for host in dict.fromkeys((*via, *self.addresses()))
            if covers(served, host)
            if host in (*via, served.host) or is_implied(host, with_loopback=with_loopback)
        )

    def check_port(self, operation: str, parameter: str, endpoint: Endpoint) -> None:
        low, high = self._context.config.port_range
        if not low <= endpoint.port <= high:
            raise InvalidArgument.of(
                operation,
                parameter,
                str(endpoint.socket_address),
                f"the daemon's own port, or one in its port_range of {low}-{high}",
            )

    def _listening_address(self, address: Address) -> Address:
        if address in self._served:
            return address
        for served in self._served:
            if served.port == address.port and covers(served, address.host):
                return served
        low, high = self._context.config.port_range
        hosts = [served for served in self._served if covers(served, address.host)]
        if hosts and low <= address.port <= high:
            return address
        # A job from before a restart may name a port that only the previous daemon had.
        return (hosts or self._served)[0]

    def reachable_at(self, address: Address) -> Address:
        """Where to connect to one of this node's own endpoints."""
        return Address(address.host, self._listening_address(address).port)

    def hold(self, address: Address, holder: object, user: int | None, on_opened: OnOpened) -> None:
        """Calls `on_opened` once the listener is open or has failed, unless released first."""
        address = self._listening_address(address)
        listener = self._listeners.get(address)
        if listener is None:
            listener = self._listeners[address] = _Listener(on_demand=True, is_open=False)
            self._context.emit(OpenListener(address))
        listener.holders[holder] = user
        if listener.is_open:
            on_opened(None)
        else:
            listener.waiting.append((holder, on_opened))

    def release(self, address: Address, holder: object) -> None:
        address = self._listening_address(address)
        if listener := self._listeners.get(address):
            listener.holders.pop(holder, None)
            self._close_if_unused(address, listener)

    def holders(self, address: Address) -> int:
        listener = self._listeners.get(self._listening_address(address))
        return len(listener.holders) if listener else 0

    def is_on_demand(self, address: Address) -> bool:
        return self._listening_address(address) not in self._served

    def held_by(self, user: int | None) -> set[Address]:
        return {
            address
            for address, listener in self._listeners.items()
            if listener.on_demand and user in listener.holders.values()
        }

    def on_opened(self, event: ListenerOpened) -> None:
        listener = self._listeners[event.address]
        waiting, listener.waiting = listener.waiting, []
        if event.error:
            del self._listeners[event.address]
        else:
            listener.is_open = True
            self._close_if_unused(event.address, listener)
        for holder, on_opened in waiting:
            if holder in listener.holders:
                on_opened(event.error)

    def _close_if_unused(self, address: Address, listener: _Listener) -> None:
        if listener.on_demand and listener.is_open and not listener.holders:
            del self._listeners[address]
            self._context.emit(CloseListener(address))

    def report(self) -> tuple[ListenerStatus, ...]:
        return tuple(
            ListenerStatus(*address, listener.on_demand, len(listener.holders))
            for address, listener in self._listeners.items()
            if listener.is_open
        )
