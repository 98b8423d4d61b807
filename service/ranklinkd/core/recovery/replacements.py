"""Holds the joins of replacements until their job's coordinator takes them in."""

from dataclasses import replace

from ranklink.errors import Cause, Error, Mismatch, StaleHandle, Timeout
from ranklinkd.core.context import Context
from ranklinkd.core.membership.forming import member_of
from ranklinkd.core.membership.gathering import Gathering
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import job_key
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.events import Join
from ranklinkd.core.records.messages import Enrol, Found, Rejected, Seek, Withdraw
from ranklinkd.core.records.values import JobKey, Site
from ranklinkd.core.records.votes import Candidate
from ranklinkd.core.state.tables import Generation


class Replacements:
    def __init__(self, context: Context, links: Links, jobs: Jobs, gathering: Gathering) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._gathering = gathering
        jobs.departure_handlers.append(self._on_departure)
        self._waiting: dict[str, tuple[str, Enrol]] = {}
        """By ticket, each with its node."""

    def _running(self, job: JobKey) -> list[Generation]:
        return [each for each in self._jobs.running.values() if each.job == job]

    def _waiting_for(self, job: JobKey) -> list[tuple[str, Enrol]]:
        return [(node, enrol) for node, enrol in self._waiting.values() if enrol.job == job]

    def redirect(self, join: Join) -> Join:
        """A replacement on one of the job's nodes waits there, since the root may be lost."""
        if not join.replace:
            return join
        running = self._running(job_key("join", join.job, join.secret, join.caller))
        is_here = any(each.has_living(self._context.node) for each in running)
        return replace(join, root=()) if is_here else join

    def enrol(self, node: str, enrol: Enrol) -> None:
        self._waiting[enrol.ticket] = node, enrol
        ended = [each for each in self._jobs.ended.values() if each.job == enrol.job]
        if ended and not self._gathering.is_forming(enrol.job):
            self._on_departure(ended[-1])

    def _on_departure(self, generation: Generation) -> None:
        """Refuses the replacements of a job that has ended, and is not just out of reach."""
        if (
            len(generation.gone) < generation.size
            or generation.lost
            or self._running(generation.job)
        ):
            return
        for _, enrol in self._waiting_for(generation.job):
            text = f"job {enrol.job.name!r} has ended, so rank {enrol.rank} needs no replacement"
            self._reject(enrol.ticket, StaleHandle(f"join: {text}"))

    def withdraw(self, message: Withdraw) -> None:
        if message.timed_out and message.ticket in self._waiting:
            self._reject(message.ticket, self._timeout(self._waiting[message.ticket][1]))
        self._waiting.pop(message.ticket, None)

    def forget_node(self, node: str) -> None:
        """Its replacements that still wait will enrol again."""
        self._waiting = {ticket: it for ticket, it in self._waiting.items() if it[0] != node}

    def on_seek(self, node: str, seek: Seek) -> None:
        candidates = []
        for home, enrol in self._waiting_for(seek.job):
            if enrol.world_size != seek.world_size:
                self._reject(enrol.ticket, _mismatch(enrol, seek.world_size))
                continue
            facing = self._links.local_host(home) or ""
            site = Site(home, enrol.endpoints, enrol.subnets, facing, enrol.rdma)
            member = member_of(enrol, 0, enrol.placement.interfaces)
            candidates.append(Candidate(enrol.rank, site, member))
        self._links.send(node, Found(seek.generation, tuple(candidates)))

    def _reject(self, ticket: str, error: Error) -> None:
        node, _ = self._waiting.pop(ticket)
        self._links.send(node, Rejected(ticket, error))

    def _timeout(self, enrol: Enrol) -> Error:
        name, rank = enrol.job.name, enrol.rank
        if not (running := self._running(enrol.job)):
            return Timeout(
                f"join: there is no job {name!r} at {self._context.node} in which to replace rank "
                f"{rank}; use the job's name, and its secret or user, and one of its nodes as root",
                cause=Cause.NEVER_JOINED,
            )
        generation = running[-1]
        if enrol.world_size != generation.size:
            return _mismatch(enrol, generation.size)
        if rank not in generation.gone:
            problem = f"is still in job {name!r}, so it cannot be replaced"
            return generation.blame(Timeout, Cause.NOT_CALLING, rank, problem)
        return Timeout(
            f"join: job {name!r} has not taken in this replacement for rank {rank}; every survivor "
            "must call recover, and every lost rank must have a replacement",
            cause=Cause.NOT_CALLING,
        )


def _mismatch(enrol: Enrol, size: int) -> Mismatch:
    return Mismatch(
        f"join: world_size differs in job {enrol.job.name!r}: the job has {size} and the "
        f"replacement for rank {enrol.rank} has {enrol.world_size}",
        ranks=[enrol.rank],
    )
