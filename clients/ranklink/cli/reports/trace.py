"""Record a running job for Perfetto.

It writes Chrome trace JSON, with a track for each rank of every node, and the clocks aligned.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from heapq import heappop, heappush
from pathlib import Path
from typing import Any, TextIO

from ranklink import spans
from ranklink.cli import query
from ranklink.cli.output import counted, print_json, printable, wire_text
from ranklink.errors import InvalidArgument
from ranklink.v1.timeline_pb2 import RankTrace, TraceJobRequest, TraceJobResponse

_MAX_RANKS_NAMED = 16


def main(arguments: Namespace) -> int:
    request = TraceJobRequest(job=wire_text(arguments.job), seconds=arguments.seconds)
    _check_output(arguments.output)
    with closing(query.connect(arguments.run_dir)) as daemon:
        seconds = arguments.seconds + query.REPORT_SECONDS
        trace = query.call(daemon, request, TraceJobResponse, seconds)
    summary = _summary(trace)
    with _writing(arguments.output), arguments.output.open("w") as file:
        _write(trace, summary, file)
    if arguments.json:
        print_json(summary)
        return 0
    what = f"{counted(summary['spans'], 'span')} of {counted(len(trace.ranks), 'rank')}"
    aligned = f"clocks agree within {summary['clock_error_ms']:.2f} ms"
    print(printable(f"wrote {what} to {arguments.output}; {aligned}"))
    if missed := summary["missed"]:
        text = "they came too fast, or the trace was full"
        print(f"missed {counted(missed, 'operation')}: {text}", file=sys.stderr)
    if absent := summary["no_data"]:
        named = ", ".join(map(str, absent[:_MAX_RANKS_NAMED]))
        print(f"no data from {counted(len(absent), 'rank')}: {named}", file=sys.stderr)
    return 0


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        expected = f"a file that can be written ({error.strerror})"
        raise InvalidArgument.of("trace", "--output", str(path), expected) from None


def _check_output(path: Path) -> None:
    """Fails before the recording and not after it, and leaves the path as it was."""
    with _writing(path):
        if path.is_file() or path.is_dir():
            path.open("a").close()
        elif not (path.exists() or path.is_symlink()):
            path.touch(exist_ok=False)
            path.unlink()


def _summary(trace: TraceJobResponse) -> dict[str, Any]:
    nbytes = sum(len(piece) for rank in trace.ranks for piece in rank.spans)
    errors = {rank.node: rank.clock_error for rank in trace.ranks if rank.spans}
    return {
        "job": trace.job,
        "seconds": trace.seconds,
        "spans": nbytes // spans.ENTRY.size,
        "missed": sum(rank.missed for rank in trace.ranks),
        "no_data": [rank.rank for rank in trace.ranks if rank.state == "no_data"],
        "clock_error_ms": 1e3 * sum(sorted(errors.values())[-2:]) if len(errors) > 1 else 0.0,
    }


def _write(trace: TraceJobResponse, summary: dict[str, Any], file: TextIO) -> None:
    file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(summary)}, "traceEvents": [')
    events = (event for rank in trace.ranks for event in _events(rank))
    for number, event in enumerate(events):
        file.write(f"{',' if number else ''}\n{json.dumps(event)}")
    file.write("\n]}\n")


def _events(rank: RankTrace) -> Iterator[dict[str, Any]]:
    state = "" if rank.state == "running" else f": {rank.state.replace('_', ' ')}"
    name = f"rank {rank.rank} ({rank.node}){state}"
    about = {"ph": "M", "pid": rank.rank, "tid": 0}
    yield {**about, "name": "process_name", "args": {"name": name}}
    yield {**about, "name": "process_sort_index", "args": {"sort_index": rank.rank}}
    # A clock's error can put the first spans just before the start, and Perfetto drops those.
    parsed = spans.parse(b"".join(rank.spans), rank.origin)
    for row, span in _in_rows(sorted(span for span in parsed if span.start >= 0)):
        details: dict[str, object] = {"bytes": span.nbytes}
        if span.is_collective:
            details |= {"group": f"{span.context:x}", "number": span.tag}
        else:
            details |= {"peer": span.peer} | ({} if span.is_step else {"tag": span.tag})
        if span.has_failed:
            details["failed"] = True
        yield {
            "name": span.operation,
            "cat": "step" if span.is_step else "collective" if span.is_collective else "transfer",
            "ph": "X",
            "pid": rank.rank,
            "tid": row,
            "ts": round(span.start * 1e6, 3),
            "dur": round((span.end - span.start) * 1e6, 3),
            "args": details,
        }


def _in_rows(ordered: list[spans.Span]) -> Iterator[tuple[int, spans.Span]]:
    """Gives each span the first row that is free, since a row's events may not overlap."""
    free: list[int] = []
    taken: list[tuple[float, int]] = []
    for span in ordered:
        while taken and taken[0][0] <= span.start:
            heappush(free, heappop(taken)[1])
        row = heappop(free) if free else len(taken)
        heappush(taken, (span.end, row))
        yield row, span
