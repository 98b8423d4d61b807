"""Show this node's jobs, ranks, listeners and links.

Root and the daemon's user see every job. Other users see their own, and the totals.
"""

from argparse import Namespace
from collections.abc import Iterator

from ranklink._daemon import run_dirs
from ranklink.cli.output import brief, counted, duration, printable, table, users
from ranklink.cli.query import REPORT_SECONDS, ask
from ranklink.cli.reports import nodes, watch
from ranklink.cli.reports.health import problems
from ranklink.endpoint import Endpoint
from ranklink.v1.node_pb2 import (
    GetStatusRequest,
    GetStatusResponse,
    JobStatus,
    LinkStatus,
    RankStatus,
)

_HEADER = ("JOB", "OWNER", "GENERATION", "NODES", "RANK", "PID", "STATE", "AGE", "CHANNELS")
_MAX_LINKS_NAMED = 6


def main(arguments: Namespace) -> int:
    if arguments.peer:
        return watch.show(arguments, nodes.report, nodes.lines)
    return watch.show(arguments, _status, _lines)


def _status(arguments: Namespace) -> GetStatusResponse:
    return ask(arguments.run_dir, GetStatusRequest(), GetStatusResponse)


def _lines(arguments: Namespace) -> list[str]:
    status = _status(arguments)
    summary = _summary(status, problems(run_dirs.find(arguments.run_dir), REPORT_SECONDS))
    lines = [printable(f"{label:<10} {text}") for label, text in summary]
    if rows := [_row(job, rank) for job in status.jobs for rank in job.ranks]:
        lines += ["", *table(_HEADER, rows)]
    if notes := [printable(note) for job in status.jobs for note in _notes(job)]:
        lines += ["", *notes]
    return lines


def _summary(status: GetStatusResponse, faults: list[str]) -> Iterator[tuple[str, str]]:
    daemon = f"ranklinkd {status.version}, pid {status.pid}, up {duration(status.uptime)}"
    yield "node", f"{status.node} ({daemon})"
    yield "health", f"NOT SERVING: {'; '.join(faults)}" if faults else "serving"
    listeners = (str(Endpoint(address=at.address, port=at.port)) for at in status.listeners)
    yield "listening", ", ".join(listeners)
    if status.encrypt:
        yield "encrypt", "every link, and every job"
    if status.nics:
        yield "rdma", ", ".join(f"{nic.device}:{nic.port} {nic.state}" for nic in status.nics)
    totals = status.totals
    counts = {"job": totals.jobs, "rank": totals.ranks, "channel end": totals.channel_ends}
    held = ", ".join(counted(count, what) for what, count in counts.items())
    if (hidden := totals.jobs - len(status.jobs)) > 0:
        held += f" ({counted(hidden, 'job')} of other users not shown)"
    yield "holding", held
    if up := [_link(link) for link in status.links if link.state == "up"]:
        more = ", ..." * (len(up) > _MAX_LINKS_NAMED)
        yield "links", f"{len(up)} up: {', '.join(up[:_MAX_LINKS_NAMED])}{more}"
    for link in status.links:
        if link.state != "up":
            yield "link", f"{link.node}: {link.state}: {link.detail}"


def _link(link: LinkStatus) -> str:
    return brief(link.node) + " (encrypted)" * link.encrypted


def _row(job: JobStatus, rank: RankStatus) -> tuple[object, ...]:
    return (
        brief(job.name),
        users(job.uids),
        job.generation or "-",
        job.nodes or "-",
        f"{rank.rank}/{job.world_size}",
        rank.pid or "-",
        rank.state,
        duration(rank.age) if rank.HasField("age") else "-",
        rank.channels,
    )


def _notes(job: JobStatus) -> Iterator[str]:
    name = brief(job.name)
    if not job.generation:
        yield f"{name}: forming; `ranklink why` names the ranks that it waits for"
    if job.stalled:
        yield f"{name}: stalled; `ranklink why` names the culprits"
    if job.encrypted:
        yield f"{name}: encrypted between nodes"
    # The table has the owner already.
    if labels := [f"{key}={text}" for key, text in sorted(job.labels.items()) if key != "user"]:
        yield f"{name}: {' '.join(labels)}"
    yield from (f"{name}: {note}" for note in job.notes)
    yield from (f"{name}, rank {rank.rank}: {note}" for rank in job.ranks for note in rank.notes)
