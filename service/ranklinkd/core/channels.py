"""The commands of ChannelService. Each checks its whole batch before it changes anything."""

from ranklink.errors import Error, InvalidArgument, StaleHandle, Unavailable
from ranklinkd.core import limits
from ranklinkd.core.context import Context
from ranklinkd.core.creation import Creation
from ranklinkd.core.diagnosing import Diagnosing
from ranklinkd.core.endpoints import candidates, choose_route
from ranklinkd.core.events import (
    CloseEndpointPair,
    CreateChannels,
    DestroyChannels,
    Listen,
    UpdateMemory,
)
from ranklinkd.core.links import Links
from ranklinkd.core.listeners import Listeners
from ranklinkd.core.memory import check_regions
from ranklinkd.core.model import End, Lease
from ranklinkd.core.pairing import Pairing
from ranklinkd.core.quotas import Quotas
from ranklinkd.core.reports import Listening
from ranklinkd.core.syncs import Syncs
from ranklinkd.core.values import ChannelKey, ChannelSpec, Endpoint, Route, Transport

_AUTOMATIC_TAG = "default"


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

    def create(self, call: int, lease: Lease, command: CreateChannels) -> None:
        batch = [(*self._resolve(lease, spec), spec) for spec in command.specs]
        wishes: dict[ChannelKey, Transport] = {}
        new: dict[ChannelKey, Route] = {}
        regions = 0
        for key, route, spec in batch:
            end = lease.find(key)
            if end is None:
                new[key] = route
            if spec.memory:
                regions += end.local.growth(spec.memory) if end else len(spec.memory)
                check_regions("create_channel", spec.memory, end.local if end else None)
            if spec.transport:
                held = end and (end.transport or end.wish)
                expected = wishes.setdefault(key, held or spec.transport)
                if spec.transport != expected:
                    raise InvalidArgument.of(
                        "create_channel",
                        "transport",
                        spec.transport.value,
                        f"{expected.value!r}, which channel {key.name!r} already has; "
                        "use another tag or reuse_index for a second channel",
                    )
        self._quotas.check_holdings("create_channel", lease, channels=len(new), regions=regions)
        endpoints = {path.local for route in new.values() for path in route.paths}
        addresses = (endpoint.socket_address for endpoint in endpoints)
        self._quotas.check_listeners("create_channel", lease, addresses)
        creation = Creation(
            call, self._context, self._links, self._pairing, self._syncs, self._diagnosing
        )
        creation.start(lease, batch, command.timeout, brief=command.brief)

    def _resolve(self, lease: Lease, spec: ChannelSpec) -> tuple[ChannelKey, Route]:
        operation, generation = "create_channel", lease.generation
        if spec.automatic:
            if spec != ChannelSpec(spec.peer, "", transport=spec.transport, automatic=True):
                raise InvalidArgument.of(
                    operation, "automatic", True, "only peer and transport to be set with it"
                )
            spec = spec._replace(tag=_AUTOMATIC_TAG)
        if not 0 < len(spec.tag.encode()) <= limits.TAG_BYTES:
            expected = f"text of 1 to {limits.TAG_BYTES} bytes, not {len(spec.tag.encode())}"
            raise InvalidArgument.of(operation, "tag", spec.tag, expected)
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

    def destroy(self, call: int, lease: Lease, command: DestroyChannels) -> None:
        ends = [lease.ready[id_] for id_ in dict.fromkeys(command.ids) if id_ in lease.ready]
        self._destroy(call, lease, ends, command.timeout)

    def close_pair(self, call: int, lease: Lease, command: CloseEndpointPair) -> None:
        spec = ChannelSpec(command.peer, "", local=command.local, remote=command.remote)
        primary = choose_route("close", lease, spec).paths[0]
        pair = lease.pairs.get(command.peer, {}).get((primary.local, primary.remote))
        ends = [end for end in pair.ends() if not end.key.automatic] if pair else []
        self._destroy(call, lease, ends, command.timeout)

    def _destroy(self, call: int, lease: Lease, ends: list[End], timeout: float) -> None:
        for end in ends:
            self._pairing.destroy(end)
        targets = (lease.generation.target_of(end.peer) for end in ends)
        self._syncs.reply(call, None, targets, timeout)

    def update_memory(self, call: int, lease: Lease, command: UpdateMemory) -> None:
        ends, regions = [], 0
        for update in command.updates:
            end = lease.ready.get(update.channel_id)
            if end is None:
                raise StaleHandle(
                    f"update_mem: rank {lease.rank} has no channel {update.channel_id!r}; "
                    "it was destroyed, or its peer has gone"
                )
            check_regions("update_mem", update.add, end.local)
            ends.append(end)
            regions += end.local.growth(update.add, update.remove)
        self._quotas.check_holdings("update_mem", lease, channels=0, regions=regions)
        versions = []
        for end, update in zip(ends, command.updates, strict=True):
            self._pairing.publish(end, update.add, update.remove)
            versions.append(end.local.version)
        # Also when nothing changed: this may be the retry of a call that timed out.
        targets = (lease.generation.target_of(end.peer) for end in ends)
        self._syncs.reply(call, versions, targets, command.timeout)
