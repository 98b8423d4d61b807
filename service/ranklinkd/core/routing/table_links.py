"""The table links between two ranks, worked out for one pair at a time and never stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ranklinkd.core.records.values import Endpoint, Engine, Interface, Member

# Host engines drive IP addresses. Ascend's drive device NICs, and these two only its UnifiedBus,
# whose endpoints have the protocol "ub" and an EID for an address.
_HOST_ENGINES = (Engine.CPU, Engine.CPU_TS, Engine.CUDA)
_BUS_ENGINES = (Engine.AIV, Engine.CCU)


@dataclass(frozen=True, slots=True)
class RankAddresses:
    node: str
    interfaces: tuple[Interface, ...]
    """From the rank table."""
    hosts: tuple[Interface, ...]
    """Its node's own addresses, led by the one that routes to the job's root."""


@dataclass(frozen=True, slots=True)
class TableLink:
    local: Interface
    remote: Interface
    obstacle: str = ""
    """Why it cannot be used."""

    @property
    def layer(self) -> int:
        return self.local.layer

    @property
    def die(self) -> int:
        return self.local.endpoint.die

    @property
    def bandwidth(self) -> int:
        return min(self.local.endpoint.bandwidth, self.remote.endpoint.bandwidth)

    def reversed(self) -> Self:
        return replace(self, local=self.remote, remote=self.local)


def links(
    mine: Iterable[Interface], theirs: Iterable[Interface], engine: Engine
) -> list[TableLink]:
    """From the outermost layer in, and the widest first. An interface is in one link at most."""
    free: dict[object, list[Interface]] = defaultdict(list)
    for interface in theirs:
        free[_switch(interface)].append(interface)
    found = []
    for local in mine:
        if partners := free.get(_switch(local)):
            remote = partners.pop(0)
            found.append(
                TableLink(local, remote, _obstacle(local, engine) or _obstacle(remote, engine))
            )
    return sorted(found, key=lambda link: (-link.layer, -link.bandwidth))


def outermost(candidates: list[TableLink]) -> list[TableLink]:
    """The usable links of the first layer that has any."""
    usable = [link for link in candidates if not link.obstacle]
    return [link for link in usable if link.layer == usable[0].layer]


def _switch(interface: Interface) -> tuple[object, ...]:
    endpoint = interface.endpoint
    return interface.layer, interface.network, interface.plane, endpoint.protocol, endpoint.is_ipv6


def _link_traits(interface: Interface) -> tuple[object, ...]:
    """Everything about an interface that decides which links it has. Its address does not."""
    return _switch(interface), interface.endpoint.location, interface.is_absent


def representatives(members: Iterable[Member]) -> list[int]:
    """A sample of a job's ranks: for each set of link traits, two ranks on different nodes."""
    kinds: dict[object, dict[int, int]] = defaultdict(dict)
    for rank, member in enumerate(members):
        if len(kind := kinds[tuple(map(_link_traits, member.interfaces))]) < 2:
            kind.setdefault(member.site, rank)
    return [rank for kind in kinds.values() for rank in kind.values()]


def _obstacle(interface: Interface, engine: Engine) -> str:
    endpoint = interface.endpoint
    if not _drives(engine, endpoint):
        kind = "an EID" if endpoint.protocol == "ub" else f"a {endpoint.location} NIC"
        return f"the {engine} engine cannot drive {endpoint.address}, which is {kind}"
    if interface.is_absent:
        return f"the {endpoint.location} address {endpoint.address} is not on its node"
    return ""


def _drives(engine: Engine, endpoint: Endpoint) -> bool:
    if engine in _HOST_ENGINES:
        return endpoint.protocol != "ub"
    return endpoint.location == "device" and (
        endpoint.protocol == "ub" or engine not in _BUS_ENGINES
    )


class RankLayout:
    """The ranks of a rank table, or of a running job."""

    def __init__(
        self,
        size: int,
        addresses_of: Callable[[int], RankAddresses],
        sample: Callable[[], Iterable[int]],
    ) -> None:
        """`sample` returns ranks that represent all, so that a large job is not scanned."""
        self.size = size
        self.addresses_of = addresses_of
        self._sample = sample
        self._has_two_dies: dict[tuple[int, Engine], bool] = {}

    def has_two_dies(self, rank: int, engine: Engine) -> bool:
        """Whether a rank has links on two dies to every rank of another node."""
        if (rank, engine) not in self._has_two_dies:
            mine = self.addresses_of(rank)
            self._has_two_dies[rank, engine] = all(
                len({k.die for k in outermost(links(mine.interfaces, peer.interfaces, engine))}) > 1
                for peer in self._samples
                if peer.node != mine.node
            )
        return self._has_two_dies[rank, engine]

    @cached_property
    def _samples(self) -> list[RankAddresses]:
        """Ranks that differ only in their addresses have the same links, so a few represent all.

        Each kind has two, on different nodes, so that one is a peer of any rank.
        """
        ranks = list(map(self.addresses_of, self._sample()))
        first_node: dict[tuple[int, str], str] = {}
        between_nodes = {
            (each.layer, each.network)
            for rank in ranks
            for each in rank.interfaces
            if first_node.setdefault((each.layer, each.network), rank.node) != rank.node
        }
        kinds: dict[object, dict[str, RankAddresses]] = defaultdict(dict)
        for rank in ranks:
            kind = tuple(
                _link_traits(each)
                for each in rank.interfaces
                if (each.layer, each.network) in between_nodes
            )
            if len(kinds[kind]) < 2:
                kinds[kind].setdefault(rank.node, rank)
        return [rank for by_node in kinds.values() for rank in by_node.values()]
