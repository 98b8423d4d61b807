"""This rank's end of a channel, and the regions on it. `Runtime.lock` covers their state."""

import secrets
from collections.abc import Iterable, Sequence

from ranklink import _native
from ranklink._base import faults
from ranklink._channels.drivers.interface import Driver, Opener
from ranklink.errors import Error, StaleHandle, Unavailable
from ranklink.v1 import types_pb2
from ranklink.v1.attach_pb2 import MemoryChanged, PathNote
from ranklink.v1.channel_pb2 import ChannelSpec, MemoryUpdate

_MAX_NOTE_LENGTH = 2048

SpecKey = tuple[int, str, str, int, bool]


def spec_key(channel: ChannelSpec | types_pb2.Channel) -> SpecKey:
    """A channel's key without its endpoints, which only the daemon can work out."""
    return channel.peer, channel.engine, channel.tag, channel.reuse_index, channel.automatic


class Registration:
    """The state behind a `Region`. It outlasts `close` while a peer may still touch the memory."""

    def __init__(self, name: str, memory: _native.Memory) -> None:
        self.name = name
        self.nbytes = memory.nbytes
        self.device = memory.device
        self.memory: _native.Memory | None = memory
        self.token = secrets.randbelow(2**64 - 1) + 1
        self.ends: set[End] = set()
        """The ends on which it is published, or is being withdrawn."""

    def live_memory(self, operation: str) -> _native.Memory:
        if self.memory is None:
            raise StaleHandle(f"{operation}: region {self.name!r} is closed")
        return self.memory

    def drop_memory(self) -> None:
        """An end whose peer is still copying keeps its own reference to the memory."""
        memory, self.memory = self.memory, None
        if memory is not None:
            memory.unshare()

    def describe(self, keys: bytes = b"") -> types_pb2.Region:
        return types_pb2.Region(name=self.name, nbytes=self.nbytes, token=self.token, opaque=keys)


class RemoteRegion:
    """A peer's region, from `Channel.remote`, with `name` and `nbytes`.

    It is valid on that channel only, until the peer withdraws it.
    """

    def __init__(self, end: "End", region: types_pb2.Region) -> None:
        self.name = region.name
        self.nbytes = region.nbytes
        self._token = region.token
        self._keys = b""
        self._end: End | None = end

    def __repr__(self) -> str:
        return f"<RemoteRegion {self.name!r}, {self.nbytes} bytes>"


