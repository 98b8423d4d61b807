"""`agree`, `shrink` and `recover`: from a job's group to the next one."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ranklink._async.steps import Steps
from ranklink._base import checks
from ranklink._lifecycle.member import Member
from ranklink._ops.communicator import Communicator, context_of
from ranklink.errors import Cause, Error, InvalidArgument, PeerLost, StaleHandle


def first_group(member: Member) -> Communicator:
    """The group that `init` returns. For a replacement, it is the one that `recover` has made."""
    group = _next_group(member)
    group.lost = [group.rank_in_group(rank) for rank in member.rounds.membership.replaced]
    return group


def agree(group: Communicator, flag: object, timeout: float | None) -> Steps[bool]:
    _check(group, "agree")
    member, vote = group.member, checks.flag("agree", "flag", flag)
    # The others may be in the middle of a long step.
    deadline = checks.deadline("agree", timeout, member.job.transfer_timeout)
    with _recording(member, "agree"):
        return (yield from member.rounds.agree(vote, deadline))


def shrink(group: Communicator, exclude: object, timeout: float | None) -> Steps[Communicator]:
    _check(group, "shrink")
    if not group.is_newest:
        raise StaleHandle("shrink: a newer group has replaced this one; call it on that")
    chosen = checks.integers("shrink", "exclude", exclude, len(group.ranks) - 1)
    return _regroup(group, "shrink", [group.ranks[rank] for rank in chosen], (), timeout)


def recover(group: Communicator, timeout: float | None) -> Steps[Communicator]:
    _check(group, "recover")
    job = group.member.job
    absent = set(range(job.size)).difference(group.ranks)
    if not absent.isdisjoint(job.group_ranks):
        raise StaleHandle("recover: a newer group has members that this one lacks; call it on that")
    return _regroup(group, "recover", (), sorted(absent), timeout)


def _check(group: Communicator, operation: str) -> None:
    group.member.runtime.check(operation)
    if not group.is_job:
        raise InvalidArgument(
            f"{operation}: {group.name!r} is a subgroup; call it on the job's group, and make "
            "subgroups again from the result"
        )


def _regroup(
    old: Communicator,
    proposal: str,
    exclude: Sequence[int],
    absent: Sequence[int],
    timeout: float | None,
) -> Steps[Communicator]:
    member, job = old.member, old.member.job
    deadline = job.setup_deadline(proposal, timeout)
    _end_groups(member, proposal)
    with _recording(member, proposal):
        yield from member.rounds.regroup(proposal, exclude, absent, deadline)
    member.failures.clear()
    new = _next_group(member)
    members, kept = job.roster.members, set(new.ranks)
    new.lost = [
        number
        for number, rank in enumerate(old.ranks)
        if rank not in kept or members[rank].since > old.round
    ]
    return new


def _end_groups(member: Member, proposal: str) -> None:
    """Peers that wait for this rank then fail, and so come to vote too."""
    job = member.job
    left = job.blame(PeerLost, Cause.LEFT, job.rank, f"has left the group to {proposal}")
    told = next(job.departures(), left)
    for group in member.groups:
        group.end(StaleHandle(f"the group has ended in {proposal}; use the one it returns"), told)


def _next_group(member: Member) -> Communicator:
    job, decision = member.job, member.rounds.membership
    job.start_group(decision)
    context = context_of(decision.id) if decision.round else 0
    return Communicator(member, job.group_ranks, job.name, context, is_job=True)


@contextmanager
def _recording(member: Member, operation: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    except Error as error:
        member.runtime.check(operation)
        raise member.failures.record_setup(error, operation, started) from None
