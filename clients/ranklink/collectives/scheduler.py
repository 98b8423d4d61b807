"""From a call and a choice of algorithms to one rank's schedule."""

from itertools import accumulate

from ranklink.collectives import compose, patterns, thresholds
from ranklink.collectives.addressing import Addresser
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout, Tree
from ranklink.collectives.schedule import (
    Area,
    Call,
    Copy,
    Operation,
    Pass,
    Pointer,
    Receive,
    Round,
    Schedule,
    Send,
    Step,
)

_NOWHERE = Pointer(Area.SCRATCH, 0)
# A rank could finish these without noticing that another rank made a different call.
_ONE_WAY = (Operation.ALL_TO_ALL, *(each for each in Operation if each.is_rooted))
_NEEDING_NO_SCRATCH = (Operation.ALL_REDUCE, Operation.BROADCAST, Operation.ALL_GATHER)


def schedule(call: Call, layout: Layout, choice: Choice, rank: int) -> Schedule:
    """No rank finishes until it knows, if only indirectly, that all made the same call."""
    passes, scratch = payload(call, layout, choice, rank)
    if call.operation in _ONE_WAY or (call.count == 0 and call.operation is not Operation.BARRIER):
        passes.append(signals(patterns.BRUCK.gather(layout.size, rank)))
    return Schedule(passes, scratch)


def payload(call: Call, layout: Layout, choice: Choice, rank: int) -> Schedule:
    """The schedule without the final check that all ranks agree."""
    if call.operation is Operation.BARRIER:
        return Schedule([signals(_barrier(choice[layout.top], layout.size, rank))])
    if call.operation is Operation.ALL_TO_ALL:
        return Schedule([_all_to_all(call, layout, choice, rank)])
    passes, scratch = [], 0
    for start, length, repeats in cut_passes(call.count, pass_width(call, layout, choice)):
        addresser = Addresser(call, rank, start, length)
        exchanges = compose.Composer(call, layout, choice, rank, length).exchanges()
        passes.append(Pass(addresser.rounds(exchanges), repeats, length))
        scratch = max(scratch, addresser.scratch)
    return Schedule(passes, scratch)


def cut_passes(total: int, width: int) -> list[tuple[int, int, int]]:
    """The start, length and repeats of the full passes, and then of one for the rest."""
    repeats, rest = divmod(total, width)
    cuts = (0, width, repeats), (repeats * width, rest, 1)
    return [(start, length, times) for start, length, times in cuts if length and times]


def pass_width(call: Call, layout: Layout, choice: Choice) -> int:
    nbytes, blocks = thresholds.MESSAGE, layout.size if call.operation.has_blocks else 1
    if not call.operation.has_blocks:
        tree, algorithms = compose.tree_of(layout, choice)
        nodes: list[Tree] = [tree]
        for algorithm in reversed(algorithms):
            children = [node for node in nodes if not isinstance(node, int)]
            members = max(map(len, children))
            nbytes *= 1 if compose.moves_whole(call, algorithm, members) else members
            nodes = [child for node in children for child in node]
    if call.operation not in _NEEDING_NO_SCRATCH:
        nbytes = min(nbytes, thresholds.SCRATCH // blocks)
    return max(nbytes // call.itemsize, 1)


def _barrier(algorithm: Algorithm, size: int, rank: int) -> list[patterns.Turn]:
    if algorithm is Algorithm.MESH and size > thresholds.BARRIER_FAN:
        return patterns.hubs(size, rank, thresholds.BARRIER_FAN)
    return compose.PATTERNS[algorithm][0].gather(size, rank)


def signals(turns: list[patterns.Turn]) -> Pass:
    """A pass of empty messages."""
    rounds = []
    for turn in turns:
        steps: list[Step] = [Send(peer, _NOWHERE, 0) for peer, _ in turn.sends]
        steps += [Receive(peer, _NOWHERE, 0) for peer, _ in turn.receives]
        if steps:
            rounds.append(Round(steps))
    return Pass(rounds)


def _all_to_all(call: Call, layout: Layout, choice: Choice, rank: int) -> Pass:
    """Every block goes straight to its rank: all at once on a mesh level, and otherwise in turn."""
    outputs = [Pointer(Area.OUTPUT, start) for start in accumulate(call.out_splits, initial=0)]
    inputs = [Pointer(Area.INPUT, start) for start in accumulate(call.in_splits, initial=0)]

    def steps(distances: range, algorithm: Algorithm) -> list[Step]:
        def peers(sign: int) -> list[int]:
            found = ((rank + sign * distance) % layout.size for distance in distances)
            return [each for each in found if choice[layout.level_between(rank, each)] is algorithm]

        return [
            *(Send(peer, inputs[peer], call.in_splits[peer]) for peer in peers(+1)),
            *(Receive(peer, outputs[peer], call.out_splits[peer]) for peer in peers(-1)),
        ]

    at_once = steps(range(1, layout.size), Algorithm.MESH)
    in_turn = (steps(range(d, d + 1), Algorithm.PAIRWISE) for d in range(1, layout.size))
    own = Copy(outputs[rank], inputs[rank], call.in_splits[rank])
    return Pass([Round([*at_once, own]), *map(Round, filter(None, in_turn))])
