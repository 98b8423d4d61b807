"""Show how a collective would run, and why.

For each level, it gives the algorithm, its steps and the bytes that one rank sends. It follows
RANKLINK_ALGO and HCCL_ALGO, and needs a daemon only to read a rank table.
"""

from argparse import Namespace
from collections import Counter

from ranklink._base import checks
from ranklink._config import options, table_files
from ranklink.cli.output import counted, print_json, print_table
from ranklink.cli.query import ask_about_table
from ranklink.cli.sizes import shown
from ranklink.collectives import compose, preferences, scheduler, selection
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.schedule import Call, Operation, Schedule, Send
from ranklink.errors import InvalidArgument
from ranklink.rules import Decision
from ranklink.v1.topology_pb2 import DescribeTableRequest, DescribeTableResponse

_MAX_RANKS = 65_536
# AHC cuts every block for every server, so its scheduling time grows with the ranks squared.
_MAX_IN_AHC = 2048
_MAX_BYTES = (1 << 48) - 1
_LEVELS = ("within a server", "across servers", "across pods")


def operation(text: str) -> Operation:
    """Also takes HCCL's spelling, such as AllReduce."""
    word = text.strip().lower().replace("_", "").replace("-", "")
    return Operation(next((each for each in Operation if each.replace("_", "") == word), text))


def main(arguments: Namespace) -> int:
    layout = _from_table(arguments) if arguments.rank_table else _from_numbers(arguments)
    call = _call(arguments, layout.size)
    rank = checks.integer("explain", "--rank", arguments.rank, 0, layout.size - 1)
    preference = options.preferred_algorithms().get(call.operation, preferences.Preference())
    if arguments.algorithm is not None:
        preference = preferences.from_argument(call.operation, arguments.algorithm)
    choice, decisions = selection.select(call, layout, preference)
    if Algorithm.AHC in choice and call.operation.has_blocks:
        checks.integer("explain", "with ahc, the number of ranks", layout.size, 1, _MAX_IN_AHC)
    decisions = {n: _imposed(call, layout, choice, n) or own for n, own in decisions.items()}
    schedule = scheduler.payload(call, layout, choice, rank)
    steps, sent = _totals(schedule, layout, rank)
    levels = [
        {
            "level": number,
            "members": layout.widths[number],
            "algorithm": decision.answer.upper(),
            "steps": steps[number],
            "bytes": sent[number] * call.itemsize,
            "rule": decision.rule,
            "reason": decision.reason,
        }
        for number, decision in decisions.items()
    ]
    passes, scratch = sum(p.repeats for p in schedule.passes), schedule.scratch * call.itemsize
    if arguments.json:
        report = {"operation": call.operation, "ranks": layout.size, "choice": str(choice)}
        print_json(report | {"passes": passes, "scratch_bytes": scratch, "levels": levels})
        return 0
    servers, pods = counted(len(layout.servers), "server"), counted(len(layout.pods), "pod")
    print(f"{call.operation} on {counted(layout.size, 'rank')}, {servers}, {pods}: {choice}\n")
    print_table(
        ("LEVEL", "MEMBERS", "ALGORITHM", "STEPS", "SENT", "REASON"),
        (
            (
                *(_LEVELS[number], layout.widths[number], decision.answer.upper(), steps[number]),
                *(shown(sent[number] * call.itemsize), f"{decision.rule}: {decision.reason}"),
            )
            for number, decision in decisions.items()
        ),
    )
    repeats = "once" if passes == 1 else f"{passes} times, on a chunk each time"
    print(f"\nRank {rank} takes these steps {repeats}, with {shown(scratch)} of scratch memory.")
    return 0


def _imposed(call: Call, layout: Layout, choice: Choice, level: int) -> Decision[Algorithm] | None:
    """The algorithm that replaces a level's own, if another level's algorithm requires one."""
    algorithm, reason = choice[level], ""
    if call.operation is Operation.BARRIER:
        algorithm, reason = choice[layout.top], "a barrier has no levels, and follows the outermost"
    elif choice.is_ahc:
        algorithm = Algorithm.AHC if Algorithm.AHC in choice else Algorithm.AHC_BROKE
        reason = f"{algorithm.upper()} takes over every level"
    elif Algorithm.PIPELINE in compose.tree_of(layout, choice)[1][level + 1 : level + 2]:
        algorithm, reason = Algorithm.MESH, "a pipeline passes its parts on by a mesh"
    return None if algorithm is choice[level] else Decision(algorithm, "imposed", reason)


def _call(arguments: Namespace, size: int) -> Call:
    if arguments.operation is Operation.BARRIER:
        return Call(Operation.BARRIER)
    if arguments.bytes is None:
        raise InvalidArgument(f"explain: {arguments.operation} needs a size, such as --bytes 64M")
    nbytes = checks.integer("explain", "--bytes", arguments.bytes, 1, _MAX_BYTES)
    # Slices end on whole elements, so assume float32 if the size allows it.
    itemsize = 1 if nbytes % 4 else 4
    count = nbytes // itemsize
    if arguments.operation is Operation.ALL_TO_ALL:
        splits = (count,) * size
        return Call(Operation.ALL_TO_ALL, count * size, itemsize, 0, splits, splits)
    return Call(arguments.operation, count, itemsize)


def _from_numbers(arguments: Namespace) -> Layout:
    ranks = checks.integer("explain", "--ranks", arguments.ranks, 1, _MAX_RANKS)
    servers = checks.integer("explain", "--servers", arguments.servers, 1, ranks)
    pods = checks.integer("explain", "--pods", arguments.pods, 1, servers)
    positions = (rank * servers // ranks for rank in range(ranks))
    return Layout((server * pods // servers, server) for server in positions)


def _from_table(arguments: Namespace) -> Layout:
    if (arguments.servers, arguments.pods) != (1, 1):
        raise InvalidArgument("explain: a rank table has its own servers and pods; use --ranks")
    request = DescribeTableRequest(
        rank_table=table_files.read("explain", "--rank-table", arguments.rank_table),
        topology=table_files.read_topology("explain"),
    )
    found = ask_about_table(arguments.rank_table, arguments.run_dir, request, DescribeTableResponse)
    checks.integer("explain", "the table's number of ranks", found.world_size, 1, _MAX_RANKS)
    pod_of = {server: pod.id for pod in found.pods for server in pod.servers}
    server_of = {rank: number for number, each in enumerate(found.servers) for rank in each.ranks}
    return Layout((pod_of.get(server), server) for _, server in sorted(server_of.items()))


def _totals(schedule: Schedule, layout: Layout, rank: int) -> tuple[Counter[int], Counter[int]]:
    """By level: the rounds of the first pass that the rank is in, and all that it sends."""
    steps: Counter[int] = Counter()
    sent: Counter[int] = Counter()
    for number, (rounds, repeats, _) in enumerate(schedule.passes):
        for each in rounds:
            if number == 0:
                steps.update({layout.level_between(rank, peer) for peer in each.peers})
            for step in each.steps:
                if isinstance(step, Send):
                    sent[layout.level_between(rank, step.peer)] += step.length * repeats
    return steps, sent
