"""The rules that choose two ranks' table links. docs/guides/rank-tables.md lists them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ranklink.errors import InvalidArgument, Unavailable
from ranklink.rules import Match, Registry
from ranklinkd.core.records.values import Engine
from ranklinkd.core.routing.table_links import (
    RankAddresses,
    RankLayout,
    TableLink,
    links,
    outermost,
)

MAX_RAILS = 8
OPERATIONS = ("create_channel", "send", "recv")


@dataclass(frozen=True, slots=True)
class Selection:
    links: tuple[TableLink, ...]
    """In order of use. Shared memory needs none."""
    candidates: tuple[TableLink, ...]
    """All that the rank table offers the pair, usable or not."""
    rule: str
    reason: str
    downgrade: str
    """Why a better link of the rank table cannot be used, if there is one."""
    routed: TableLink | None
    """Between the nodes' own addresses, chosen or not."""

    @property
    def transport(self) -> str:
        """What a rank table alone implies, since it does not say which NICs have RDMA."""
        return "tcp" if self.links else "shm"


@dataclass(frozen=True)
class _Pair:
    """Always seen from the lower rank, so that both ends reach the same choice."""

    layout: RankLayout
    lower: int
    higher: int
    engine: Engine
    may_share_memory: bool

    @cached_property
    def ends(self) -> tuple[RankAddresses, RankAddresses]:
        return self.layout.addresses_of(self.lower), self.layout.addresses_of(self.higher)

    @cached_property
    def candidates(self) -> list[TableLink]:
        return links(self.ends[0].interfaces, self.ends[1].interfaces, self.engine)

    @property
    def is_local(self) -> bool:
        return self.ends[0].node == self.ends[1].node

    @property
    def may_use_hosts(self) -> bool:
        """If a table gives two ranks no common network, host addresses must not join them."""
        has_no_table = not all(end.interfaces for end in self.ends)
        return has_no_table or self.is_local or bool(self.candidates)

    @cached_property
    def routed(self) -> TableLink | None:
        """The first two host addresses of one family."""
        pairs = (TableLink(a, b) for a in self.ends[0].hosts for b in self.ends[1].hosts)
        return next(
            (k for k in pairs if k.local.endpoint.is_ipv6 == k.remote.endpoint.is_ipv6), None
        )


_rules = Registry[_Pair, list[TableLink]]()


@_rules.rule(10, *OPERATIONS)
def _same_node(pair: _Pair) -> Match[list[TableLink]]:
    if pair.is_local and pair.may_share_memory:
        return [], f"both ranks are on {pair.ends[0].node}, so they share memory"
    return None


@_rules.rule(20, *OPERATIONS)
def _two_dies(pair: _Pair) -> Match[list[TableLink]]:
    by_die = _by_die(outermost(pair.candidates))
    if len(by_die) < 2:
        return None
    chosen = [link for die in by_die for link in die]
    for rank, end in ((pair.lower, 0), (pair.higher, 1)):
        spans_dies = len({_dies(link)[end] for link in chosen}) > 1
        if spans_dies and not pair.layout.has_two_dies(rank, pair.engine):
            return None
    return chosen, f"{_layer(chosen)}, and every peer has a link on both dies; the wider die leads"


@_rules.rule(30, *OPERATIONS)
def _widest_die(pair: _Pair) -> Match[list[TableLink]]:
    if not (by_die := _by_die(outermost(pair.candidates))):
        return None
    why = "some peer lacks a link on one die, so only the wider is used"
    return by_die[0], f"{_layer(by_die[0])}; {why if by_die[1:] else 'its widest link leads'}"


