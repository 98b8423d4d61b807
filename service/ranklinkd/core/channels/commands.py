"""The commands of ChannelService. Each checks its whole batch before it changes anything."""

from collections.abc import Iterable, Iterator

from ranklink.errors import Error, InvalidArgument, StaleHandle, Unavailable
from ranklinkd.core import limits
from ranklinkd.core.channels.creation import Creation
from ranklinkd.core.channels.endpoints import candidates, choose_route
from ranklinkd.core.channels.syncs import Syncs
from ranklinkd.core.context import Context
from ranklinkd.core.diagnosis.inquiries import Diagnosing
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
from ranklinkd.core.records.values import (
    Address,
    ChannelKey,
    ChannelSpec,
    Endpoint,
    Route,
    Transport,
)
from ranklinkd.core.state.regions import Growth
from ranklinkd.core.state.tables import End, Lease
from ranklinkd.core.work import Steps, chunks

Batch = CreateChannels | UpdateMemory | DestroyChannels | CloseEndpointPair

_AUTOMATIC_TAG = "default"
_CHECKED_PER_STEP = 8


class Channels:
    def __init__(
        self,
        context: Context,
        links: Links,
        listeners: Listeners,
        pairing: Pairing,
        syncs: Syncs,
        diagnosing: Diagnosing,
        quotas: Quotas,
    ) -> None:
        self._quotas = quotas
        self._diagnosing = diagnosing
        self._context = context
        self._links = links
        self._listeners = listeners
        self._pairing = pairing
        self._syncs = syncs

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
            self._check_port("listen", "endpoint", lease, endpoint)
            self._quotas.check_listeners("listen", lease, [address])
            lease.listening.add(address)
            self._listeners.hold(address, lease, lease.user, answer)

    def start(self, call: int, lease: Lease, command: Batch) -> None:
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
        batch = []
        wishes: dict[ChannelKey, Transport] = {}
        new: set[ChannelKey] = set()
        addresses: set[Address] = set()
        growth = Growth("create_channel")
        for chunk in chunks(command.specs, _CHECKED_PER_STEP):
            for spec in chunk:
                key, route = self._resolve(lease, spec)
                batch.append((key, route, spec))
                end = lease.find(key)
                if end is None:
                    new.add(key)
                    addresses.update(path.local.socket_address for path in route.paths)
                if spec.transport:
                    held = end and (end.transport or end.wish)
                    _check_transport(key, spec, wishes.setdefault(key, held or spec.transport))
                if spec.memory:
                    yield from growth.check(key, end.local if end else None, spec.memory)
            yield
        if error := lease.generation.gone.get(lease.rank):
            raise error.reworded(str(error))
        with self._quotas.reserve("create_channel", lease, channels=len(new), regions=growth.total):
            self._quotas.check_listeners("create_channel", lease, addresses)
            parts = self._links, self._pairing, self._syncs, self._diagnosing, self._quotas
            creation = Creation(call, lease, self._context, *parts)
            yield from creation.start(batch, deadline, brief=command.brief)

    def _resolve(self, lease: Lease, spec: ChannelSpec) -> tuple[ChannelKey, Route]:
        operation, generation = "create_channel", lease.generation
        if spec.automatic:
            if spec != ChannelSpec(spec.peer, "", transport=spec.transport, automatic=True):
                raise InvalidArgument.of(
                    operation, "automatic", True, "only peer and transport to be set with it"
                )
            spec = spec._replace(tag=_AUTOMATIC_TAG)
        limits.check_text(operation, "tag", spec.tag, limits.TAG_BYTES)
        route = choose_route(operation, lease, spec)
        local, remote = route.paths[0].local, route.paths[0].remote
        if spec.local:
            self._check_port(operation, "local", lease, local)
        if spec.transport is Transport.SHM:
            self._check_is_local(lease, spec)
        if error := generation.gone.get(spec.peer):
            raise error.reworded(str(error))
        return ChannelKey.of(generation.id, lease.rank, spec, local, remote), route

    def _check_port(self, operation: str, parameter: str, lease: Lease, local: Endpoint) -> None:
        generation = lease.generation
        own = (
            *generation.roster.site_of(lease.rank).endpoints,
            *(each.endpoint for each in generation.routes.interfaces(lease.rank)),
        )
        if local.socket_address not in (endpoint.socket_address for endpoint in own):
            self._listeners.check_port(operation, parameter, local)

    def _check_is_local(self, lease: Lease, spec: ChannelSpec) -> None:
        if (node := lease.generation.node_of(spec.peer)) != self._context.node:
            raise Unavailable(
                f"create_channel: shm needs both ranks on one node, but rank {lease.rank} is on "
                f"{self._context.node} and rank {spec.peer} on {node}; ask for tcp, or leave the "
                "choice to the daemon",
                ranks=[spec.peer],
                node=node,
            )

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


def _check_transport(key: ChannelKey, spec: ChannelSpec, expected: Transport) -> None:
    if spec.transport and spec.transport != expected:
        raise InvalidArgument.of(
            "create_channel",
            "transport",
            spec.transport.value,
            f"{expected.value!r}, which channel {key.name!r} already has; "
            "use another tag or reuse_index for a second channel",
        )
