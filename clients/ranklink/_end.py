"""This rank's end of a channel, and the regions on it. `Member.lock` covers their state."""

import secrets

from ranklink import _faults, _native
from ranklink.errors import Error, StaleHandle, Unavailable
from ranklink.v1 import types_pb2
from ranklink.v1.attach_pb2 import MemoryChanged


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

    def describe(self) -> types_pb2.Region:
        return types_pb2.Region(name=self.name, nbytes=self.nbytes, token=self.token)


class RemoteRegion:
    """Memory that the peer has published on a channel. It dies when the peer withdraws it."""

    def __init__(self, end: "End", region: types_pb2.Region) -> None:
        self.name = region.name
        self.nbytes = region.nbytes
        self._token = region.token
        self._end: End | None = end

    def __repr__(self) -> str:
        return f"<RemoteRegion {self.name!r}, {self.nbytes} bytes>"


class End:
    def __init__(
        self,
        info: types_pb2.Channel,
        native: _native.Channel,
        descriptors: list[_native.Descriptor],
    ) -> None:
        self.info = info
        self.native = native
        self.is_open = False
        self.error: Error | None = None
        """Why it has ended."""
        self.hung_up_at = 0.0
        self.published: dict[str, Registration] = {}
        self.remote: dict[str, RemoteRegion] = {}
        self._descriptors = descriptors
        self._granted: dict[Registration, _native.Memory] = {}

    def open(self) -> None:
        """Starts the data path. Grant regions first: the peer may be writing to them already."""
        self.is_open, info = True, self.info
        descriptors, self._descriptors = self._descriptors, []
        if not info.data_path:
            message = f"rank {info.peer} had not attached to its daemon when it asked for it"
            failure = Unavailable(f"the channel has no data path: {message}", ranks=[info.peer])
            self.native.close(_faults.pack(failure))
        elif info.transport == "shm" and len(descriptors) == 2:
            self.native.connect_shm(*descriptors)
        elif info.transport == "tcp" and len(descriptors) == 1:
            self.native.connect_tcp(*descriptors)
        else:
            raise Unavailable(
                f"rank {info.rank} has too many open files to take channel {info.name!r}; "
                "raise its limit with `ulimit -n`, or destroy channels that are not needed",
                ranks=[info.rank],
            )

    def follow(self, change: MemoryChanged) -> None:
        for name in (*change.remove, *(region.name for region in change.add)):
            if withdrawn := self.remote.pop(name, None):
                withdrawn._end = None
        self.remote.update((region.name, RemoteRegion(self, region)) for region in change.add)

    def grant(self, region: Registration) -> None:
        if region.memory is not None:
            self.published[region.name] = region
            self._granted[region] = region.memory
            region.ends.add(self)
            self.native.grant(region.token, region.memory)

    def withdraw(self, region: Registration) -> None:
        if self.published.get(region.name) is region:
            del self.published[region.name]
        self.native.revoke(region.token)

    def is_revoked(self, region: Registration) -> bool:
        """After `withdraw`: whether the peer has stopped touching the region."""
        return self.published.get(region.name) is region or self.native.revoke(region.token)

    def forget(self, region: Registration) -> None:
        """After `is_revoked`: lets go of the region's memory."""
        if self.published.get(region.name) is not region:
            self._granted.pop(region, None)
            region.ends.discard(self)

    def forget_all(self) -> None:
        """For when the transport has been released."""
        self.published.clear()
        self._descriptors.clear()
        self.remote.clear()
        for region in list(self._granted):
            self.forget(region)
