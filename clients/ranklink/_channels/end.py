"""This rank's end of a channel, and the regions on it. `Member.lock` covers their state."""

import secrets
from collections.abc import Sequence

from ranklink import _native
from ranklink._base import faults
from ranklink.errors import Error, StaleHandle, Unavailable
from ranklink.v1 import types_pb2
from ranklink.v1.attach_pb2 import MemoryChanged
from ranklink.v1.channel_pb2 import ChannelSpec


class Registration:
    """A region's life. It outlasts `close` for as long as any peer may still touch the memory."""

    def __init__(self, name: str, memory: _native.Memory) -> None:
        self.name = name
        self.nbytes = memory.nbytes
        self.memory: _native.Memory | None = memory
        self.token = secrets.randbelow(2**64 - 1) + 1
        self.ends: set[End] = set()
        """Where it is published, or is being withdrawn."""

    def live_memory(self, operation: str) -> _native.Memory:
        if self.memory is None:
            raise StaleHandle(f"{operation}: region {self.name!r} is closed")
        return self.memory

    def retire(self) -> None:
        """Lets go of the memory. An end on which a peer is still copying keeps it alive."""
        memory, self.memory = self.memory, None
        if memory is not None:
            memory.unshare()

    def describe(self, keys: bytes = b"") -> types_pb2.Region:
        return types_pb2.Region(name=self.name, nbytes=self.nbytes, token=self.token, opaque=keys)


class RemoteRegion:
    """Memory that the peer has published on a channel. It dies when the peer withdraws it."""

    def __init__(self, end: "End", region: types_pb2.Region) -> None:
        self.name = region.name
        self.nbytes = region.nbytes
        self._token = region.token
        self._keys = b""
        self._end: End | None = end

    def __repr__(self) -> str:
        return f"<RemoteRegion {self.name!r}, {self.nbytes} bytes>"


def likeness(channel: ChannelSpec | types_pb2.Channel) -> tuple[object, ...]:
    """A channel's key, less the endpoints that only the daemon can work out."""
    return channel.peer, channel.engine, channel.tag, channel.reuse_index, channel.automatic


def _names(asked: types_pb2.Endpoint, chosen: types_pb2.Endpoint) -> bool:
    """An empty address or port stands for any."""
    return asked.address in ("", chosen.address) and asked.port in (0, chosen.port)


