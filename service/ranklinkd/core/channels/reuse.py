"""Create or reuse: resolves a request, with its tag and reuse index, to a channel's key.

A rank that already holds an end with that key gets the same end again. The reuse index is just
part of the key, so indexes may be sparse and destroying one channel renumbers no other.
"""

from typing import NamedTuple

from ranklink.errors import InvalidArgument
from ranklinkd.core import limits
from ranklinkd.core.channels.endpoints import check_port, choose_route
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Address, ChannelKey, ChannelSpec, Route
from ranklinkd.core.state.regions import Growth
from ranklinkd.core.state.tables import End, Lease
from ranklinkd.core.transports.registry import DRIVERS
from ranklinkd.core.work import Steps, chunks

_OPERATION = "create_channel"
_DEFAULT_CHANNEL_TAG = "default"
_SPECS_PER_STEP = 8


class Resolved(NamedTuple):
    key: ChannelKey
    route: Route
    spec: ChannelSpec


class Batch:
    """The specs of one CreateChannels call, checked, and what the call would add to its lease."""

    def __init__(self, lease: Lease, listeners: Listeners) -> None:
        self.items: list[Resolved] = []
        self.new_keys: set[ChannelKey] = set()
        self.addresses: set[Address] = set()
        """Where the new ends would listen."""
        self.regions = Growth(_OPERATION)
        self._lease = lease
        self._listeners = listeners
        self._transports: dict[ChannelKey, str] = {}

    def add(self, specs: tuple[ChannelSpec, ...]) -> Steps[None]:
        for chunk in chunks(specs, _SPECS_PER_STEP):
            for spec in chunk:
                key, route = self._resolve(spec)
                self.items.append(Resolved(key, route, spec))
                reused = self._lease.find(key)
                if reused is None:
                    self.new_keys.add(key)
                    self.addresses.update(path.local.socket_address for path in route.paths)
                if spec.transport:
                    self._check_transport(key, reused, spec.transport)
                if spec.memory:
                    published = reused.local if reused else None
                    yield from self.regions.check(key, published, spec.memory)
            yield

    def _resolve(self, spec: ChannelSpec) -> tuple[ChannelKey, Route]:
        lease, generation = self._lease, self._lease.generation
        if spec.automatic:
            if spec != ChannelSpec(spec.peer, "", transport=spec.transport, automatic=True):
                expected = "only peer and transport to be set with it"
                raise InvalidArgument.of(_OPERATION, "automatic", True, expected)
            spec = spec._replace(tag=_DEFAULT_CHANNEL_TAG)
        limits.check_text(_OPERATION, "tag", spec.tag, limits.TAG_BYTES)
        route = choose_route(_OPERATION, lease, spec)
        local, remote = route.paths[0].local, route.paths[0].remote
        if spec.local:
            check_port(_OPERATION, "local", lease, local, self._listeners)
        if spec.transport:
            DRIVERS[spec.transport].check_request(generation.roster, lease.rank, spec.peer)
        if error := generation.gone.get(spec.peer):
            raise error.reworded(str(error))
        return ChannelKey.of(generation.id, lease.rank, spec, local, remote), route

    def _check_transport(self, key: ChannelKey, reused: End | None, requested: str) -> None:
        """The transport is not part of the key, so reuse cannot change it."""
        held = reused and (reused.transport or reused.requested_transport)
        expected = self._transports.setdefault(key, held or requested)
        if requested != expected:
            raise InvalidArgument.of(
                _OPERATION,
                "transport",
                requested,
                f"{expected!r}, which channel {key.name!r} already has; "
                "use another tag or reuse_index for a second channel",
            )


def find_or_add(lease: Lease, item: Resolved, now: float) -> tuple[End, bool]:
    """The lease's end for the key, and whether it is new."""
    if end := lease.find(item.key):
        return end, False
    spec = item.spec
    end = End(lease, item.key, spec.transport, item.route, requested_at=now)
    end.names_endpoints = bool(spec.local or spec.remote)
    end.local.update(1, spec.memory)
    lease.add(end)
    return end, True
