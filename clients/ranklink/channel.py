"""A connection between two ranks, for messages, one-sided transfers and notifies."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._base import checks, faults
from ranklink._channels.end import End, RemoteRegion
from ranklink._channels.region_table import MAX_NAME_LENGTH
from ranklink._lifecycle.member import Member
from ranklink._ops.running_transfer import Transfer
from ranklink.endpoint import Endpoint
from ranklink.errors import Error, InvalidArgument, StaleHandle
from ranklink.region import BaseRegion, listed, open_registrations, registration_of
from ranklink.work import Work

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class BaseChannel:
    def __init__(self, member: Member, end: End, reused: bool) -> None:
        self._member = member
        self._end = end
        self._native = end.native
        info = end.info
        self.id = info.id
        """The same at both ends. A channel that is destroyed and created again has a new one."""
        self.name = info.name
        """`{tag}_{lower rank}_{higher rank}`, then `_{reuse_index}` unless that is 0."""
        self.peer = info.peer
        self.role = info.role
        """`server` at the lower rank, and `client` at the higher."""
        self.transport = info.transport
        self.encrypted = info.encrypted
        """Whether its bytes travel inside TLS. Shared memory never does."""
        self.engine = info.engine
        self.tag = info.tag
        self.reuse_index = info.reuse_index
        self.reused = reused
        """Whether the call that returned this handle found the channel already open."""

    @property
    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        """This rank's endpoint and the peer's."""
        return Endpoint._from_wire(self._end.info.local), Endpoint._from_wire(self._end.info.remote)

    @property
    def device_path(self) -> str:
        """`direct` if a NIC reaches device memory, and `staged` if the bytes pass through the host.

        It becomes `staged` when the channel has lost its last such NIC.
        """
        return self._end.driver.device_path(self._end.info)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseChannel) and other._end is self._end

    def __hash__(self) -> int:
        return hash(self._end)

    def __repr__(self) -> str:
        return f"<Channel {self.name!r} to rank {self.peer}, {self.role}, {self.transport}>"

    def _update_mem(self, add: object, remove: object, timeout: float | None) -> Steps[None]:
        member, operation = self._member, "update_mem"
        member.runtime.check(operation)
        deadline = member.job.setup_deadline(operation, timeout)
        added = open_registrations(member, operation, "add", add)
        removed = []
        for entry in listed(operation, "remove", remove):
            if not isinstance(entry, str):
                removed.append(registration_of(member, operation, "an entry of remove", entry))
            elif named := member.regions.get(
                checks.text(operation, "an entry of remove", entry, MAX_NAME_LENGTH)
            ):
                removed.append(named)
        yield from member.publisher.await_devices(operation, added, deadline)
        yield from member.publisher.update(self._end, added, removed, deadline)

    def _destroy(self, timeout: float | None, *, after_failure: bool = False) -> Steps[None]:
        return self._member.destroyer.destroy([self._end], timeout, after_failure=after_failure)


class Channel(BaseChannel):
    """One end of a channel, from `Group.create_channel`. Handles to one channel are equal.

    It has the `peer`, `tag`, `reuse_index`, `engine` and `transport` that it was made with.
    Operations take effect in the order of their calls, also with `async_op`.

    A `Mismatch`, a dropped connection, or a time-out of a transfer that has started breaks the
    channel: later transfers raise the first error, at both ends. To recover, create it again.
    """

    def update_mem(
        self,
        add: Iterable[BaseRegion] = (),
        remove: Iterable[BaseRegion | str] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Publishes and withdraws regions; `remove` also takes names. The peer calls nothing."""
        run(self._update_mem(add, remove, timeout))

    def remote(self, name: str, *, timeout: float | None = None) -> RemoteRegion:
        """Waits until the peer has published a region of that name, and returns it."""
        return run(self._member.publisher.remote(self._end, name, timeout))

    def destroy(self, *, timeout: float | None = None) -> None:
        """Finishes pending sends, then ends the channel at both ranks.

        `with` does the same, but does not wait for sends if an exception leaves the block.
        """
        run(self._destroy(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, _traceback: object) -> None:
        run(self._destroy(None, after_failure=faults.is_failure(raised)))

    # The transfers repeat themselves, since a shared wrapper would add a tenth to a small one's
    # time. So would keyword-only arguments, which keep CPython from specialising a call.

    def send(self, buffer: object, timeout: float | None = None, async_op: bool = False) -> Any:
        """Returns when the buffer can be reused. A message that is not eager awaits its receive."""
        pending = self._native.send(buffer, timeout, async_op)
        return pending and self._run_transfer(pending, timeout, async_op)

    def recv(self, buffer: object, timeout: float | None = None, async_op: bool = False) -> Any:
        """Receives the next message. Raises `Mismatch` unless it has the buffer's size and dtype.

        After a time-out, the next call gets the message.
        """
        pending = None
        try:
            pending = self._native.recv(buffer, timeout, async_op)
            return pending and self._run_transfer(pending, timeout, async_op)
        except BaseException:
            self._native.undo(buffer, pending)
            raise

    def put(
        self,
        buffer: object,
        remote: RemoteRegion,
        offset: int = 0,
        notify: int | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Writes the buffer `offset` bytes into the peer's region, and returns once it is there.

        With `notify`, it then adds one to that slot. Puts and gets ignore the dtype.
        """
        if type(remote) is not RemoteRegion or remote._end is not self._end:
            raise self._refuse("put", remote)
        pending = self._native.put(
            buffer, remote._token, remote.nbytes, offset, notify, timeout, async_op
        )
        return pending and self._run_transfer(pending, timeout, async_op)

    def get(
        self,
        buffer: object,
        remote: RemoteRegion,
        offset: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fills the buffer from `offset` bytes into the peer's region. It sees earlier puts."""
        if type(remote) is not RemoteRegion or remote._end is not self._end:
            raise self._refuse("get", remote)
        pending = self._native.get(
            buffer, remote._token, remote.nbytes, offset, None, timeout, async_op
        )
        return pending and self._run_transfer(pending, timeout, async_op)

    def put_batch(
        self,
        region: BaseRegion,
        remote: RemoteRegion,
        local_offsets: "ArrayLike",
        remote_offsets: "ArrayLike",
        lengths: "ArrayLike",
        *,
        notify: int | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Many puts from a local region, which need not be published, in one native call.

        The offsets and lengths are integer arrays of one length, in bytes. Entries that overlap
        land in no set order.
        """
        batch = self._batch("put_batch", region, remote, local_offsets, remote_offsets, lengths)
        pending = self._native.put_batch(*batch, notify, timeout, async_op)
        return pending and self._run_transfer(pending, timeout, async_op)

    def get_batch(
        self,
        region: BaseRegion,
        remote: RemoteRegion,
        local_offsets: "ArrayLike",
        remote_offsets: "ArrayLike",
        lengths: "ArrayLike",
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Many gets into a local region, with arguments as in `put_batch`."""
        batch = self._batch("get_batch", region, remote, local_offsets, remote_offsets, lengths)
        pending = self._native.get_batch(*batch, None, timeout, async_op)
        return pending and self._run_transfer(pending, timeout, async_op)

    def notify(self, slot: int, timeout: float | None = None, async_op: bool = False) -> Any:
        """Adds one to the peer's slot (0 to 63), once this channel's earlier puts have landed."""
        pending = self._native.notify(slot, timeout, async_op)
        return pending and self._run_transfer(pending, timeout, async_op)

    def wait(self, slot: int, timeout: float | None = None, async_op: bool = False) -> Any:
        """Waits until this end's slot is above zero, and subtracts one."""
        pending = None
        try:
            pending = self._native.wait(slot, timeout, async_op)
            return pending and self._run_transfer(pending, timeout, async_op)
        except BaseException:
            self._native.undo(slot, pending)
            raise

    def _run_transfer(
        self, pending: _native.Pending, timeout: float | None, async_op: bool
    ) -> Work | None:
        transfer = Transfer(self._member, self._end, pending, timeout)
        if async_op:
            return Work(transfer)
        run(transfer.finish())
        return None

    def _refuse(self, operation: str, remote: object) -> Error:
        if not isinstance(remote, RemoteRegion):
            expected = "the peer's region, from channel.remote(name)"
            return InvalidArgument.of(operation, "remote", remote, expected)
        if remote._end is None:
            peer = self._end.info.peer
            message = f"{operation}: rank {peer} has withdrawn region {remote.name!r}"
            return StaleHandle(message, ranks=[peer])
        if remote._end.error:
            return StaleHandle(f"{operation}: {remote!r} is from a channel that has ended")
        return InvalidArgument.of(operation, "remote", remote, f"a region of channel {self.name!r}")

    def _batch(
        self, operation: str, region: BaseRegion, remote: RemoteRegion, *columns: "ArrayLike"
    ) -> tuple[_native.Memory, int, int, object]:
        memory = registration_of(self._member, operation, "region", region).live_memory(operation)
        if type(remote) is not RemoteRegion or remote._end is not self._end:
            raise self._refuse(operation, remote)
        named = dict(zip(("local_offsets", "remote_offsets", "lengths"), columns, strict=True))
        return memory, remote._token, remote.nbytes, checks.integer_table(operation, named)
