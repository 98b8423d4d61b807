"""Listings of a node's state, each limited to what its viewer may see."""

from collections import defaultdict

from ranklinkd.core.activity import JOINING, RECONNECTING, RUNNING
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
    forming: dict[tuple[JobKey, int], list[RankStatus]] = defaultdict(list)
    for joiner in joiners:
        request = joiner.request
        if viewer.sees(joiner.uids):
            pid = request.caller.pid if request.caller else 0
            forming[joiner.job, request.world_size].append(RankStatus(request.rank, pid, JOINING))
    jobs = [_job(node.name, g) for g in running if viewer.sees(g.uids, g.id)]
    jobs += [
        JobStatus(job.name, "", size, tuple(sorted(ranks, key=lambda status: status.rank)))
        for (job, size), ranks in forming.items()
    ]
    totals = Totals(
        jobs=len(running) + len({joiner.job for joiner in joiners}),
        ranks=len(leases) + len(joiners),
        channel_ends=sum(len(lease.ready) for lease in leases),
    )
    return Status(node.name, totals, tuple(jobs), node.listeners.report(), node.links.report())


def _job(here: str, generation: Generation) -> JobStatus:
    ranks = tuple(_rank(generation, rank) for rank in generation.ranks_by_node[here])
    return JobStatus(generation.roster.job, generation.id, generation.size, ranks)


def _rank(generation: Generation, rank: int) -> RankStatus:
    pid = generation.roster.members[rank].pid
    if rank in generation.gone:
        return RankStatus(rank, pid, generation.fate(rank))
    if rank in generation.returning:
        return RankStatus(rank, pid, RECONNECTING)
    lease = generation.leases[rank]
    notes = [
        f"channel {end.key.name!r}: rank {end.peer} is alive, has not asked yet"
        if end.state is State.WAITING
        else f"channel {end.key.name!r}: {end.note}"
        for end in lease.ends()
        if end.state is State.WAITING or end.note
    ]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more channels"]
    return RankStatus(rank, pid, RUNNING, len(lease.ready), tuple(notes))