class End:
    """An end is confirmed by the peer's ready byte, then opened, and released after it fails."""

    def __init__(
        self,
        info: types_pb2.Channel,
        native: _native.Channel,
        driver: Driver,
        opener: Opener,
        descriptors: list[_native.Descriptor],
        key: bytes,
    ) -> None:
        self.info = info
        self.spec_key = spec_key(info)
        self.native = native
        self.driver = driver
        self.is_confirmed = False
        """Whether the peer is known to have its end too."""
        self.is_open = False
        self.is_listed = True
        """Whether the daemon still has the channel."""
        self.has_lost_a_path = False
        """Now or earlier."""
        self.connection = 0
        """The number of its last connection."""
        self.error: Error | None = None
        """Why the channel has ended."""
        self.published: dict[str, Registration] = {}
        self.remote: dict[str, RemoteRegion] = {}
        self._is_released = False
        self._opener: Opener | None = opener
        self._descriptors = descriptors
        self._key = key
        self._refusal: Error | None = None
        self._tls: _native.TlsConnection | None = None
        """Until an encrypted end opens, its first connection."""
        self._successor: _native.Transport | None = None
        """Until the end opens, any connection that has replaced its first."""
        self._initial: Sequence[types_pb2.Region] = ()
        """Until the end opens, the regions that its spec listed."""
        self._unannounced: set[Registration] = set()
        """Published regions that the daemon may not have, or may have without their keys."""
        self._granted: dict[Registration, _native.Memory] = {}
        self._keys: dict[Registration, bytes] = {}

    @property
    def socket(self) -> _native.Descriptor | _native.TlsConnection | None:
        """For the ready byte. None once open, with no data path, or if descriptors ran out."""
        is_complete = len(self._descriptors) == self.driver.descriptor_count(self.info)
        return self._tls or (self._descriptors[-1] if is_complete else None)

    @property
    def socket_failure(self) -> str:
        return self._tls.failure if self._tls else "its connection closed"

    @property
    def is_default(self) -> bool:
        return self.info.automatic and self.is_open

    @property
    def has_transport(self) -> bool:
        return self.is_open and not self._is_released

    @property
    def is_usable(self) -> bool:
        """Whether asking for this channel again should return this end."""
        has_failed = self.info.data_path and self.native.failure() is not None
        return self.is_open and not self.error and not has_failed

    @property
    def is_broken(self) -> bool:
        """A new end that its peer had and then closed is not broken: it may hold messages."""
        if self.is_open:
            return not self.is_usable
        return self.error is not None and (
            not self.is_confirmed or self.native.failure() is not None
        )

    def send_ready(self) -> None:
        """An encrypted end begins its handshake instead, which shows as much."""
        if not isinstance(socket := self.socket, _native.Descriptor):
            return
        if not self.info.encrypted:
            socket.send_ready()
            return
        sockets, self._descriptors = self._descriptors, []
        try:
            self._tls = self.driver.encrypt(self.info, [*range(len(sockets))], sockets, self._key)
        except Unavailable as error:
            self.refuse(error)

    def refuse(self, error: Error) -> None:
        """Makes `open` raise."""
        self._refusal = error

    def confirm(self) -> None:
        self.is_confirmed = True

    def open(self) -> None:
        """Starts the data path. Grant regions first: the peer may be writing to them already."""
        self.is_open, self._initial, info = True, (), self.info
        is_complete = self.socket is not None
        descriptors, self._descriptors = self._descriptors, []
        opener, self._opener = self._opener, None
        successor, self._successor = self._successor, None
        tls, self._tls = self._tls, None
        if not info.data_path:
            message = f"rank {info.peer} had not attached to its daemon when it asked for it"
            failure = Unavailable(f"the channel has no data path: {message}", ranks=[info.peer])
            self.native.close(faults.pack(failure))
        elif self._refusal:
            raise self._refusal
        elif successor:
            self.native.connect(successor)
        elif is_complete and opener:
            first = tls.take() if tls else opener(descriptors)
            self.native.connect(_native.open_healing(first, is_first=True) if info.heals else first)
        else:
            raise Unavailable(
                f"rank {info.rank} has too many open files to take channel {info.name!r}; "
                "raise its limit with `ulimit -n`, or destroy channels that are not needed",
                ranks=[info.rank],
            )

    def reconnect(self, paths: list[int], sockets: list[_native.Descriptor]) -> None:
        if self.info.encrypted:
            connection = self.driver.encrypt(self.info, paths, sockets, self._key).take()
        else:
            connection = self.driver.reconnect(self.info, paths, sockets)
        successor = _native.open_healing(connection, is_first=False)
        if self.is_open:
            self.native.reconnect(successor)
        elif not self._is_released:
            self._successor = successor

    def fail(self, error: Error) -> Error:
        """Returns the first error that ended the channel."""
        self.error = self.error or error
        return self.error

    def unlist(self) -> None:
        self.is_listed = False

    def on_slower_path(self, reason: str, lost: int) -> PathNote:
        """Returns the note for the daemon. `lost` has a bit for each path that is lost now."""
        info = self.info
        if self.driver.is_path_report(lost):
            self.has_lost_a_path = True
            # The latest change comes first, since a long note is cut short.
            notes = self.driver.on_paths_lost(info, lost, reason), info.note
            reason = "; before that, ".join(filter(None, notes))[:_MAX_NOTE_LENGTH]
        info.note = reason
        return PathNote(channel_id=info.id, note=reason, lost_paths=lost)

    def describe(self) -> types_pb2.Channel:
        """The channel with both ends' regions, for a daemon that has restarted."""
        channel = types_pb2.Channel()
        channel.CopyFrom(self.info)
        channel.local_regions.extend(self._initial)
        channel.local_regions.extend(map(self._describe_region, self.published.values()))
        for region in self.remote.values():
            channel.remote_regions.add(
                name=region.name, nbytes=region.nbytes, token=region._token, opaque=region._keys
            )
        return channel

    # The peer's regions.

    def reachable(self, name: str) -> RemoteRegion | None:
        """The peer's region, once it has come with any keys that the transport needs."""
        region = self.remote.get(name)
        return region if region and (region._keys or not self.driver.needs_region_keys) else None

    def on_memory_changed(self, change: MemoryChanged) -> None:
        added = [
            r
            for r in change.add
            if not (known := self.remote.get(r.name)) or known._token != r.token
        ]
        for name in (*change.remove, *(region.name for region in added)):
            if withdrawn := self.remote.pop(name, None):
                withdrawn._end = None
        self.remote.update((region.name, RemoteRegion(self, region)) for region in added)
        for region in change.add if self.driver.needs_region_keys else ():
            self.remote[region.name]._keys = region.opaque
            self.native.learn(region.token, region.opaque)

    # This rank's regions.

    def note_initial_regions(self, specs: Sequence[ChannelSpec]) -> None:
        """The peer has the regions that the spec listed, so `describe` must include them."""
        info = self.info
        for spec in specs:
            is_match = _matches(spec.local, info.local) and _matches(spec.remote, info.remote)
            if is_match or len(specs) == 1:
                self._initial = [*self._initial, *spec.memory]

    def grant(self, region: Registration) -> None:
        if self._hold(region):
            self.published[region.name] = region

    def expose_initial(self, regions: Sequence[Registration]) -> None:
        """Makes any keys for the regions that the spec listed. Follows `open`."""
        if self.driver.needs_region_keys:
            self._make_keys(regions)
            self._unannounced.update(regions)

    def update(self, add: Sequence[Registration], remove: Sequence[Registration]) -> None:
        """If the keys cannot be made, it raises Unavailable and changes nothing."""
        if self.driver.needs_region_keys:
            self._make_keys(add)
        before = {region.name: self.published.get(region.name) for region in (*remove, *add)}
        for region in remove:
            self._withdraw(region)
        for region in add:
            self.grant(region)
        self._unannounced.update(add)
        # A restarted daemon may learn of this change from `describe`, so count it at once.
        self.info.local_version += any(self.published.get(n) is not r for n, r in before.items())

    def describe_update(
        self, add: Iterable[Registration], remove: Iterable[Registration]
    ) -> MemoryUpdate:
        return MemoryUpdate(
            channel_id=self.info.id,
            add=map(self._describe_region, add),
            # A newer region may have the name by now.
            remove=[region.name for region in remove if region.name not in self.published],
        )

    def on_announced(self, update: MemoryUpdate, version: int) -> None:
        self.info.local_version = max(self.info.local_version, version)
        tokens = {region.token for region in update.add}
        self._unannounced -= {region for region in self._unannounced if region.token in tokens}

    def has_announced(self, region: Registration) -> bool:
        return self._publishes(region) and region not in self._unannounced

    def is_revoked(self, region: Registration) -> bool:
        """After a removal: whether the peer has stopped touching the region, or has it again."""
        return self._publishes(region) or self.native.revoke(region.token)

    def forget(self, region: Registration) -> None:
        """After `is_revoked`: lets go of the region's memory."""
        if not self._publishes(region):
            self._granted.pop(region, None)
            self._unannounced.discard(region)
            region.ends.discard(self)

    def forget_all(self) -> None:
        """For when the transport has been released, or will never open."""
        self._is_released, self._opener, self._successor, self._tls = True, None, None, None
        self.published.clear()
        self._descriptors.clear()
        self._keys.clear()
        self.remote.clear()
        for region in list(self._granted):
            self.forget(region)

    def _publishes(self, region: Registration) -> bool:
        return self.published.get(region.name) is region

    def _describe_region(self, region: Registration) -> types_pb2.Region:
        return region.describe(self._keys.get(region, b""))

    def _make_keys(self, regions: Sequence[Registration]) -> None:
        try:
            for region in regions:
                if self._hold(region):
                    self._keys[region] = self.native.expose(region.token)
        except Unavailable:
            for region in regions:
                if not self._publishes(region):
                    self._withdraw(region)
            raise

    def _hold(self, region: Registration) -> bool:
        """Lets the peer use the region, and keeps its memory alive. False if it is closed."""
        if region.memory is not None:
            self._granted[region] = region.memory
            region.ends.add(self)
            self.native.grant(region.token, region.memory)
        return region.memory is not None

    def _withdraw(self, region: Registration) -> None:
        if self._publishes(region):
            del self.published[region.name]
        self._keys.pop(region, None)
        self.native.revoke(region.token)


def _matches(asked: types_pb2.Endpoint, chosen: types_pb2.Endpoint) -> bool:
    """An empty address or port stands for any."""
    return asked.address in ("", chosen.address) and asked.port in (0, chosen.port)
