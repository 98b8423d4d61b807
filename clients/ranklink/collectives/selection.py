"""The rules that choose an algorithm for each level. docs/guides/collectives.md lists them."""

from typing import NamedTuple

from ranklink.collectives import compose, thresholds
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.preferences import Preference
from ranklink.collectives.schedule import Call, Operation
from ranklink.rules import Decision, Match, Registry

_MAX_IN_MESH = 16
_MAX_IN_RING = 3


class _Level(NamedTuple):
    call: Call
    number: int
    members: int
    ranks: int
    preferred: Algorithm
    source: str


class Selection(NamedTuple):
    choice: Choice
    decisions: dict[int, Decision[Algorithm]]
    """For each level that has work to do."""


_rules = Registry[_Level, Algorithm]()
_WITH_SLICES = [op for op in Operation if op not in (Operation.BARRIER, Operation.ALL_TO_ALL)]


@_rules.rule(10, *Operation)
def _asked_for(level: _Level) -> Match[Algorithm]:
    if level.preferred.serves(level.call.operation):
        return level.preferred, f"{level.source} asks for it"
    return None


@_rules.rule(20, Operation.BARRIER)
def _hubs(level: _Level) -> Match[Algorithm]:
    if level.ranks > thresholds.BARRIER_FAN:
        return Algorithm.MESH, "a tree of hubs needs only one channel for each rank"
    return None


@_rules.rule(30, Operation.BARRIER)
def _dissemination(level: _Level) -> Match[Algorithm]:
    return Algorithm.NB, "it takes only log2(ranks) steps"


@_rules.rule(20, Operation.ALL_REDUCE)
def _one_shot(level: _Level) -> Match[Algorithm]:
    if compose.is_one_shot(level.call, Algorithm.MESH, level.members):
        return Algorithm.MESH, "so few ranks can swap so little in one step"
    return None


@_rules.rule(30, *_WITH_SLICES, Operation.ALL_TO_ALL)
def _shared_memory(level: _Level) -> Match[Algorithm]:
    if level.number == 0 and level.members <= _MAX_IN_MESH:
        return Algorithm.MESH, "the ranks of a server all reach each other at once"
    return None


@_rules.rule(40, Operation.ALL_REDUCE)
def _tree(level: _Level) -> Match[Algorithm]:
    if level.members > 2 and level.call.nbytes <= thresholds.TREE_ALL_REDUCE:
        return Algorithm.NHR, "a small buffer goes up and down a tree in the fewest messages"
    return None


@_rules.rule(50, Operation.ALL_TO_ALL)
def _in_turn(level: _Level) -> Match[Algorithm]:
    return Algorithm.PAIRWISE, "one sender at a time keeps a receiver's NIC from being swamped"


@_rules.rule(50, *_WITH_SLICES)
def _few(level: _Level) -> Match[Algorithm]:
    if level.members <= _MAX_IN_RING:
        return Algorithm.RING, f"up to {_MAX_IN_RING} members, nothing takes fewer steps"
    return None


@_rules.rule(60, *_WITH_SLICES)
def _many(level: _Level) -> Match[Algorithm]:
    return Algorithm.NHR, "it moves as few bytes as a ring, in log2(members) steps"


def select(call: Call, layout: Layout, preference: Preference) -> Selection:
    """Raises InvalidArgument if a strict preference does not suit the operation."""
    preferred = preference.resolve(call.operation, layout)
    decisions = {}
    for number, members in enumerate(layout.widths):
        if members > 1 or number == layout.top:
            level = _Level(call, number, members, layout.size, preferred[number], preference.source)
            decision = _rules.decide(call.operation, level)
            assert decision, "each operation has a rule that always matches"
            decisions[number] = decision
    chosen = (decisions[n].answer if n in decisions else Algorithm.NA for n in range(3))
    return Selection(Choice(*chosen), decisions)
