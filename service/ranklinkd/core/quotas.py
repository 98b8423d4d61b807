"""Keeps each rank and each user within the limits. A user is a uid, or None for the tokenless."""

from collections.abc import Iterable

from ranklinkd.core.context import Context
from ranklinkd.core.jobs import Jobs
from ranklinkd.core.joining import Joining
from ranklinkd.core.listeners import Listeners
from ranklinkd.core.model import Lease
from ranklinkd.core.values import Address, Caller, user_of


class Quotas:
    def __init__(
        self, context: Context, jobs: Jobs, joining: Joining, listeners: Listeners
    ) -> None:
        self._context = context
        self._jobs = jobs
        self._joining = joining
        self._listeners = listeners

    def _leases(self, user: int | None) -> list[Lease]:
        return [lease for lease in self._jobs.leases.values() if lease.user == user]

    def check_ranks(self, operation: str, caller: Caller | None, size: int, more: int) -> None:
        limits, user = self._context.limits, user_of(caller)
        limits.check_size("max_ranks_per_job", operation, "world_size", size)
        joining = sum(user_of(j.request.caller) == user for j in self._joining.joiners.values())
        returning = sum(
            len(generation.returning)
            for generation in self._jobs.running.values()
            if generation.returning and user in (generation.uids or [None])
        )
        total = len(self._leases(user)) + joining + returning + more
        limits.check_quota("max_ranks_per_user", operation, total, "ranks for this user here")

    def check_holdings(self, operation: str, lease: Lease, *, channels: int, regions: int) -> None:
        """A call that adds nothing passes, even if a reload has lowered the limits."""
        check = self._context.limits.check_quota
        if channels > 0:
            total = lease.channel_count + channels
            check("max_channels_per_rank", operation, total, f"channels at rank {lease.rank}")
            total = sum(each.channel_count for each in self._leases(lease.user)) + channels
            check("max_channels_per_user", operation, total, "channels for this user here")
        if regions > 0:
            total = lease.region_count + regions
            check("max_regions_per_rank", operation, total, f"regions at rank {lease.rank}")
            total = sum(each.region_count for each in self._leases(lease.user)) + regions
            check("max_regions_per_user", operation, total, "regions for this user here")

    def check_listeners(self, operation: str, lease: Lease, addresses: Iterable[Address]) -> None:
        if wanted := set(filter(self._listeners.is_on_demand, addresses)):
            held = self._listeners.held_by(lease.user)
            if not wanted <= held:
                self._context.limits.check_quota(
                    "max_listeners_per_user", operation, len(wanted | held), "ports for this user"
                )
