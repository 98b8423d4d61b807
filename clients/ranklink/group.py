"""The ranks of a job, as one of them sees it."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from ranklink import _channels, _checks, _entry_log, _membership, _memory, _native, _options
from ranklink._barrier import Barrier
from ranklink._end import End
from ranklink._member import Member
from ranklink._options import PathLike
from ranklink._steps import run
from ranklink._transfer import Transfer
from ranklink.channel import Channel
from ranklink.endpoint import Endpoint, endpoints_of
from ranklink.errors import InvalidArgument
from ranklink.pair import EndpointPair, open_ends
from ranklink.region import BaseRegion, Region
from ranklink.spec import ChannelSpec
from ranklink.work import Work

# The context of the user's own messages.
_USER = 0


class BaseGroup:
    def __init__(self, member: Member) -> None:
        self._member = member
        self.rank = member.rank
        self.size = member.size
        self.name = member.name

    def endpoints(self, rank: int) -> list[Endpoint]:
        """A rank's endpoints, the preferred one first."""
        roster = self._member.roster
        member = roster.members[_checks.integer("endpoints", "rank", rank, 0, self.size - 1)]
        return endpoints_of(member, roster.sites[member.site])

    def __repr__(self) -> str:
        return f"<Group {self.name!r}, rank {self.rank} of {self.size}>"


class Group(BaseGroup):
    """Made by `init`. Any thread may use it. A transfer with `async_op=True` returns a `Work`."""

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self._send = member.worker.send
        self._recv = member.worker.recv
        self._barrier = Barrier(member)

    def close(self, *, timeout: float | None = None) -> None:
        """Finishes pending sends, then leaves the job and frees its channels and regions."""
        run(_membership.leave(self._member, timeout, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run(_membership.leave(self._member, None, raised))

    def register(self, buffer: object, name: str) -> Region:
        """Names writable memory, and keeps it alive, so that channels can publish it."""
        return Region(self._member, _memory.register(self._member, buffer, name))

    def allocate(self, nbytes: int, name: str) -> Region:
        """A region of zeros that peers on this node map directly."""
        return Region(self._member, _memory.allocate(self._member, nbytes, name))

    def create_channel(
        self,
        peer: int,
        tag: str,
        *,
        reuse_index: int = 0,
        engine: str = "cpu",
        memory: Iterable[BaseRegion] = (),
        transport: str | None = None,
        local: Endpoint | str | None = None,
        remote: Endpoint | str | None = None,
        timeout: float | None = None,
    ) -> Channel:
        """Returns once the peer has asked for the same channel, or at once if it is there."""
        spec = ChannelSpec(
            peer,
            tag,
            reuse_index=reuse_index,
            engine=engine,
            memory=memory,
            transport=transport,
            local=local,
            remote=remote,
        )
        return self.create_channels([spec], timeout=timeout)[0]

    def create_channels(
        self, specs: Iterable[ChannelSpec], *, timeout: float | None = None
    ) -> list[Channel]:
        """One round trip. If any fails, those that the call made are destroyed."""
        created = run(_channels.create(self._member, specs, timeout))
        return [self._handle(end, reused) for end, reused in created]

    def _handle(self, end: End, reused: bool) -> Channel:
        channel = Channel(self._member, end, reused)
        _entry_log.install(channel, self._member, end)
        return channel

    def endpoint_pairs(self) -> list[EndpointPair]:
        """The pairs on which this rank has made channels."""
        return [EndpointPair(self._member, key, self._handle) for key in open_ends(self._member)]

    def send(
        self,
        buffer: object,
        dst: int,
        tag: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Returns when the buffer can be reused. A large send waits for its receive."""
        pending = self._send(buffer, dst, tag, _USER, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

    def recv(
        self,
        buffer: object,
        src: int | None = None,
        tag: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Takes the next message with this tag, from `src` or any rank. Returns its source."""
        result = self._recv(buffer, src, tag, _USER, timeout, async_op)
        return result if isinstance(result, int) else self._settle(result, timeout, async_op)

    def isend(
        self, buffer: object, dst: int, tag: int = 0, *, timeout: float | None = None
    ) -> Work:
        work: Work = Group.send(self, buffer, dst, tag, timeout=timeout, async_op=True)
        return work

    def irecv(
        self, buffer: object, src: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> Work:
        work: Work = Group.recv(self, buffer, src, tag, timeout=timeout, async_op=True)
        return work

    def _settle(
        self, pending: _native.Pending, timeout: float | None, async_op: bool
    ) -> Work | int | None:
        transfer = Transfer(self._member, None, pending, timeout)
        return Work(transfer) if async_op else run(transfer.finish())

    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Returns once every rank has called it."""
        if async_op:
            return Work(self._barrier.start(timeout))
        return run(self._barrier.enter(timeout))


def init(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    root: str | None = None,
    secret: str | None = None,
    rank_table: PathLike | None = None,
    run_dir: PathLike | None = None,
    transport: str | None = None,
    timeout: float | None = None,
) -> Group:
    """Joins a job, and returns once every rank has. The environment fills in what is left out."""
    member = run(_membership.join(_options.resolve(**locals())))
    group = member.group = Group(member)
    _entry_log.install(group, member)
    return group


def get_group(name: str) -> Any:
    """The open group of that name; the newest, if there are several."""
    members = _membership.live.copy()
    for member in reversed(members):
        if member.name == name and member.group:
            return member.group
    names = ", ".join(repr(member.name) for member in members) or "none is open"
    raise InvalidArgument.of("get_group", "name", name, f"an open group's name ({names})")
