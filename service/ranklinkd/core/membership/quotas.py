"""Keeps each rank and user within the limits. A user is a uid, or None with no token."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ranklinkd.core.context import Context
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joining
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Address, Caller, user_of
from ranklinkd.core.state.tables import Generation, Lease


class Quotas:
    def __init__(
        self, context: Context, jobs: Jobs, joining: Joining, listeners: Listeners
    ) -> None:
        self._context = context
        self._jobs = jobs
        self._joining = joining
        self._listeners = listeners
        self._reserving: set[Lease] = set()
        """The leases with a reservation. Restore makes one before its lease is added."""

    def _leases(self, user: int | None) -> list[Lease]:
        leases = self._reserving.union(self._jobs.leases.values())
        return [lease for lease in leases if lease.user == user]

    def check_ranks(self, operation: str, caller: Caller | None, size: int, more: int) -> None:
        limits, user = self._context.limits, user_of(caller)
        limits.check_size("max_ranks_per_job", operation, "world_size", size)
        joining = sum(user_of(j.request.caller) == user for j in self._joining.joiners.values())
        returning = sum(
            len(generation.returning)
            for generation in self._jobs.running.values()
            if generation.returning and user in (generation.uids or [None])
        )
        running = sum(lease.user == user for lease in self._jobs.leases.values())
        total = running + joining + returning + more
        limits.check_quota("max_ranks_per_user", operation, total, "ranks for this user here")

    @contextmanager
    def reserve(
        self, operation: str, lease: Lease, *, channels: int, regions: int
    ) -> Iterator[None]:
        """Reserves channels and regions for the block, since other commands run meanwhile.

        A call that adds nothing passes, even if a reload has lowered the limits.
        """
        check = self._context.limits.check_quota
        reserved = lease.channel_count + channels, lease.region_count + regions
        others = set(self._leases(lease.user)) - {lease} if max(channels, regions) > 0 else set()
        if channels > 0:
            total = reserved[0]
            check("max_channels_per_rank", operation, total, f"channels at rank {lease.rank}")
            total += sum(max(each.channel_count, each.reserved[0]) for each in others)
            check("max_channels_per_user", operation, total, "channels for this user here")
        if regions > 0:
            total = reserved[1]
            check("max_regions_per_rank", operation, total, f"regions at rank {lease.rank}")
            total += sum(max(each.region_count, each.reserved[1]) for each in others)
            check("max_regions_per_user", operation, total, "regions for this user here")
        lease.reserved = reserved
        self._reserving.add(lease)
        try:
            yield
        finally:
            lease.reserved = 0, 0
            self._reserving.remove(lease)

    def check_restored(self, user: int | None, nbytes: int) -> None:
        """Checks max_bytes_per_user, and forgets the user's ended jobs to make room."""

        def total(generations: Iterable[Generation]) -> int:
            return nbytes + sum(each.restored_bytes[user] for each in generations)

        jobs, limits = self._jobs, self._context.limits
        running = jobs.running.values()
        limits.check_quota(
            "max_bytes_per_user", "restore", total(running), "bytes for this user's restored jobs"
        )
        ended = [each for each in jobs.ended.values() if each.restored_bytes[user]]
        while total([*running, *ended]) > limits.max_bytes_per_user:
            jobs.forget(ended.pop(0))

    def check_listeners(self, operation: str, lease: Lease, addresses: Iterable[Address]) -> None:
        if wanted := set(filter(self._listeners.is_on_demand, addresses)):
            held = self._listeners.held_by(lease.user)
            if not wanted <= held:
                self._context.limits.check_quota(
                    "max_listeners_per_user", operation, len(wanted | held), "ports for this user"
                )
