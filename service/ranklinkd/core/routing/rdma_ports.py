"""Pairs the RDMA ports of two ranks. docs/guides/rdma.md gives the rules."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network
from itertools import zip_longest
from typing import NamedTuple

from ranklinkd.core.records.values import Address, Endpoint, GidSlot, Nic, Path, RdmaAddress, Roster
from ranklinkd.core.routing.selection import MAX_RAILS

MAX_PATHS = 16


class RdmaRoute(NamedTuple):
    paths: tuple[Path, ...] = ()
    """The rails, then the backups."""
    gaps: tuple[str, ...] = ()
    """Why there are not more, or none."""


def addresses(nics: Iterable[Nic], served: Iterable[Address]) -> tuple[RdmaAddress, ...]:
    """The addresses of the active ports, each with its index in the port's GID table."""
    named = {each.host for each in served}
    found: dict[str, RdmaAddress] = {}
    for nic in (nic for nic in nics if nic.is_active):
        # As for TCP, a wildcard does not stand for a link-local address.
        hosts = [h for h in nic.addresses if h in named or not ip_address(h).is_link_local]
        for gid in nic.gids:
            slot, speed = GidSlot(nic.device, nic.port, gid.index), nic.speed or 1
            if gid.type == "roce_v2" and gid.address in hosts:
                found.setdefault(gid.address, RdmaAddress(gid.address, slot, speed))
            elif gid.type == "infiniband" and gid is nic.gids[0]:
                prefix = str(ip_network((gid.text, 64), strict=False))
                for address in hosts or [gid.text]:
                    found.setdefault(address, RdmaAddress(address, slot, speed, prefix))
    return tuple(found.values())


class _Side:
    def __init__(self, roster: Roster, rank: int) -> None:
        site, self.member = roster.site_of(rank), roster.members[rank]
        self.node = site.node
        self.ports = {each.address: each for each in site.rdma}

    def backups(self, address: str) -> tuple[str, ...]:
        found = (each for each in self.member.interfaces if each.endpoint.address == address)
        return next((each.backups for each in found if each.backups), ())

    def usable(self) -> list[RdmaAddress]:
        """One address of each port, less the RoCE ports that the rank's address filter excludes."""
        hosts = self.member.hosts
        by_port: dict[tuple[str, int], RdmaAddress] = {}
        for each in self.ports.values():
            if each.prefix or not hosts or each.address in hosts:
                by_port.setdefault(_port(each), each)
        return list(by_port.values())


def choose(
    roster: Roster, rank: int, peer: int, over: tuple[Path, ...], *, is_named: bool
) -> RdmaRoute:
    """`over` is the paths that TCP would take."""
    sides = mine, theirs = _Side(roster, rank), _Side(roster, peer)
    if bare := dict.fromkeys(side.node for side in sides if not side.ports):
        return RdmaRoute(gaps=tuple(f"node {node} has no active RDMA port" for node in bare))
    is_tabled = any(each.endpoint == over[0].local for each in mine.member.interfaces)
    wanted = [(path.local.address, path.remote.address, path.weight) for path in over]
    if not is_named:
        wanted += [(*pair, 0) for path in over for pair in _backups(mine, theirs, path)]
    paths: dict[tuple[str, str], Path] = {}
    gaps: list[str] = []
    plain: list[str] = []
    for local, remote, weight in wanted:
        a, b = mine.ports.get(local), theirs.ports.get(remote)
        if a and b and bool(a.prefix) == bool(b.prefix):
            share = weight if is_tabled else min(a.speed, b.speed)
            paths.setdefault((local, remote), _path(a, b, share if weight else 0))
        elif a and b:
            gaps.append(f"of {local} and {remote}, one is InfiniBand and the other RoCE")
        else:
            node, address = (theirs.node, remote) if a else (mine.node, local)
            # A pair of plain Ethernet NICs is worth a note only if no RDMA path is found.
            kind = gaps if a or b or is_tabled else plain
            kind.append(f"no active RDMA port of node {node} has the address {address}")
    if not is_named and not (is_tabled and paths):
        for a, b in _by_order(mine, theirs, list(paths)):
            paths[a.address, b.address] = _path(a, b, min(a.speed, b.speed))
        if paths and not gaps and mine.node != theirs.node:
            gaps += _unpaired(mine, theirs, list(paths))
    ordered = sorted(paths.values(), key=lambda path: not path.weight)[:MAX_PATHS]
    return RdmaRoute(tuple(ordered), tuple(dict.fromkeys(gaps if paths else gaps + plain)))


def _backups(mine: _Side, theirs: _Side, path: Path) -> Iterator[tuple[str, str]]:
    """Pairs the backup addresses. The end that has fewer fills up with its primary address."""
    local, remote = path.local.address, path.remote.address
    for a, b in zip_longest(mine.backups(local), theirs.backups(remote)):
        yield a or local, b or remote


def _spare(side: _Side, taken: list[str]) -> list[RdmaAddress]:
    used = {_port(side.ports[address]) for address in taken}
    return [each for each in side.usable() if _port(each) not in used]


def _by_order(
    mine: _Side, theirs: _Side, taken: list[tuple[str, str]]
) -> list[tuple[RdmaAddress, RdmaAddress]]:
    """Ports that reach each other with no IP route: in one InfiniBand subnet, or on one node."""
    if mine.node == theirs.node:
        return [] if taken else [(each, each) for each in mine.usable()[:1]]
    free, pairs = _spare(theirs, [remote for _, remote in taken]), []
    for a in _spare(mine, [local for local, _ in taken]):
        if b := next((each for each in free if a.prefix and each.prefix == a.prefix), None):
            free.remove(b)
            pairs.append((a, b))
    return pairs[: max(MAX_RAILS - len(taken), 0)]


def _unpaired(mine: _Side, theirs: _Side, taken: list[tuple[str, str]]) -> Iterator[str]:
    for side, other, end in ((mine, theirs, 0), (theirs, mine, 1)):
        if len(taken) < MAX_RAILS and (spare := _spare(side, [pair[end] for pair in taken])):
            names = ", ".join(dict.fromkeys(each.nic.device for each in spare))
            yield f"node {other.node} has no RDMA port to match {names} of node {side.node}"


def _port(address: RdmaAddress) -> tuple[str, int]:
    return address.nic.device, address.nic.port


def _path(local: RdmaAddress, remote: RdmaAddress, weight: int) -> Path:
    a, b = (Endpoint(e.address, 0, "rdma", "device", bandwidth=e.speed) for e in (local, remote))
    return Path(a, b, weight)
