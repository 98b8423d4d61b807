"""Listings of a node's state, each limited to what its viewer may see."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ranklink.errors import Cause
from ranklinkd.core.membership.joining import Joiner
from ranklinkd.core.node import Node
from ranklinkd.core.records.activity import JOINING, RECONNECTING, RUNNING
from ranklinkd.core.records.reports import (
    ChannelReport,
    JobStatus,
    PairReport,
    RankStatus,
    Status,
    Totals,
)
from ranklinkd.core.records.values import JobKey, Region, Viewer
from ranklinkd.core.state.tables import End, Generation, Lease, State
from ranklinkd.core.wording import name_ranks
from ranklinkd.core.work import Steps, chunks

_MAX_NOTES = 8
_ENDS_PER_STEP = 256


def channels(
    node: Node, viewer: Viewer, own: Lease | None, job: str
) -> Iterator[Steps[ChannelReport]]:
    """With the viewer's `own` lease, lists only its ends, and includes the regions' keys."""
    if own:
        leases = [own]
    else:
        leases = [
            lease
            for generation in sorted(node.jobs.running.values(), key=lambda g: g.roster.job)
            if viewer.sees(generation.uids)
            for _, lease in sorted(generation.leases.items())
        ]
    return (
        _report(end, with_keys=lease is own)
        for lease in leases
        if job in ("", lease.generation.roster.job)
        for peer in list(lease.pairs)
        for end in lease.ends_to(peer)
        if end.state is not State.CLOSED
    )


def _report(end: End, *, with_keys: bool) -> Steps[ChannelReport]:
    report = end.report()
    if with_keys:
        return report
    local = yield from _without_keys(report.local_regions)
    remote = yield from _without_keys(report.remote_regions)
    return report._replace(local_regions=local, remote_regions=remote)


def _without_keys(regions: tuple[Region, ...]) -> Steps[tuple[Region, ...]]:
    shown = []
    for chunk in chunks(regions):
        shown += [Region(region.name, region.nbytes) for region in chunk]
        yield
    return tuple(shown)


def pairs(lease: Lease) -> Iterator[PairReport]:
    """Default channels are left out, so a pair or an engine may have no channels."""
    for peer in sorted(lease.pairs):
        for pair in list(lease.pairs.get(peer, {}).values()):
            by_engine = {str(e): _reports(list(ends.values())) for e, ends in pair.channels.items()}
            yield PairReport(peer, pair.local, pair.remote, by_engine)


def _reports(ends: list[End]) -> Iterator[Steps[ChannelReport]]:
    listed = (end for end in ends if not end.key.automatic and end.state is not State.CLOSED)
    return (_report(end, with_keys=True) for end in listed)


def count_channels(node: Node) -> Steps[Counter[tuple[str | None, State]]]:
    counts: Counter[tuple[str | None, State]] = Counter()
    for lease in list(node.jobs.leases.values()):
        for ends in chunks(lease.ends(), _ENDS_PER_STEP):
            counts.update([(end.transport, end.state) for end in ends])
            yield
    return counts


def status(node: Node, viewer: Viewer) -> Steps[Status]:
    running = node.jobs.running_here()
    leases = [lease for generation in running for lease in generation.leases.values()]
    joiners = node.joining.joiners.values()
    forming: dict[tuple[JobKey, int], list[Joiner]] = defaultdict(list)
    for joiner in joiners:
        if viewer.sees(joiner.uids):
            forming[joiner.job, joiner.request.world_size].append(joiner)
    jobs = [_forming_job(job.name, size, waiting) for (job, size), waiting in forming.items()]
    totals = Totals(
        jobs=len(running) + len({joiner.job for joiner in joiners}),
        ranks=len(leases) + len(joiners),
        channel_ends=sum(len(lease.ready) for lease in leases),
    )
    for generation in running:
        if viewer.sees(generation.uids, generation.id):
            jobs.append((yield from _job(node.name, generation)))
    jobs.sort(key=lambda job: (job.name, not job.generation))
    encryption = node.config.encrypt, node.config.can_encrypt
    if viewer.uid is None and not viewer.sees_all:
        return Status(node.name, totals, tuple(jobs), (), (), *encryption)
    network = node.listeners.report(), node.links.report()
    return Status(node.name, totals, tuple(jobs), *network, *encryption)


def _forming_job(name: str, size: int, joiners: list[Joiner]) -> JobStatus:
    ranks = tuple(
        RankStatus(request.rank, request.caller.pid, JOINING, started=request.caller.started)
        if request.caller
        else RankStatus(request.rank, 0, JOINING)
        for request in sorted((joiner.request for joiner in joiners), key=lambda r: r.rank)
    )
    uids = {uid for joiner in joiners for uid in joiner.uids}
    return JobStatus(name, "", size, ranks, tuple(sorted(uids)), labels=joiners[0].labels)


def _job(here: str, generation: Generation) -> Steps[JobStatus]:
    notes = [f"node {node} is cut off" for node in sorted(generation.lost)]
    if absent := generation.decision.absent:
        notes.append(f"it has gone on without {name_ranks(absent)}")
    for gone in chunks(list(generation.gone)):
        notes += [
            str(generation.gone[rank])
            for rank in gone
            if rank in generation.gone
            and generation.departure_cause(rank) not in (Cause.LEFT, Cause.NODE_LOST)
        ]
        yield
    ranks = []
    for rank in generation.ranks_by_node.get(here, ()):
        # A decision may come between two steps.
        if generation.node_of(rank) == here:
            ranks.append((yield from _rank(generation, rank)))
        yield
    return JobStatus(
        generation.roster.job,
        generation.id,
        generation.size,
        ranks=tuple(ranks),
        uids=tuple(sorted(generation.uids)),
        nodes=len(generation.roster.sites),
        notes=_first(notes, len(notes), "failures"),
        labels=generation.labels,
        stalled=bool(generation.stall),
        encrypted=generation.roster.encrypted,
    )


def _first(notes: list[str], count: int, what: str) -> tuple[str, ...]:
    if count > _MAX_NOTES:
        return (*notes[:_MAX_NOTES], f"and {count - _MAX_NOTES} more {what}")
    return tuple(notes)


def _rank(generation: Generation, rank: int) -> Steps[RankStatus]:
    member = generation.roster.members[rank]
    pid, started = member.pid, member.started
    if rank in generation.gone:
        return RankStatus(rank, pid, generation.departure_cause(rank))
    if rank in generation.returning:
        return RankStatus(rank, pid, RECONNECTING, started=started)
    lease, noted = generation.leases[rank], []
    for ends in chunks(lease.ends(), _ENDS_PER_STEP):
        noted += [end for end in ends if end.state is State.WAITING or end.note]
        yield
    notes = [
        f"channel {end.key.name!r}: {end.note or f'rank {end.peer} is alive, has not asked yet'}"
        for end in noted[:_MAX_NOTES]
    ]
    shown = _first(notes, len(noted), "channels")
    return RankStatus(rank, pid, RUNNING, len(lease.ready), shown, started)
