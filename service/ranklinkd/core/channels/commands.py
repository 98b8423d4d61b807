"""The commands of ChannelService. Each checks its whole batch before it changes anything."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ranklink.errors import Error, StaleHandle
from ranklinkd.core.channels.creation import Creation
from ranklinkd.core.channels.endpoints import candidates, check_port, choose_route
from ranklinkd.core.channels.reuse import Batch
from ranklinkd.core.channels.syncs import Syncs
from ranklinkd.core.context import Context
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.membership.quotas import Quotas
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records.events import (
    CloseEndpointPair,
    CreateChannels,
    DestroyChannels,
    Listen,
    UpdateMemory,
)
from ranklinkd.core.records.reports import Listening
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.core.state.regions import Growth
from ranklinkd.core.state.tables import End, Lease
from ranklinkd.core.work import Steps

BatchCommand = CreateChannels | UpdateMemory | DestroyChannels | CloseEndpointPair


@dataclass(eq=False, repr=False)
class Channels:
    _context: Context
    _links: Links
    _listeners: Listeners
    _pairing: Pairing
    _syncs: Syncs
    _diagnoser: Diagnoser
    _quotas: Quotas

    def listen(self, call: int, lease: Lease, command: Listen) -> None:
        endpoint = candidates("listen", "endpoint", lease, lease.rank, command.endpoint)[0].endpoint
        address = endpoint.socket_address

        def answer(error: Error | None) -> None:
            listening = Listening(endpoint, self._listeners.holders(address))
            self._context.reply(call, error or listening)

        if command.release:
            lease.listening.discard(address)
            self._listeners.release(address, lease)
            answer(None)
        else:
            check_port("listen", "endpoint", lease, endpoint, self._listeners)
            self._quotas.check_listeners("listen", lease, [address])
            lease.listening.add(address)
            self._listeners.hold(address, lease, lease.user, answer)

    def start(self, call: int, lease: Lease, command: BatchCommand) -> None:
        deadline = self._context.now + command.timeout
        match command:
            case CreateChannels():
                steps = self._create(call, lease, command, deadline)
            case UpdateMemory():
                steps = self._update_memory(call, lease, command, deadline)
            case DestroyChannels():
                ends = (lease.ready.get(channel_id) for channel_id in command.ids)
                steps = self._destroy(call, lease, ends, deadline)
            case CloseEndpointPair():
                steps = self._destroy(call, lease, _ends_of_pair(lease, command), deadline)
        self._context.serve(call, lease.generation.id, steps)

    def _create(
        self, call: int, lease: Lease, command: CreateChannels, deadline: float
    ) -> Steps[None]:
        batch = Batch(lease, self._listeners)
        yield from batch.add(command.specs)
        if error := lease.generation.gone.get(lease.rank):
            raise error.reworded(str(error))
        channels, regions = len(batch.new_keys), batch.regions.total
        with self._quotas.reserve("create_channel", lease, channels=channels, regions=regions):
            self._quotas.check_listeners("create_channel", lease, batch.addresses)
            parts = self._links, self._pairing, self._syncs, self._diagnoser, self._quotas
            creation = Creation(call, lease, self._context, *parts)
            yield from creation.start(batch.items, deadline, brief=command.brief)

    def _destroy(
        self, call: int, lease: Lease, ends: Iterable[End | None], deadline: float
    ) -> Steps[None]:
        nodes = set()
        for end in ends:
            if end:
                self._pairing.destroy(end)
                nodes.add(lease.generation.node_of(end.peer))
            yield
        self._syncs.reply(call, None, lease.generation, nodes, deadline)

    def _update_memory(
        self, call: int, lease: Lease, command: UpdateMemory, deadline: float
    ) -> Steps[None]:
        ends, growth = [], Growth("update_mem")
        for update in command.updates:
            end = lease.ready.get(update.channel_id)
            if end is None:
                raise StaleHandle(
                    f"update_mem: rank {lease.rank} has no channel {update.channel_id!r}; "
                    "it was destroyed, or its peer has gone"
                )
            ends.append(end)
            yield from growth.check(end, end.local, update.add, update.remove)
            yield
        versions, nodes = [], set()
        with self._quotas.reserve("update_mem", lease, channels=0, regions=growth.total):
            for end, update in zip(ends, command.updates, strict=True):
                yield from self._pairing.publish(end, update.add, update.remove)
                versions.append(end.local.version)
                # Also when nothing changed: this may be the retry of a call that timed out.
                nodes.add(lease.generation.node_of(end.peer))
                yield
        self._syncs.reply(call, versions, lease.generation, nodes, deadline)


def _ends_of_pair(lease: Lease, command: CloseEndpointPair) -> Iterator[End]:
    spec = ChannelSpec(command.peer, "", local=command.local, remote=command.remote)
    primary = choose_route("close", lease, spec).paths[0]
    if pair := lease.pairs.get(command.peer, {}).get((primary.local, primary.remote)):
        yield from (end for end in pair.ends() if not end.key.automatic)
