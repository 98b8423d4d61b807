"""The ranks of a job, as one of them sees it."""

from collections.abc import Iterable
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._base import checks, faults
from ranklink._base.checks import PathLike
from ranklink._channels.create_or_reuse import Created
from ranklink._channels.end import End
from ranklink._config import options
from ranklink._lifecycle import leave
from ranklink._lifecycle.join import join
from ranklink._lifecycle.member import Member
from ranklink._ops import regrouping
from ranklink._ops.collective_calls import CollectiveCalls
from ranklink._ops.communicator import Communicator
from ranklink._ops.recorded import RecordedMessage
from ranklink._ops.running_transfer import Transfer
from ranklink.channel import Channel
from ranklink.endpoint import Endpoint, endpoints_of
from ranklink.errors import InvalidArgument
from ranklink.pair import EndpointPair, open_ends
from ranklink.plan import Plan
from ranklink.region import BaseRegion, Region
from ranklink.spec import ChannelSpec, checked
from ranklink.work import Work


class BaseGroup:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._member = communicator.member
        self.rank = communicator.rank
        self.size = len(communicator.ranks)
        self.name = communicator.name
        self.lost = communicator.lost

    def _in_job(self, operation: str, parameter: str, rank: int) -> int:
        return self._communicator.ranks[
            checks.integer(operation, parameter, rank, 0, self.size - 1)
        ]

    def _create(self, specs: Iterable[ChannelSpec], timeout: float | None) -> Steps[list[Created]]:
        member, operation = self._member, "create_channel"
        if not self._communicator.is_first and isinstance(specs, Iterable):
            specs = [
                replace(spec, peer=self._in_job(operation, "peer", spec.peer))
                if isinstance(spec, ChannelSpec)
                else spec
                for spec in specs
            ]
        member.runtime.check(operation)
        deadline = member.job.setup_deadline(operation, timeout)
        if not isinstance(specs, Iterable):
            raise InvalidArgument.of(operation, "specs", specs, "a list of ChannelSpec")
        return member.creator.create([checked(member, spec) for spec in specs], deadline)

    def _close(self, timeout: float | None) -> Steps[None]:
        if self._communicator.is_newest:
            yield from self._exit(timeout, None)

    def _exit(self, timeout: float | None, raised: BaseException | None) -> Steps[None]:
        if self._communicator.is_job:
            return leave.leave(self._member, timeout, raised)
        seconds = 0 if faults.is_failure(raised) else timeout
        return self._communicator.close(self._member.job.setup_deadline("close", seconds))

    def endpoints(self, rank: int) -> list[Endpoint]:
        """Returns a rank's endpoints, the preferred one first."""
        roster = self._member.job.roster
        member = roster.members[self._in_job("endpoints", "rank", rank)]
        return endpoints_of(member, roster.sites[member.site])

    def __repr__(self) -> str:
        return f"<Group {self.name!r}, rank {self.rank} of {self.size}>"


