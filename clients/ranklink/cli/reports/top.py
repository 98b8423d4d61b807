"""Show each rank's rates and waits, and name stragglers and slow links.

It watches a running job on all of its nodes. On a terminal it repeats until Ctrl-C, and otherwise
it prints one sample.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NoReturn

from ranklink.cli import query
from ranklink.cli.output import brief, counted, plain, print_json, printable, table, wire_text
from ranklink.v1.timeline_pb2 import MeasureJobRequest, MeasureJobResponse, RankFigures

_HEADER = "RANK", "NODE", "STATE", "OPS/S", "OUT MB/S", "IN MB/S", "WAIT", "NO CORE", "LATE MS"
# Lines of the live view that are not ranks, at most.
_MARGIN = 4


def main(arguments: Namespace) -> int:
    request = MeasureJobRequest(job=wire_text(arguments.job), seconds=arguments.seconds)
    with closing(query.connect(arguments.run_dir)) as daemon:

        def measure() -> MeasureJobResponse:
            seconds = arguments.seconds + query.REPORT_SECONDS
            return query.call(daemon, request, MeasureJobResponse, seconds)

        if arguments.json:
            print_json(plain(measure()))
        elif sys.stdout.isatty():
            _show_live(measure)
        else:
            sample = measure()
            print(*_findings(sample), "", *table(_HEADER, map(_row, sample.ranks)), sep="\n")
    return 0


def _show_live(measure: Callable[[], MeasureJobResponse]) -> NoReturn:
    # Importing Rich would slow every other command's start.
    from rich.console import Group
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    with Live(Text("measuring..."), auto_refresh=False) as live:
        live.refresh()
        while True:
            sample = measure()
            findings, named = list(_findings(sample)), {each.rank for each in sample.stragglers}
            ranks = list(sample.ranks)
            if len(ranks) + len(findings) + _MARGIN > live.console.height:
                ranks.sort(key=lambda rank: (rank.rank not in named, -rank.late_ms))
            rows = Table(*_HEADER, box=None, pad_edge=False)
            for rank in ranks[: live.console.height]:
                cells = map(Text, _row(rank))
                rows.add_row(*cells, style="bold red" if rank.rank in named else None)
            live.update(Group(*map(Text, findings), "", rows), refresh=True)


def _findings(sample: MeasureJobResponse) -> Iterator[str]:
    size = counted(len(sample.ranks), "rank")
    yield printable(f"job {sample.job!r}: {size}, over {sample.seconds:g} s")
    for rank in sample.stragglers:
        yield f"straggler: rank {rank.rank} on {brief(rank.node)} is {rank.late_ms:.1f} ms late"
    for link in sample.slow_links:
        yield (
            f"slow link: {brief(link.from_node)} to {brief(link.to_node)} carries "
            f"{link.bytes_per_second / 1e6:.1f} MB/s, for {link.busy_share:.0%} of the time"
        )
    if not any(rank.HasField("late_ms") for rank in sample.ranks):
        yield "too few collectives ended to compare the ranks; try a longer --seconds"
    elif not (sample.stragglers or sample.slow_links):
        yield "no straggler and no slow link"


def _row(rank: RankFigures) -> list[str]:
    def cell(field: str, style: str, unit: float = 1) -> str:
        return format(getattr(rank, field) / unit, style) if rank.HasField(field) else "-"  # type: ignore[arg-type]

    return [
        *(str(rank.rank), brief(rank.node), printable(rank.state.replace("_", " "))),
        cell("operations_per_second", ".1f"),
        cell("bytes_out_per_second", ".1f", 1e6),
        cell("bytes_in_per_second", ".1f", 1e6),
        cell("wait_share", ".0%"),
        cell("cpu_wait_share", ".0%"),
        cell("late_ms", ".1f"),
    ]
