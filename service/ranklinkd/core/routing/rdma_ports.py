"""Pairs the RDMA ports of two ranks. docs/guides/rdma.md gives the rules."""

from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network
from itertools import product, zip_longest
from typing import NamedTuple

from ranklinkd.core.records.values import Address, Endpoint, GidSlot, Nic, Path, RdmaAddress, Roster
from ranklinkd.core.routing.rank_nics import RankNics, port_of
from ranklinkd.core.routing.selection import MAX_RAILS

MAX_PATHS = 16
# Every InfiniBand subnet has this prefix until its manager is given another.
_DEFAULT_PREFIX = "fe80::/64"


class RdmaRoute(NamedTuple):
    paths: tuple[Path, ...] = ()
    """The rails, then the backups."""
    gaps: tuple[str, ...] = ()
    """Why there are not more, or none."""
    remarks: tuple[str, ...] = ()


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
                    each = RdmaAddress(address, slot, speed, prefix, nic.manager_lid)
                    found.setdefault(address, each)
    return tuple(found.values())


def choose(
    roster: Roster,
    rank: int,
    peer: int,
    over: tuple[Path, ...],
    *,
    is_named: bool,
    honours_nccl: bool,
) -> RdmaRoute:
    """`over` is the paths that TCP would take."""
    mine, theirs = sides = [RankNics(roster, r, honours_nccl=honours_nccl) for r in (rank, peer)]
    if bare := [side for side in sides if not side.ports]:
        reasons = (
            reason
            for side in bare
            for reason in side.excluded.values() or [f"node {side.node} has no active RDMA port"]
        )
        return RdmaRoute(gaps=tuple(dict.fromkeys(reasons)))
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
        elif excluded := mine.excluded.get(local) or theirs.excluded.get(remote):
            plain.append(excluded)
        else:
            node, address = (theirs.node, remote) if a else (mine.node, local)
            # A pair of plain Ethernet NICs is worth a note only if no RDMA path is found.
            kind = gaps if a or b or is_tabled else plain
            kind.append(f"no active RDMA port of node {node} has the address {address}")
    if not is_named and not (is_tabled and paths):
        for path in _among_spares(mine, theirs, list(paths), is_tabled=is_tabled):
            paths[_ends(path)] = path
        if paths and not gaps and mine.node != theirs.node:
            gaps += _unpaired(mine, theirs, list(paths))
    ordered = list(paths.values()) if is_tabled else _nearest_first(mine, theirs, paths.values())
    ordered.sort(key=lambda path: not path.weight)
    reasons_left = tuple(dict.fromkeys(gaps if paths else gaps + plain))
    return RdmaRoute(tuple(ordered[:MAX_PATHS]), reasons_left, (*mine.remarks, *theirs.remarks))


def _backups(mine: RankNics, theirs: RankNics, path: Path) -> Iterator[tuple[str, str]]:
    """Pairs the backup addresses. The end that has fewer fills up with its primary address."""
    local, remote = path.local.address, path.remote.address
    for a, b in zip_longest(mine.backups(local), theirs.backups(remote)):
        yield a or local, b or remote


def _nearest_first(mine: RankNics, theirs: RankNics, paths: Iterable[Path]) -> list[Path]:
    """The first rail carries all but the large transfers. Speed counts before nearness."""
    ordered = list(paths)
    fastest = max((path.weight for path in ordered), default=0)

    def nearness(path: Path) -> int:
        ends = mine.is_near(path.local.address) + theirs.is_near(path.remote.address)
        return ends if path.weight == fastest else 0

    return sorted(ordered, key=nearness, reverse=True)


def _among_spares(
    mine: RankNics, theirs: RankNics, taken: list[tuple[str, str]], *, is_tabled: bool
) -> list[Path]:
    """Pairs the ports that TCP's paths do not use, the likeliest pairs first."""
    here, there = mine.spare([a for a, _ in taken]), theirs.spare([b for _, b in taken])
    if mine.node == theirs.node:
        loops = [_path(each, each, each.speed) for each in here if each.address in theirs.ports]
        return [] if taken else _nearest_first(mine, theirs, loops)[:1]
    # A rank of an earlier release checks no guess, and would wait for each wrong one to fail.
    may_guess = bool(mine.member.rdma and theirs.member.rdma)

    def may_reach(a: RdmaAddress, b: RdmaAddress) -> bool:
        if a.prefix or b.prefix:
            managers = {a.manager_lid, b.manager_lid} - {0}
            return a.prefix == b.prefix and len(managers) < 2
        # An address that both nodes have leads to neither.
        is_distinct = not (theirs.node_has(a.address) or mine.node_has(b.address))
        may_route = may_guess and (":" in a.address) == (":" in b.address)
        return is_distinct and not is_tabled and (may_route or share_network(a, b))

    def share_network(a: RdmaAddress, b: RdmaAddress) -> bool:
        network = mine.networks.get(a.address)
        return bool(network) and network == theirs.networks.get(b.address)

    def likeness(pair: tuple[RdmaAddress, RdmaAddress]) -> tuple[bool, ...]:
        a, b = pair
        return share_network(a, b), a.speed == b.speed, port_of(a) == port_of(b)

    found: dict[tuple[str, int], Path] = {}
    used = set()
    candidates = (pair for pair in product(here, there) if may_reach(*pair))
    for a, b in sorted(candidates, key=likeness, reverse=True):
        if port_of(a) not in found and port_of(b) not in used:
            is_guess = a.prefix in ("", _DEFAULT_PREFIX) and not share_network(a, b)
            found[port_of(a)] = _path(a, b, min(a.speed, b.speed))._replace(is_guess=is_guess)
            used.add(port_of(b))
    in_order = (found[port] for port in dict.fromkeys(map(port_of, here)) if port in found)
    fastest_first = sorted(in_order, key=lambda path: -path.weight)
    return _nearest_first(mine, theirs, fastest_first)[: max(MAX_RAILS - len(taken), 0)]


def _unpaired(mine: RankNics, theirs: RankNics, taken: list[tuple[str, str]]) -> Iterator[str]:
    for side, other, end in ((mine, theirs, 0), (theirs, mine, 1)):
        if len(taken) < MAX_RAILS and (spare := side.spare([pair[end] for pair in taken])):
            names = ", ".join(dict.fromkeys(each.nic.device for each in spare))
            yield f"node {other.node} has no RDMA port to match {names} of node {side.node}"


def _ends(path: Path) -> tuple[str, str]:
    return path.local.address, path.remote.address


def _path(local: RdmaAddress, remote: RdmaAddress, weight: int) -> Path:
    a, b = (Endpoint(e.address, 0, "rdma", "device", bandwidth=e.speed) for e in (local, remote))
    return Path(a, b, weight)
