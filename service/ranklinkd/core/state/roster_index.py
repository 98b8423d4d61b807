"""A roster's nodes by name. Whoever makes a large roster indexes it, in steps, for the core."""

import weakref
from typing import NamedTuple

from ranklinkd.core.records.values import Roster, Target
from ranklinkd.core.work import Steps, chunks

_RANKS_PER_STEP = 512


class RosterIndex(NamedTuple):
    targets: dict[str, Target]
    ranks_by_node: dict[str, list[int]]


# Keyed by id(), since hashing a roster would walk all its members.
_indexes: dict[int, RosterIndex] = {}


def index(roster: Roster) -> Steps[RosterIndex]:
    if known := _indexes.get(id(roster)):
        return known
    made, sites, members = RosterIndex({}, {}), roster.sites, roster.members
    for some in chunks(sites):
        for site in some:
            addresses = tuple(each.socket_address for each in site.endpoints)
            made.targets[site.node] = Target(addresses, site.node)
            made.ranks_by_node[site.node] = []
        yield
    for ranks in chunks(range(len(members)), _RANKS_PER_STEP):
        for rank in ranks:
            made.ranks_by_node[sites[members[rank].site].node].append(rank)
        yield
    if _indexes.setdefault(id(roster), made) is made:
        weakref.finalize(roster, _indexes.pop, id(roster))
    return made