@_rules.rule(40, *OPERATIONS)
def _host_subnets(pair: _Pair) -> Match[list[TableLink]]:
    if pair.is_local or not pair.may_use_hosts or not (routed := pair.routed):
        return None
    # An address that both nodes have, such as a container bridge's, leads to neither.
    seen = Counter(host.endpoint.address for end in pair.ends for host in end.hosts)
    mine, theirs = (
        [h for h in end.hosts if h.network and h != taken and seen[h.endpoint.address] == 1]
        for end, taken in zip(pair.ends, (routed.local, routed.remote), strict=True)
    )
    if not (others := links(mine, theirs, Engine.CPU)):
        return None
    return [routed, *others], "the nodes have NICs on several common subnets; the routed one leads"


@_rules.rule(50, *OPERATIONS)
def _host_route(pair: _Pair) -> Match[list[TableLink]]:
    if pair.may_use_hosts and pair.routed:
        return [pair.routed], "the nodes' host addresses"
    return None


def _by_die(usable: list[TableLink]) -> list[list[TableLink]]:
    """Grouped by the dies at both ends, the wider group first."""
    dies = [[k for k in usable if _dies(k) == each] for each in sorted(set(map(_dies, usable)))]
    return sorted(dies, key=lambda die: -sum(link.bandwidth for link in die))


def _dies(link: TableLink) -> tuple[int, int]:
    return link.local.endpoint.die, link.remote.endpoint.die


def _layer(chosen: list[TableLink]) -> str:
    return f"layer {chosen[0].layer} is the outermost with a link that can be driven"


def select(
    layout: RankLayout,
    operation: str,
    rank: int,
    peer: int,
    engine: Engine,
    *,
    may_share_memory: bool = True,
) -> Selection:
    """As `rank` sees it. Raises InvalidArgument, or Unavailable if the two have no link."""
    if operation not in OPERATIONS:
        raise InvalidArgument.of("plan", "operation", operation, f"one of {', '.join(OPERATIONS)}")
    for parameter, value in (("rank", rank), ("peer", peer)):
        if not 0 <= value < layout.size:
            expected = f"a rank from 0 to {layout.size - 1}"
            raise InvalidArgument.of(operation, parameter, value, expected)
    if peer == rank:
        raise InvalidArgument.of(operation, "peer", peer, "a rank other than the caller's own")
    pair = _Pair(layout, min(rank, peer), max(rank, peer), engine, may_share_memory)
    decision = _rules.decide(operation, pair)
    if decision is None:
        message = (
            f"{operation}: ranks {pair.lower} and {pair.higher} have no link: {_why_not(pair)}"
        )
        raise Unavailable(message, ranks=[rank, peer])
    chosen, candidates = decision.answer[:MAX_RAILS], pair.candidates
    downgrade = _downgrade(candidates) if chosen else ""
    if rank > peer:
        chosen, candidates = ([link.reversed() for link in each] for each in (chosen, candidates))
    routed = pair.routed.reversed() if pair.routed and rank > peer else pair.routed
    why = decision.rule, decision.reason
    return Selection(tuple(chosen), tuple(candidates), *why, downgrade, routed)


def _downgrade(candidates: list[TableLink]) -> str:
    if not (usable := outermost(candidates)):
        return f"falls back to the host address: {candidates[0].obstacle}" if candidates else ""
    for link in candidates:
        if link.layer >= usable[0].layer and (link.local.is_absent or link.remote.is_absent):
            return f"leaves out a link of layer {link.layer}: {link.obstacle}"
    return ""


def _why_not(pair: _Pair) -> str:
    if not pair.may_use_hosts:
        return (
            "they share no net instance and plane, with one kind of address and equally many "
            "ports; give them one in the rank table"
        )
    obstacle = f"{pair.candidates[0].obstacle}, and " if pair.candidates else ""
    if not all(end.hosts for end in pair.ends):
        return f"{obstacle}the rank table gives no host address for both"
    mine, theirs = (", ".join(h.endpoint.address for h in end.hosts) for end in pair.ends)
    return (
        f"{obstacle}their nodes ({mine}; {theirs}) have no address family in common; "
        "give both daemons a --listen address of one family"
    )
