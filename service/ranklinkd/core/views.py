"""Listings of a node's state, each limited to what its viewer may see."""

from collections import defaultdict

from ranklink.errors import Cause
from ranklinkd.core.activity import JOINING, RECONNECTING, RUNNING
from ranklinkd.core.joining import Joiner
from ranklinkd.core.model import Generation, Lease, State
from ranklinkd.core.node import Node
from ranklinkd.core.reports import (
    ChannelReport,
    JobStatus,
    PairReport,
    RankStatus,
    Status,
    Totals,
)
from ranklinkd.core.values import JobKey, Viewer

_MOST_NOTES = 8


def channels(node: Node, viewer: Viewer, own: Lease | None, job: str) -> list[ChannelReport]:
    """With a lease of the viewer's own, only its ends, and with their regions' keys."""
    if own:
        leases = [own]
    else:
        leases = [
            lease
            for generation in sorted(node.jobs.running.values(), key=lambda g: g.roster.job)
            if viewer.sees(generation.uids)
            for _, lease in sorted(generation.leases.items())
        ]
    return [
        end.report(with_keys=lease is own)
        for lease in leases
        if job in ("", lease.generation.roster.job)
        for end in lease.ends()
    ]


def pairs(lease: Lease) -> list[PairReport]:
    reports = []
    for peer, by_endpoints in sorted(lease.pairs.items()):
        for pair in by_endpoints.values():
            by_engine: dict[str, list[ChannelReport]] = {}
            for end in pair.ends():
                if not end.key.automatic:
                    by_engine.setdefault(end.key.engine, []).append(end.report())
            if by_engine:
                reports.append(PairReport(peer, pair.local, pair.remote, by_engine))
    return reports


def status(node: Node, viewer: Viewer) -> Status:
    running = [g for g in node.jobs.running.values() if g.has_living(node.name)]
    leases = [lease for generation in running for lease in generation.leases.values()]
    joiners = node.joining.joiners.values()
    forming: dict[tuple[JobKey, int], list[Joiner]] = defaultdict(list)
    for joiner in joiners:
        if viewer.sees(joiner.uids):
            forming[joiner.job, joiner.request.world_size].append(joiner)
    jobs = [_job(node.name, g) for g in running if viewer.sees(g.uids, g.id)]
    jobs += [_forming_job(job.name, size, waiting) for (job, size), waiting in forming.items()]
    jobs.sort(key=lambda job: job.name)
    totals = Totals(
        jobs=len(running) + len({joiner.job for joiner in joiners}),
        ranks=len(leases) + len(joiners),
        channel_ends=sum(len(lease.ready) for lease in leases),
    )
    if viewer.uid is None and not viewer.sees_all:
        return Status(node.name, totals, tuple(jobs), (), ())
    return Status(node.name, totals, tuple(jobs), node.listeners.report(), node.links.report())


def _forming_job(name: str, size: int, joiners: list[Joiner]) -> JobStatus:
    ranks = tuple(
        RankStatus(request.rank, request.caller.pid, JOINING, started=request.caller.started)
        if request.caller
        else RankStatus(request.rank, 0, JOINING)
        for request in sorted((joiner.request for joiner in joiners), key=lambda r: r.rank)
    )
    uids = {uid for joiner in joiners for uid in joiner.uids}
    return JobStatus(name, "", size, ranks, tuple(sorted(uids)))


def _job(here: str, generation: Generation) -> JobStatus:
    notes = [f"node {node} is cut off" for node in sorted(generation.lost)]
    notes += [
        str(error)
        for rank, error in generation.gone.items()
        if generation.fate(rank) not in (Cause.LEFT, Cause.NODE_LOST)
    ]
    return JobStatus(
        generation.roster.job,
        generation.id,
        generation.size,
        ranks=tuple(_rank(generation, rank) for rank in generation.ranks_by_node[here]),
        uids=tuple(sorted(generation.uids)),
        nodes=len(generation.roster.sites),
        notes=_first(notes, "failures"),
    )


def _first(notes: list[str], what: str) -> tuple[str, ...]:
    if len(notes) > _MOST_NOTES:
        return (*notes[:_MOST_NOTES], f"and {len(notes) - _MOST_NOTES} more {what}")
    return tuple(notes)


def _rank(generation: Generation, rank: int) -> RankStatus:
    member = generation.roster.members[rank]
    pid, started = member.pid, member.started
    if rank in generation.gone:
        return RankStatus(rank, pid, generation.fate(rank))
    if rank in generation.returning:
        return RankStatus(rank, pid, RECONNECTING, started=started)
    lease = generation.leases[rank]
    notes = [
        f"channel {end.key.name!r}: rank {end.peer} is alive, has not asked yet"
        if end.state is State.WAITING
        else f"channel {end.key.name!r}: {end.note}"
        for end in lease.ends()
        if end.state is State.WAITING or end.note
    ]
    return RankStatus(rank, pid, RUNNING, len(lease.ready), _first(notes, "channels"), started)
