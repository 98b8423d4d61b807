"""Restore: rebuilds a rank's lease and channels from its own account, after a restart."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from ranklink.errors import InvalidArgument, PermissionDenied, StaleHandle
from ranklinkd.core import limits
from ranklinkd.core.context import Context
from ranklinkd.core.membership.gathering import Gathering
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import job_key
from ranklinkd.core.membership.quotas import Quotas
from ranklinkd.core.membership.reconciliation import Reconciler
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records.events import HeldChannel, Restore
from ranklinkd.core.records.messages import Formed
from ranklinkd.core.records.values import Address, ChannelKey, Path, Roster, Route, user_of
from ranklinkd.core.state.regions import Growth
from ranklinkd.core.state.tables import End, Generation, Lease, State
from ranklinkd.core.work import Steps, chunks

_MIN_LEASE_LENGTH = 32
_MEMBERS_PER_STEP = 512
# The memory of an Error besides its message, and of each rank that it names.
_ERROR_BYTES, _RANK_BYTES = 1024, 40
_WRONG_OWNER = "restore: that generation has another owner, or other members"


@dataclass(eq=False, repr=False)
class Restoring:
    _context: Context
    _jobs: Jobs
    _reconciler: Reconciler
    _pairing: Pairing
    _gathering: Gathering
    _quotas: Quotas
    _adopt: Callable[[Generation, Roster], Steps[None]]
    """Brings a generation up to the decision in a later roster."""
    _calls: dict[int, int] = field(default_factory=dict)
    """Each session's latest Restore call, which may have finished."""

    def restore(self, call: int, command: Restore) -> None:
        self._jobs.check_unused("restore", command.caller)
        owner = job_key("restore", command.roster.job, command.secret, command.caller).owner
        self._check_owner(command, owner)
        if command.caller:
            if self._calls.get(command.caller.session) in self._context.open_calls:
                raise InvalidArgument("restore: this token has one under way; expected one call")
            self._calls[command.caller.session] = call
        self._context.serve(call, command.roster.generation, self._restore(call, command, owner))

    def on_detached(self, session: int) -> None:
        if (call := self._calls.pop(session, None)) is not None:
            self._context.reply(call, StaleHandle("restore: the caller's attach socket has closed"))

    def _restore(self, call: int, command: Restore, owner: str) -> Steps[None]:
        local_ranks = yield from _check_roster(command, self._context.node)
        regions, addresses, nbytes = yield from _check_channels(command)
        generation = yield from self._generation(command, owner, local_ranks)
        nbytes += yield from _check_departures(command, generation)
        command = _without_replaced(command, generation.roster)
        lease = Lease(command.lease, generation, command.rank, command.caller, command.lease_ttl)
        self._check_vacant(lease)
        channels = len(command.channels)
        with self._quotas.reserve("restore", lease, channels=channels, regions=regions):
            departed = {rank for rank, _ in command.departures if rank not in generation.leases}
            # Every end is added before the lease, or peers would be told that it is gone.
            for held in command.channels:
                if held.spec.peer not in departed and held.spec.peer not in generation.gone:
                    self._add_end(lease, held)
                yield
            if call not in self._context.open_calls:
                return
            self._check_vacant(lease)
            self._quotas.check_listeners("restore", lease, addresses)
            self._quotas.check_restored(lease.user, nbytes)
            generation.restored_bytes[lease.user] += nbytes
            missed = self._jobs.add_lease(lease, "restored")
        self._jobs.renew(lease)
        yield from self._jobs.depart_all(generation, command.departures)
        for end in lease.ends():
            self._pairing.reopen(end)
            missed.add(generation.node_of(end.peer))
            yield
        self._jobs.ask_again(lease, missed)
        self._context.reply(call, 0.0 if lease.rank in generation.gone else self._jobs.renew(lease))

    def _check_vacant(self, lease: Lease) -> None:
        self._jobs.check_unused("restore", lease.caller)
        if error := lease.generation.gone.get(lease.rank):
            raise StaleHandle(f"restore: the rank is no longer in the job: {error}")
        if lease.rank in lease.generation.leases or lease.id in self._jobs.leases:
            raise InvalidArgument("restore: the daemon has this lease; expected one that it lost")

    def _add_end(self, lease: Lease, held: HeldChannel) -> None:
        key = ChannelKey.of(lease.generation.id, lease.rank, held.spec, held.local, held.remote)
        if lease.find(key) or held.id in lease.ready:
            return
        heals = held.heals and lease.heals
        route = Route(held.paths if heals else (Path(held.local, held.remote),))
        end = End(lease, key, None, route, State.READY, id=held.id, transport=held.transport)
        end.data_path, end.paths, end.note = held.data_path, held.paths, held.note
        end.is_claimed, end.heals, end.is_encrypted = True, heals, held.encrypted
        end.local.follow(held.local_version, held.spec.memory)
        end.remote.update(1, held.remote_regions)
        self._context.work.spend(len(held.spec.memory) + len(held.remote_regions))
        lease.add(end)
        lease.ready[end.id] = end

    def _check_owner(self, command: Restore, owner: str) -> Generation | None:
        generation = self._jobs.known(command.roster.generation)
        if generation and generation.owner != owner:
            raise PermissionDenied(_WRONG_OWNER)
        return generation

    def _generation(self, command: Restore, owner: str, local_ranks: int) -> Steps[Generation]:
        roster, user = command.roster, user_of(command.caller)
        if generation := self._check_owner(command, owner):
            if not (yield from _is_same(generation.roster, roster)):
                raise PermissionDenied(_WRONG_OWNER)
            if roster.decision.round > generation.decision.round:
                self._quotas.check_restored(user, command.roster_bytes)
                generation.restored_bytes[user] += command.roster_bytes
                yield from self._adopt(generation, roster)
            return generation
        self._quotas.check_ranks("restore", command.caller, len(roster.members), local_ranks)
        self._quotas.check_restored(user, command.roster_bytes)
        formed = Formed(roster, owner)
        generation = self._jobs.on_formed(formed)
        generation.uids |= {command.caller.uid} if command.caller else set()
        generation.restored_bytes[user] += command.roster_bytes
        self._gathering.on_formed(formed)
        self._reconciler.catch_up(generation)
        self._context.work.spend(len(roster.members))
        return generation


