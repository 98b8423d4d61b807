"""A connection between two ranks, for messages, one-sided transfers and notifies."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._base import checks, faults
from ranklink._channels import create_or_reuse, publish
from ranklink._channels.end import End, RemoteRegion
from ranklink._ops.transfer import Transfer
from ranklink._session.member import Member
from ranklink.endpoint import Endpoint
from ranklink.errors import Error, InvalidArgument, StaleHandle
from ranklink.region import BaseRegion, listed, open_registrations, registration_of
from ranklink.work import Work

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class BaseChannel:
    """Handles to the same channel are equal."""

    def __init__(self, member: Member, end: End, reused: bool) -> None:
        self._member = member
        self._end = end
        self._native = end.native
        info = end.info
        self.id = info.id
        self.name = info.name
        self.peer = info.peer
        self.role = info.role
        self.transport = info.transport
        self.engine = info.engine
        self.tag = info.tag
        self.reuse_index = info.reuse_index
        self.reused = reused
        """Whether the call that returned this handle found the channel there already."""

    @property
    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        """This rank's endpoint and the peer's."""
        return Endpoint._from_wire(self._end.info.local), Endpoint._from_wire(self._end.info.remote)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseChannel) and other._end is self._end

    def __hash__(self) -> int:
        return hash(self._end)

    def __repr__(self) -> str:
        return f"<Channel {self.name!r} to rank {self.peer}, {self.role}, {self.transport}>"

    def _update_mem(self, add: object, remove: object, timeout: float | None) -> Steps[None]:
        member, operation = self._member, "update_mem"
        member.check(operation)
        deadline = member.setup_deadline(operation, timeout)
        added = open_registrations(member, operation, "add", add)
        removed = []
        for entry in listed(operation, "remove", remove):
            if not isinstance(entry, str):
                removed.append(registration_of(member, operation, "an entry of remove", entry))
            elif named := member.regions.get(
                checks.text(operation, "an entry of remove", entry, publish.LONGEST_NAME)
            ):
                removed.append(named)
        yield from publish.update(member, self._end, added, removed, deadline)

    def _destroy(self, timeout: float | None, *, hurried: bool = False) -> Steps[None]:
        return create_or_reuse.destroy_for_user(self._member, [self._end], timeout, hurried=hurried)


class Channel(BaseChannel):
    """Made by `Group.create_channel`. A transfer with `async_op=True` returns a `Work`."""

    def update_mem(
        self,
        add: Iterable[BaseRegion] = (),
        remove: Iterable[BaseRegion | str] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        """Publishes and withdraws regions. The peer need not call anything."""
        run(self._update_mem(add, remove, timeout))

    def remote(self, name: str, *, timeout: float | None = None) -> RemoteRegion:
        """The peer's region of that name, once the peer has published it."""
        return run(publish.remote(self._member, self._end, name, timeout))

    def destroy(self, *, timeout: float | None = None) -> None:
        """Finishes pending sends, then ends the channel at both ranks."""
        run(self._destroy(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, _traceback: object) -> None:
        run(self._destroy(None, hurried=faults.is_failure(raised)))

    # The transfers are spelt out, since a shared wrapper would be a tenth of a small one's time.
    # So would keyword-only arguments, which keep CPython from specialising a call.

    def send(self, buffer: object, timeout: float | None = None, async_op: bool = False) -> Any:
        """Returns when the buffer can be reused. A large send waits for its receive."""
        pending = self._native.send(buffer, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

    def recv(self, buffer: object, timeout: float | None = None, async_op: bool = False) -> Any:
        """Takes the next message, which must have the buffer's size and dtype."""
        pending = None
        try:
            pending = self._native.recv(buffer, timeout, async_op)
            return pending and self._settle(pending, timeout, async_op)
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
        """Writes the buffer `offset` bytes into the peer's region, then raises slot `notify`."""
        if type(remote) is not RemoteRegion or remote._end is not self._end:
            raise self._refuse("put", remote)
        pending = self._native.put(
            buffer, remote._token, remote.nbytes, offset, notify, timeout, async_op
        )
        return pending and self._settle(pending, timeout, async_op)

    def get(
        self,
        buffer: object,
        remote: RemoteRegion,
        offset: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fills the buffer from `offset` bytes into the peer's region."""
        if type(remote) is not RemoteRegion or remote._end is not self._end:
            raise self._refuse("get", remote)
        pending = self._native.get(
            buffer, remote._token, remote.nbytes, offset, None, timeout, async_op
        )
        return pending and self._settle(pending, timeout, async_op)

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
        """Many puts from one region, in one native call. Offsets and lengths are bytes."""
        batch = self._batch("put_batch", region, remote, local_offsets, remote_offsets, lengths)
        pending = self._native.put_batch(*batch, notify, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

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
        """Many gets into one region, in one native call."""
        batch = self._batch("get_batch", region, remote, local_offsets, remote_offsets, lengths)
        pending = self._native.get_batch(*batch, None, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

    def notify(self, slot: int, timeout: float | None = None, async_op: bool = False) -> Any:
        """Adds one to the peer's slot, after every earlier put on this channel has landed."""
        pending = self._native.notify(slot, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

    def wait(self, slot: int, timeout: float | None = None, async_op: bool = False) -> Any:
        """Waits until this end's slot is above zero, and takes one off."""
        pending = None
        try:
            pending = self._native.wait(slot, timeout, async_op)
            return pending and self._settle(pending, timeout, async_op)
        except BaseException:
            self._native.undo(slot, pending)
            raise

    def _settle(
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