class End:
    def __init__(
        self,
        info: types_pb2.Channel,
        native: _native.Channel,
        descriptors: list[_native.Descriptor],
        rdma: list[tuple[_native.RdmaPath, int]],
    ) -> None:
        self.info = info
        self.likeness = likeness(info)
        self.native = native
        self.is_confirmed = False
        """Whether the peer is known to have its end too."""
        self.is_open = False
        self.is_listed = True
        """Whether the daemon has it."""
        self.is_released = False
        self.error: Error | None = None
        """Why it has ended."""
        self.published: dict[str, Registration] = {}
        self.unannounced: set[Registration] = set()
        """Those of which the daemon may not have heard, or not with their keys."""
        self.remote: dict[str, RemoteRegion] = {}
        self._offered: Sequence[types_pb2.Region] = ()
        self._weights = [path.weight for path in info.paths[:]] or [1]
        self._descriptors = descriptors
        self._rdma = rdma
        self._granted: dict[Registration, _native.Memory] = {}
        self._keys: dict[Registration, bytes] = {}

    @property
    def socket(self) -> _native.Descriptor | None:
        """Until it opens. None if there is no data path, or there was no room for it."""
        expected = {"shm": 2, "rdma": 1}.get(self.info.transport, len(self._weights))
        return self._descriptors[-1] if len(self._descriptors) == expected else None

    @property
    def is_rdma(self) -> bool:
        return self.info.transport == "rdma"

    @property
    def is_lane(self) -> bool:
        return self.info.automatic and self.is_open

    @property
    def is_usable(self) -> bool:
        """Whether asking for this channel again should return this end."""
        has_broken = self.info.data_path and self.native.failure() is not None
        return self.is_open and not self.error and not has_broken

    @property
    def is_dud(self) -> bool:
        """A new end that has closed is no dud if the peer had it: it may hold messages."""
        if self.is_open:
            return not self.is_usable
        return self.error is not None and (
            not self.is_confirmed or self.native.failure() is not None
        )

    def note_offer(self, specs: Sequence[ChannelSpec]) -> None:
        """The peer has the regions that were asked with, so a restart must not withdraw them."""
        for spec in specs:
            is_named = _names(spec.local, self.info.local) and _names(spec.remote, self.info.remote)
            if is_named or len(specs) == 1:
                self._offered = [*self._offered, *spec.memory]

    def describe(self) -> types_pb2.Channel:
        channel = types_pb2.Channel()
        channel.CopyFrom(self.info)
        channel.local_regions.extend(self._offered)
        channel.local_regions.extend(map(self.describe_region, self.published.values()))
        for region in self.remote.values():
            channel.remote_regions.add(
                name=region.name, nbytes=region.nbytes, token=region._token, opaque=region._keys
            )
        return channel

    def describe_region(self, region: Registration) -> types_pb2.Region:
        return region.describe(self._keys.get(region, b""))

    def has_announced(self, region: Registration) -> bool:
        return self.published.get(region.name) is region and region not in self.unannounced

    def reachable(self, name: str) -> RemoteRegion | None:
        """The peer's region, once it has come with all that this transport needs."""
        region = self.remote.get(name)
        return region if region and (region._keys or not self.is_rdma) else None

    def open(self) -> None:
        """Starts the data path. Grant regions first: the peer may be writing to them already."""
        self.is_open, self._offered, info = True, (), self.info
        is_whole = self.socket is not None
        descriptors, self._descriptors = self._descriptors, []
        rdma, self._rdma = self._rdma, []
        if not info.data_path:
            message = f"rank {info.peer} had not attached to its daemon when it asked for it"
            failure = Unavailable(f"the channel has no data path: {message}", ranks=[info.peer])
            self.native.close(faults.pack(failure))
        elif is_whole and info.transport == "shm":
            self.native.connect(_native.open_shm(*descriptors))
        elif is_whole and self.is_rdma:
            self.native.connect(_native.open_rdma(rdma, *descriptors))
        elif is_whole:
            self.native.connect(
                _native.open_tcp(list(zip(descriptors, self._weights, strict=True)))
            )
        else:
            raise Unavailable(
                f"rank {info.rank} has too many open files to take channel {info.name!r}; "
                "raise its limit with `ulimit -n`, or destroy channels that are not needed",
                ranks=[info.rank],
            )

    def follow(self, change: MemoryChanged) -> None:
        added = [
            r
            for r in change.add
            if not (known := self.remote.get(r.name)) or known._token != r.token
        ]
        for name in (*change.remove, *(region.name for region in added)):
            if withdrawn := self.remote.pop(name, None):
                withdrawn._end = None
        self.remote.update((region.name, RemoteRegion(self, region)) for region in added)
        for region in change.add if self.is_rdma else ():
            self.remote[region.name]._keys = region.opaque
            self.native.learn(region.token, region.opaque)

    def grant(self, region: Registration) -> None:
        if self._hold(region):
            self.published[region.name] = region

    def expose(self, regions: Sequence[Registration]) -> None:
        """Registers regions with the NICs. If that raises Unavailable, no new one stays so."""
        try:
            for region in regions if self.is_rdma else ():
                if self._hold(region):
                    self._keys[region] = self.native.expose(region.token)
        except Unavailable:
            for region in regions:
                if self.published.get(region.name) is not region:
                    self.withdraw(region)
            raise

    def _hold(self, region: Registration) -> bool:
        """False if the region is closed."""
        if region.memory is not None:
            self._granted[region] = region.memory
            region.ends.add(self)
            self.native.grant(region.token, region.memory)
        return region.memory is not None

    def withdraw(self, region: Registration) -> None:
        if self.published.get(region.name) is region:
            del self.published[region.name]
        self._keys.pop(region, None)
        self.native.revoke(region.token)

    def is_revoked(self, region: Registration) -> bool:
        """After `withdraw`: whether the peer has stopped touching the region."""
        return self.published.get(region.name) is region or self.native.revoke(region.token)

    def forget(self, region: Registration) -> None:
        """After `is_revoked`: lets go of the region's memory."""
        if self.published.get(region.name) is not region:
            self._granted.pop(region, None)
            self.unannounced.discard(region)
            region.ends.discard(self)

    def forget_all(self) -> None:
        """For when the transport has been released, or will never open."""
        self.is_released = True
        self.published.clear()
        self._descriptors.clear()
        self._rdma.clear()
        self._keys.clear()
        self.remote.clear()
        for region in list(self._granted):
            self.forget(region)