def _require(is_valid: bool) -> None:
    if not is_valid:
        raise InvalidArgument("restore: the request is inconsistent; expected what Join returned")


def _check_roster(command: Restore, here: str) -> Steps[int]:
    """Returns how many of its ranks are on this node."""
    roster, nodes = command.roster, set()
    limits.check_text("restore", "job", roster.job, limits.JOB_NAME_BYTES)
    limits.check_text("restore", "generation", roster.generation, limits.ID_BYTES)
    _require(_MIN_LEASE_LENGTH <= len(command.lease) <= limits.ID_BYTES)
    _require(command.rank < len(roster.members) <= limits.WORLD_SIZE)
    for sites in chunks(roster.sites):
        for site in sites:
            limits.check_text("restore", "a node's name", site.node, limits.ID_BYTES)
            _require(0 < len(site.endpoints) == len(site.subnets))
            nodes.add(site.node)
        yield
    decision = roster.decision
    _require(
        len(nodes) == len(roster.sites) and {roster.root, decision.root or roster.root} <= nodes
    )
    limits.check_text(
        "restore", "a decision", f"{decision.id} {decision.proposal}", limits.ID_BYTES
    )
    for ranks in (decision.absent, decision.excluded, decision.replaced, decision.reconnecting):
        _require(max(len(ranks) - 1, *ranks, 0) < len(roster.members))
    own, local_ranks = roster.members[command.rank].site, 0
    for members in chunks(roster.members, _MEMBERS_PER_STEP):
        numbers = [member.site for member in members]
        _require(max(numbers) < len(nodes))
        local_ranks += numbers.count(own)
        yield
    for departures in chunks(command.departures, _MEMBERS_PER_STEP):
        _require(all(rank < len(roster.members) for rank, _ in departures))
        yield
    if (node := roster.sites[own].node) != here:
        raise StaleHandle(
            f"restore: the rank joined on node {node}, and this daemon is node {here}; "
            "restart it with the same --node-name, --run-dir and host name as before"
        )
    return local_ranks


def _check_channels(command: Restore) -> Steps[tuple[int, set[Address], int]]:
    """Returns the rank's count of regions, its addresses, and the memory for its peers' regions."""
    regions, addresses, nbytes = 0, set(), 0
    for held in command.channels:
        _require(command.rank != held.spec.peer < len(command.roster.members))
        limits.check_text("restore", "a channel's id", held.id, limits.ID_BYTES)
        if held.spec.tag:
            limits.check_text("restore", "tag", held.spec.tag, limits.TAG_BYTES)
        for memory in filter(None, (held.spec.memory, held.remote_regions)):
            yield from Growth("restore").check(held.id, None, memory)
        regions += len(held.spec.memory)
        addresses.add(held.local.socket_address)
        addresses.update(path.local.socket_address for path in held.paths if held.heals)
        nbytes += sum(limits.ITEM_BYTES + len(r.name) + len(r.opaque) for r in held.remote_regions)
        yield
    return regions, addresses, nbytes


def _check_departures(command: Restore, generation: Generation) -> Steps[int]:
    """Returns the memory for the departures that this node has not heard of."""
    nbytes = 0
    for departures in chunks(command.departures):
        for rank, error in departures:
            if rank not in generation.gone:
                nbytes += _ERROR_BYTES + len(str(error).encode()) + _RANK_BYTES * len(error.ranks)
        yield
    return nbytes


def _without_replaced(command: Restore, latest: Roster) -> Restore:
    """A rank that lacks the last decision may speak of ranks that have been replaced since."""
    if command.roster.decision.id == latest.decision.id:
        return command

    def is_same(rank: int) -> bool:
        return command.roster.members[rank].ticket == latest.members[rank].ticket

    if not is_same(command.rank):
        raise StaleHandle("restore: the rank is no longer in the job: it has been replaced")
    return replace(
        command,
        channels=tuple(held for held in command.channels if is_same(held.spec.peer)),
        departures=tuple(each for each in command.departures if is_same(each[0])),
    )


def _is_same(one: Roster, other: Roster) -> Steps[bool]:
    """Rosters with different decisions may have different members."""
    if (one.job, one.root, len(one.members)) != (other.job, other.root, len(other.members)):
        return False
    if one.decision.id != other.decision.id:
        return True
    for ours, theirs in ((one.sites, other.sites), (one.members, other.members)):
        for a, b in zip_longest(chunks(ours), chunks(theirs)):
            if a != b:
                return False
            yield
    return True
