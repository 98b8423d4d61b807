"""Say who waits for whom in a job, and who is at fault.

It examines the job's newest generation on all of its nodes, and exits with 0 whatever it finds.
"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import islice

from ranklink.cli.output import plain, print_json, print_table, printable, wire_text
from ranklink.cli.query import ask
from ranklink.v1.diagnosis_pb2 import RankState
from ranklink.v1.node_pb2 import DiagnoseRequest, DiagnoseResponse

# A longer chain of waits continues in a separate tree.
_DEEPEST = 12
_MAX_GOODBYES = 8


def main(arguments: Namespace) -> int:
    request = DiagnoseRequest(job=wire_text(arguments.job), history=arguments.history)
    diagnosis = ask(arguments.run_dir, request, DiagnoseResponse)
    if arguments.json:
        print_json(plain(diagnosis))
        return 0
    for line in _report(diagnosis):
        print(printable(line))
    if arguments.history:
        print()
        print_table(
            ("RANK", "NUMBER", "OPERATION", "PEER", "TAG", "BYTES", "OUTCOME", "SECONDS AGO"),
            (
                (
                    *(state.rank, done.number, done.operation, "-" if done.peer < 0 else done.peer),
                    *(done.tag, done.nbytes, done.outcome, f"{done.seconds_ago:.2f}"),
                )
                for state in diagnosis.ranks
                for done in state.activity.history
            ),
        )
    return 0


def _report(diagnosis: DiagnoseResponse) -> Iterator[str]:
    generation = f"generation {diagnosis.generation}" if diagnosis.generation else "still forming"
    yield f"job {diagnosis.job!r}: {diagnosis.world_size} ranks, {generation}"
    if diagnosis.silent_nodes:
        yield f"no answer from {', '.join(diagnosis.silent_nodes)}, so this picture is partial"
    if trees := list(_Trees(diagnosis).lines()):
        yield from ("", *trees)
    yield ""
    if diagnosis.cycle:
        yield f"deadlock: {' -> '.join(map(str, (*diagnosis.cycle, diagnosis.cycle[0])))}"
    for culprit in diagnosis.culprits:
        yield f"{culprit.cause}: {culprit.detail}"
    if not diagnosis.culprits:
        yield from islice(
            (state.farewell for state in diagnosis.ranks if state.farewell), _MAX_GOODBYES
        )
        yield "no rank is to blame, and none is held up by another"


class _Trees:
    """Each waiting rank above those that it waits for. A rank's own branches are drawn once."""

    def __init__(self, diagnosis: DiagnoseResponse) -> None:
        self._states = {state.rank: state for state in diagnosis.ranks}
        self._drawn: set[int] = set()
        self._branches: dict[tuple[int, ...], int] = {}

    def lines(self) -> Iterator[str]:
        waiting = [state for state in self._states.values() if state.waiting_for]
        awaited = {peer for state in waiting for peer in state.waiting_for}
        for state in sorted(waiting, key=lambda state: state.rank in awaited):
            if state.rank not in self._drawn:
                yield from self._draw(state, "", "", 0)

    def _draw(self, state: RankState, lead: str, indent: str, depth: int) -> Iterator[str]:
        line, peers = lead + _describe(state), tuple(state.waiting_for)
        if not peers or state.rank in self._drawn or depth == _DEEPEST:
            yield line + (", see its own line" if peers else "")
            return
        self._drawn.add(state.rank)
        if len(peers) > 1 and self._branches.setdefault(peers, state.rank) != state.rank:
            yield f"{line}, for the same ranks as rank {self._branches[peers]}"
            return
        yield line
        for peer in filter(self._states.__contains__, peers):
            branch, below = ("`- ", "   ") if peer == peers[-1] else ("|- ", "|  ")
            yield from self._draw(self._states[peer], indent + branch, indent + below, depth + 1)


def _describe(state: RankState) -> str:
    where = f" ({state.node}, pid {state.pid})" if state.pid else ""
    waits = [wait for wait in state.activity.waits if not wait.HasField("lapsed")]
    if not (waits and (state.waiting_for or state.state == "running")):
        doing = "not calling" if state.state == "running" else state.state.replace("_", " ")
        return f"rank {state.rank}{where}: {doing}"
    wait = waits[0]
    what = f" {wait.collective}" if wait.collective else f" ({wait.detail})" if wait.detail else ""
    return f"rank {state.rank}{where} has waited {wait.seconds:.1f} s in {wait.operation}{what}"