class Group(BaseGroup, CollectiveCalls):
    """The ranks of a job or of a subgroup, with this process's `rank`, their `size` and a `name`.

    `init`, `new_group`, `shrink` and `recover` make one. Any thread may use it, but a forked child
    may not. Every member must call the same collectives in the same order. Each collective takes
    `algorithm`, such as `"ring"` or `"MESH-NHR-RING"`. After one mismatches, times out or is
    interrupted, every later transfer on the group raises that error.

    A buffer is C-contiguous: a torch tensor on any device, or host memory with the buffer protocol
    or DLPack, such as a NumPy array. It is kept alive while in use, and never copied to make it
    fit. Where a buffer has a block for each rank, a list of buffers will do.
    """

    def __init__(self, communicator: Communicator) -> None:
        BaseGroup.__init__(self, communicator)
        CollectiveCalls.__init__(self, communicator)
        self._send = communicator.native.send
        self._recv = communicator.native.recv

    def new_group(self, ranks: Iterable[int], name: str | None = None) -> "Group":
        """Returns a subgroup of `ranks`, numbered as listed. It never waits.

        Only those ranks call it, each with the same list and name. Errors still give ranks as the
        job's group numbers them.
        """
        return _new_handle(self._communicator.subgroup(ranks, name))

    def agree(self, flag: bool, *, timeout: float | None = None) -> bool:
        """Returns the AND of the survivors' flags, the same at each whoever dies meanwhile.

        It works on a broken group. A survivor that calls `shrink` or `recover` instead counts as
        False. The time-out is by default that of transfers.
        """
        return run(regrouping.agree(self._communicator, flag, timeout))

    def shrink(self, exclude: Iterable[int] = (), *, timeout: float | None = None) -> "Group":
        """Returns a new group of the survivors, in their old order. Every survivor must call it.

        It ends this group and its subgroups at once, with their unfinished calls. Regions, and
        channels among survivors, stay usable. The new group's `lost` lists the old numbers that
        are gone. After a `Timeout` it can be called again.

        Args:
            exclude: Living ranks to put out of the job, such as the `ranks` of a `Timeout`. They
                need not call this. They raise `StaleHandle`, and nothing more that they send lands.
        """
        return _new_handle(run(regrouping.shrink(self._communicator, exclude, timeout)))

    def recover(self, *, timeout: float | None = None) -> "Group":
        """Waits until each lost rank has a replacement, and returns a new group of this one's size.

        Otherwise it is as `shrink`. `lost` lists the replaced ranks. To grow back after a shrink,
        call it on the group from before.
        """
        return _new_handle(run(regrouping.recover(self._communicator, timeout)))

    def capture(self, scratch: object = None) -> Plan:
        """In `with group.capture() as plan`, messages and collectives are recorded and not run.

        A receive must name its source. `scratch` is your own memory for the plan to use: at least
        `plan.scratch_bytes`, apart from the recorded buffers.
        """
        return Plan(self._communicator, scratch)

    def close(self, *, timeout: float | None = None) -> None:
        """Finishes pending sends and collectives, then leaves the job. A subgroup ends only itself.

        `with` and the interpreter's exit also close the group, but after an exception they give
        sends only 0.1 s. Once `shrink` or `recover` has replaced a group, closing it does nothing,
        but the end of its `with` block still leaves the job.
        """
        run(self._close(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run(self._exit(None, raised))

    def register(self, buffer: object, name: str) -> Region:
        """Makes a region of a writable buffer, which must not be resized from then on.

        `name` is 1 to 254 bytes, and unique among the open regions.
        """
        return Region(self._member, self._member.regions.register(buffer, name))

    def allocate(self, nbytes: int, name: str) -> Region:
        """Makes a region of zeros. Peers on this node map it, which is the fastest way to it."""
        return Region(self._member, self._member.regions.allocate(nbytes, name))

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
        """Returns a channel once the peer has asked for it too, or at once if it is already open.

        Args:
            peer: The other rank. Ranks in a ring must ask for both neighbours in one
                `create_channels`.
            tag: 1 to 191 bytes of text, the same at both ranks.
            reuse_index: Tells apart channels that are otherwise the same.
            engine: `cpu` moves bytes on the calling thread, and `cpu_ts` on the progress thread.
            memory: Regions to publish on the channel.
            transport: As in `init`.
            local: This rank's `Endpoint` or `"ADDRESS[:PORT]"`. By default the daemon picks.
            remote: The peer's, likewise.
        """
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
        """Creates or reuses channels in one round trip. If one fails, new ones are destroyed."""
        created = run(self._create(specs, timeout))
        return [self._handle(end, reused) for end, reused in created]

    def _handle(self, end: End, reused: bool) -> Channel:
        channel = Channel(self._member, end, reused)
        channel.peer = self._communicator.rank_in_group(channel.peer)
        self._member.entry_log.install(channel, end.info)
        return channel

    def endpoint_pairs(self) -> list[EndpointPair]:
        """Returns the pairs on which this rank has channels, apart from default channels."""
        return [EndpointPair(self._member, key, self._handle) for key in open_ends(self._member)]

    def send(
        self,
        buffer: object,
        dst: int,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends a message, and returns when the buffer can be reused.

        A message that is not eager waits for its receive, so two ranks that both send first should
        use `isend`. Order holds for each source and tag.
        """
        pending = self._send(buffer, dst, tag, timeout, async_op)
        return pending and self._run_transfer(pending, timeout, async_op)

    def recv(
        self,
        buffer: object,
        src: int | None = None,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receives the next message with this tag, from `src` or any rank. Returns its source.

        It raises `Mismatch` unless the message has the buffer's size and dtype. A receive from any
        rank fails when any rank dies. After a time-out, the next call gets the message.
        """
        result = None
        try:
            result = self._recv(buffer, src, tag, timeout, async_op)
            return result if type(result) is int else self._run_transfer(result, timeout, async_op)
        except BaseException:
            self._communicator.native.undo(buffer, result)
            raise

    def isend(
        self, buffer: object, dst: int, tag: int = 0, *, timeout: float | None = None
    ) -> Work:
        """`send` with `async_op=True`."""
        work: Work = Group.send(self, buffer, dst, tag, timeout=timeout, async_op=True)
        return work

    def irecv(
        self, buffer: object, src: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> Work:
        """`recv` with `async_op=True`."""
        work: Work = Group.recv(self, buffer, src, tag, timeout=timeout, async_op=True)
        return work

    def _run_transfer(
        self, pending: _native.Pending | Literal[True], timeout: float | None, async_op: bool
    ) -> Any:
        if pending is True:
            return Work(RecordedMessage(self._communicator)) if async_op else None
        transfer = Transfer(self._member, None, pending, timeout, self._communicator)
        return Work(transfer) if async_op else run(transfer.finish())


def _new_handle(communicator: Communicator) -> Group:
    group = communicator.handle = Group(communicator)
    communicator.member.entry_log.install(group)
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
    replace: bool | None = None,
    encrypt: bool | None = None,
) -> Group:
    """Joins a job, and returns its group once every rank has joined.

    Each argument falls back on the variables in brackets, and then on torchrun, mpirun or srun.
    With none of these, the job has one rank.

    Args:
        rank: This process's number (`RANK`, `RANK_ID`).
        world_size: The number of ranks (`WORLD_SIZE`), by default the rank table's.
        job: The job's name (`RANKLINK_JOB`). By default it comes from the launcher and from
            `MASTER_ADDR:MASTER_PORT`, or is `default`.
        root: `HOST[:PORT]` of the daemon that gathers the ranks (`RANKLINK_ROOT`, `MASTER_ADDR`).
            By default it comes from the rank table, or is the local daemon.
        secret: Text that a rank must know to join (`RANKLINK_SECRET`). With none, the job belongs
            to this uid.
        rank_table: The path of an HCCL rank table (`RANKLINK_RANK_TABLE`, `RANK_TABLE_FILE`).
            While its status is `initializing`, it is read again.
        run_dir: The daemon's directory (`RANKLINK_RUN_DIR`), by default `/run/ranklink`. If that
            does not exist, a private daemon is started.
        transport: `shm`, `tcp`, `rdma` or `ascend`, for every channel that names none
            (`RANKLINK_TRANSPORT`). By default the daemon picks.
        timeout: The default for every wait, in seconds (`RANKLINK_TIMEOUT`). Unset, it is 1,800
            for transfers and collectives, and 120 for the rest.
        replace: Take a lost rank's number in a running job (`RANKLINK_REPLACE`, unless the
            process has joined a job before). It returns when the survivors have called `recover`.
        encrypt: Encrypt the whole job's payloads between nodes. So does `RANKLINK_ENCRYPT`, another
            rank or a daemon, even if this is false.
    """
    return group_of(run(join(options.resolve(**locals()))))


def group_of(member: Member) -> Group:
    return _new_handle(regrouping.first_group(member))


def get_group(name: str) -> Any:
    """Returns this process's newest open group of that name, or raises `InvalidArgument`."""
    groups = [each for member in leave.members() for each in member.groups]
    for each in reversed(groups):
        if each.name == name and each.handle:
            return each.handle
    names = ", ".join(repr(each.name) for each in groups) or "none is open"
    raise InvalidArgument.of("get_group", "name", name, f"an open group's name ({names})")
