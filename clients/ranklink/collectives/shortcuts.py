"""Schedules with fewer messages, which a group takes once it knows that all its members have them.

As in the full schedules, no rank finishes until it knows that all made the same call, and elements
are reduced in the same order.
"""

from ranklink.collectives import patterns, thresholds
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.schedule import (
    Area,
    Call,
    Copy,
    Divide,
    Operation,
    Pass,
    Pointer,
    Receive,
    Round,
    Schedule,
    Send,
    Step,
    fold,
)
from ranklink.collectives.scheduler import signals

_HUB = 0


def schedule(
    call: Call, layout: Layout, choice: Choice, rank: int, full: Schedule
) -> Schedule | None:
    """None if there is no shortcut for the `full` schedule."""
    operation, size = call.operation, layout.size
    if operation.is_rooted and call.count > 0 and size > 1:
        return Schedule(_rooted(call, size, rank, full.passes[:-1]), full.scratch)
    if layout.top > 0 or size <= thresholds.ONE_SHOT_MEMBERS:
        return None
    if operation is Operation.BARRIER and size <= thresholds.BARRIER_FAN:
        return Schedule([signals(patterns.hubs(size, rank, size))])
    if choice.within_server is Algorithm.MESH and 0 < call.nbytes * size <= thresholds.HUB:
        if operation is Operation.ALL_GATHER:
            return _all_gather(call.count, size, rank)
        if operation is Operation.REDUCE_SCATTER:
            return _reduce_scatter(call.count, size, rank)
    return None


def _rooted(call: Call, size: int, rank: int, payload: list[Pass]) -> list[Pass]:
    """The payload goes one way between the root and the others, and empty messages the other."""
    is_outward = call.operation in (Operation.BROADCAST, Operation.SCATTER)
    inward = _towards(call.root, size, rank)
    check = signals(inward if is_outward else patterns.backwards(inward))
    if size == 2 and [each.repeats for each in payload] == [1]:
        # Neither of two ranks has anything to hear before it sends.
        (first, *rest), (signal,) = payload[0].rounds, check.rounds
        steps = sorted(signal.steps + first.steps, key=lambda step: not isinstance(step, Send))
        return [Pass([Round(steps), *rest])]
    return [check, *payload] if is_outward else [*payload, check]


def _towards(root: int, size: int, rank: int) -> list[patterns.Turn]:
    """Straight to the root or, among many, up a binomial tree, whose channels a group has."""
    place = (rank - root) % size
    if size <= thresholds.BARRIER_FAN:
        parent, children = 0, [*range(1, size)] if place == 0 else []
    else:
        span = place & -place or size
        parent = place - span
        children = [place + d for d in patterns.distances(span) if place + d < size]

    def moves(places: list[int]) -> patterns.Moves:
        return [((root + each) % size, []) for each in places]

    return [patterns.Turn([], moves(children)), patterns.Turn(moves([parent] if place else []), [])]


def _scratch(start: int) -> Pointer:
    return Pointer(Area.SCRATCH, start)


def _all_gather(count: int, size: int, rank: int) -> Schedule:
    """The hub collects the parts, and sends each member the whole."""
    part, whole, others = Pointer(Area.INPUT, 0), size * count, range(1, size)
    # The output may be a list of buffers, which no message can span.
    unpack: list[Step] = [
        Copy(Pointer(Area.OUTPUT, at), _scratch(at), count) for at in range(0, whole, count)
    ]
    if rank == _HUB:
        parts = (Receive(member, _scratch(member * count), count) for member in others)
        rounds = [
            Round([*parts, Copy(_scratch(0), part, count)]),
            Round([*(Send(member, _scratch(0), whole) for member in others), *unpack]),
        ]
    else:
        rounds = [
            Round([Send(_HUB, part, count), Receive(_HUB, _scratch(0), whole)]),
            Round(unpack),
        ]
    return Schedule([Pass(rounds)], whole)


def _reduce_scatter(count: int, size: int, rank: int) -> Schedule:
    """The hub collects every member's whole, and sends each its reduced part."""
    part, whole, others = Pointer(Area.OUTPUT, 0), size * count, range(1, size)
    pack: list[Step] = [
        Copy(_scratch(at), Pointer(Area.INPUT, at), count) for at in range(0, whole, count)
    ]
    if rank != _HUB:
        steps: list[Step] = [Send(_HUB, _scratch(0), whole), Receive(_HUB, part, count)]
        return Schedule([Pass([Round(pack), Round([*steps, Divide(part, count)])])], whole)

    def block(member: int, owner: int) -> Pointer:
        return _scratch(member * whole + owner * count)

    steps = [*(Receive(member, block(member, 0), whole) for member in others), *pack]
    for owner in range(size):
        operands = [block(member, owner) for member in patterns.mesh_order(size, owner)]
        steps += fold(part if owner == _HUB else operands[0], operands, count)
    results = (Send(member, block(member, member), count) for member in others)
    return Schedule([Pass([Round(steps), Round([*results, Divide(part, count)])])], size * whole)
