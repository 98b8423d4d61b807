"""The ranks of a job, as one of them sees it."""

from collections.abc import Iterable
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._base import checks, faults
from ranklink._channels import create_or_reuse, publish
from ranklink._channels.end import End
from ranklink._config import options
from ranklink._config.options import PathLike
from ranklink._diagnosis import entry_log
from ranklink._ops.collective_calls import CollectiveCalls
from ranklink._ops.communicator import Communicator
from ranklink._ops.transfer import Transfer
from ranklink._session import membership
from ranklink._session.member import Member
from ranklink.channel import Channel
from ranklink.endpoint import Endpoint, endpoints_of
from ranklink.errors import InvalidArgument
from ranklink.pair import EndpointPair, open_ends
from ranklink.plan import Plan, RecordedMessage
from ranklink.region import BaseRegion, Region
from ranklink.spec import ChannelSpec
from ranklink.work import Work


class BaseGroup:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._member = communicator.member
        self.rank = communicator.rank
        self.size = len(communicator.ranks)
        self.name = communicator.name

    def _in_job(self, operation: str, parameter: str, rank: int) -> int:
        return self._communicator.ranks[
            checks.integer(operation, parameter, rank, 0, self.size - 1)
        ]

    def _create(
        self, specs: Iterable[ChannelSpec], timeout: float | None
    ) -> Steps[list[tuple[End, bool]]]:
        if not self._communicator.is_job and isinstance(specs, Iterable):
            specs = [
                replace(spec, peer=self._in_job("create_channel", "peer", spec.peer))
                if isinstance(spec, ChannelSpec)
                else spec
                for spec in specs
            ]
        return create_or_reuse.create(self._member, specs, timeout)

    def _close(self, timeout: float | None, raised: BaseException | None) -> Steps[None]:
        if self._communicator.is_job:
            return membership.leave(self._member, timeout, raised)
        patience = 0 if faults.is_failure(raised) else timeout
        return self._communicator.close(self._member.setup_deadline("close", patience))

    def endpoints(self, rank: int) -> list[Endpoint]:
        """A rank's endpoints, the preferred one first."""
        roster = self._member.roster
        member = roster.members[self._in_job("endpoints", "rank", rank)]
        return endpoints_of(member, roster.sites[member.site])

    def __repr__(self) -> str:
        return f"<Group {self.name!r}, rank {self.rank} of {self.size}>"


class Group(BaseGroup, CollectiveCalls):
    """Made by `init` or `new_group`. Any thread may use it."""

    def __init__(self, communicator: Communicator) -> None:
        BaseGroup.__init__(self, communicator)
        CollectiveCalls.__init__(self, communicator)
        self._send = communicator.native.send
        self._recv = communicator.native.recv

    def new_group(self, ranks: Iterable[int], name: str | None = None) -> "Group":
        """Some of this group's ranks, numbered as listed. Only they call it, and it never waits."""
        return _hand_out(self._communicator.subgroup(ranks, name))

    def capture(self, scratch: object = None) -> Plan:
        """Within `with`, this group's messages and collectives are recorded instead of run."""
        return Plan(self._communicator, scratch)

    def close(self, *, timeout: float | None = None) -> None:
        """Finishes pending sends, then leaves the job. A subgroup ends only itself."""
        run(self._close(timeout, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run(self._close(None, raised))

    def register(self, buffer: object, name: str) -> Region:
        """Names writable memory, and keeps it alive, so that channels can publish it."""
        return Region(self._member, publish.register(self._member, buffer, name))

    def allocate(self, nbytes: int, name: str) -> Region:
        """A region of zeros that peers on this node map directly."""
        return Region(self._member, publish.allocate(self._member, nbytes, name))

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
        created = run(self._create(specs, timeout))
        return [self._handle(end, reused) for end, reused in created]

    def _handle(self, end: End, reused: bool) -> Channel:
        channel = Channel(self._member, end, reused)
        channel.peer = self._communicator.place_of(channel.peer)
        entry_log.install(channel, self._member, end)
        return channel

    def endpoint_pairs(self) -> list[EndpointPair]:
        """The pairs on which this rank has made channels."""
        return [EndpointPair(self._member, key, self._handle) for key in open_ends(self._member)]

    def send(
        self,
        buffer: object,
        dst: int,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Returns when the buffer can be reused. A large send waits for its receive."""
        pending = self._send(buffer, dst, tag, timeout, async_op)
        return pending and self._settle(pending, timeout, async_op)

    def recv(
        self,
        buffer: object,
        src: int | None = None,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Takes the next message with this tag, from `src` or any rank. Returns its source."""
        result = None
        try:
            result = self._recv(buffer, src, tag, timeout, async_op)
            return result if type(result) is int else self._settle(result, timeout, async_op)
        except BaseException:
            self._communicator.native.undo(buffer, result)
            raise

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
        self, pending: _native.Pending | Literal[True], timeout: float | None, async_op: bool
    ) -> Any:
        if pending is True:
            return Work(RecordedMessage(self._communicator)) if async_op else None
        transfer = Transfer(self._member, None, pending, timeout, self._communicator)
        return Work(transfer) if async_op else run(transfer.finish())


def _hand_out(communicator: Communicator) -> Group:
    group = communicator.handle = Group(communicator)
    entry_log.install(group, communicator.member)
    return group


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
    return group_of(run(membership.join(options.resolve(**locals()))))


def group_of(member: Member) -> Group:
    return _hand_out(Communicator(member, range(member.size), member.name))


def get_group(name: str) -> Any:
    """The open group of that name; the newest, if there are several."""
    groups = [each for member in membership.live.copy() for each in member.groups.copy().values()]
    for each in reversed(groups):
        if each.name == name and each.handle:
            return each.handle
    names = ", ".join(repr(each.name) for each in groups) or "none is open"
    raise InvalidArgument.of("get_group", "name", name, f"an open group's name ({names})")
