"""Taking a rank's word for what it held before the daemon restarted."""

from ranklink.errors import InvalidArgument, PermissionDenied, StaleHandle
from ranklinkd.core import limits
from ranklinkd.core.agreement import Agreement
from ranklinkd.core.context import Context
from ranklinkd.core.events import Restore
from ranklinkd.core.jobs import Jobs
from ranklinkd.core.joining import job_key
from ranklinkd.core.memory import check_regions
from ranklinkd.core.messages import Formed
from ranklinkd.core.model import End, Generation, Lease
from ranklinkd.core.pairing import Pairing
from ranklinkd.core.quotas import Quotas
from ranklinkd.core.rendezvous import Rendezvous
from ranklinkd.core.values import ChannelKey, Path, Route

_SHORTEST_LEASE = 32


class Restoring:
    def __init__(
        self,
        context: Context,
        jobs: Jobs,
        agreement: Agreement,
        pairing: Pairing,
        rendezvous: Rendezvous,
        quotas: Quotas,
    ) -> None:
        self._quotas = quotas
        self._context = context
        self._jobs = jobs
        self._agreement = agreement
        self._pairing = pairing
        self._rendezvous = rendezvous

    def restore(self, call: int, command: Restore) -> None:
        self._jobs.check_unused("restore", command.caller)
        _check(command, self._context.node)
        generation = self._generation(command)
        if error := generation.gone.get(command.rank):
            raise StaleHandle(f"restore: the rank is no longer in the job: {error}")
        if command.rank in generation.leases or command.lease in self._jobs.leases:
            raise InvalidArgument("restore: the daemon has this lease; expected one that it lost")

        lease = Lease(command.lease, generation, command.rank, command.caller, command.lease_ttl)
        regions = sum(len(held.spec.memory) for held in command.channels)
        self._quotas.check_holdings(
            "restore", lease, channels=len(command.channels), regions=regions
        )
        addresses = {held.local.socket_address for held in command.channels}
        self._quotas.check_listeners("restore", lease, addresses)
        missed = self._jobs.seat(lease, "restored")
        for rank, error in command.departures:
            if rank not in generation.leases:
                self._jobs.depart(generation, rank, error)
        for held in command.channels:
            key = ChannelKey.of(generation.id, lease.rank, held.spec, held.local, held.remote)
            if held.spec.peer in generation.gone or lease.find(key) or held.id in lease.ready:
                continue
            route = Route((Path(held.local, held.remote),))
            end = End(lease, key, None, route, id=held.id, transport=held.transport, note=held.note)
            end.data_path, end.paths = held.data_path, held.paths
            end.local.follow(held.local_version, held.spec.memory, ())
            end.remote.update(held.remote_regions)
            self._pairing.reopen(end)
            missed.add(generation.node_of(end.peer))
        self._jobs.ask_again(lease, missed)
        self._context.reply(call, self._jobs.renew(lease))

    def _generation(self, command: Restore) -> Generation:
        roster = command.roster
        owner = job_key("restore", roster.job, command.secret, command.caller).owner
        generation = self._jobs.known(roster.generation)
        if generation is None:
            mates = sum(m.site == roster.members[command.rank].site for m in roster.members)
            self._quotas.check_ranks("restore", command.caller, len(roster.members), mates)
            formed = Formed(roster, owner)
            generation = self._jobs.on_formed(formed)
            generation.uids |= {command.caller.uid} if command.caller else set()
            self._rendezvous.on_formed(formed)
            self._agreement.catch_up(generation)
        elif (generation.owner, generation.roster) != (owner, roster):
            raise PermissionDenied("restore: that generation has another owner, or other members")
        return generation


def _check(command: Restore, here: str) -> None:
    roster, size = command.roster, len(command.roster.members)
    nodes = {site.node for site in roster.sites}
    is_sound = (
        len(command.lease) >= _SHORTEST_LEASE
        and command.rank < size <= limits.WORLD_SIZE
        and roster.root in nodes
        and len(nodes) == len(roster.sites)
        and all(0 < len(site.endpoints) == len(site.subnets) for site in roster.sites)
        and all(member.site < len(nodes) for member in roster.members)
        and all(rank < size for rank, _ in command.departures)
        and all(command.rank != held.spec.peer < size for held in command.channels)
    )
    if not is_sound:
        raise InvalidArgument("restore: the request is inconsistent; expected what Join returned")
    if (node := roster.site_of(command.rank).node) != here:
        raise StaleHandle(
            f"restore: the rank joined on node {node}, and this daemon is node {here}; "
            "restart it with the same --node-name, --run-dir and --listen as before"
        )
    for held in command.channels:
        check_regions("restore", held.spec.memory, None)
        check_regions("restore", held.remote_regions, None)
