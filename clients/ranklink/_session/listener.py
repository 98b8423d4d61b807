"""Keeps a member in step with its daemon and its peers. It runs on the background thread."""

from collections.abc import Callable
from functools import partial

from ranklink import _native
from ranklink._async.steps import Steps
from ranklink._base import faults
from ranklink._channels.drivers import rdma as _rdma
from ranklink._channels.end import End
from ranklink._daemon.connection import Disconnected
from ranklink._session import restore
from ranklink._session.liveness import Liveness
from ranklink._session.member import Member
from ranklink.errors import Cause, Error, StaleHandle
from ranklink.v1.attach_pb2 import ChannelReady, FromRank, PathNote, ToRank


class Listener:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._loop = member.background.loop
        self._knocking: dict[End, int] = {}
        self._queue_pairs = _rdma.QueuePairs(member)
        self._liveness = Liveness(
            member, partial(self._act, self._on_closed), partial(self._act, self._on_gone)
        )

    def start(self) -> None:
        self._loop.add_reader(self._member.worker.fileno(), self._read_mailbox)
        self._listen()

    def _listen(self) -> None:
        self._loop.add_reader(self._member.daemon.socket.fileno(), self._read_packets)

    def _act(self, action: Callable[..., None], *arguments: object) -> None:
        with self._member.lock:
            action(*arguments)
        self._member.changes.announce()

    def _read_packets(self) -> None:
        member = self._member
        member.is_reading = True
        try:
            while received := member.daemon.receive():
                with member.lock:
                    self._on_packet(*received)
        except Disconnected:
            self._loop.remove_reader(member.daemon.socket.fileno())
            member.is_attached = False
            self._queue_pairs.free_all()
            if member.rank not in member.gone:
                member.background.start(self._reconnect())
        finally:
            member.is_reading = False
            member.changes.announce()

    def _reconnect(self) -> Steps[None]:
        member = self._member
        try:
            yield from restore.reconnect(member)
        except Error as error:
            # Its open channels still work, so they are left alone.
            member.gone[member.rank] = error
        else:
            self._listen()
        member.changes.announce()

    def _on_packet(self, packet: ToRank, descriptors: list[_native.Descriptor]) -> None:
        ends = self._member.ends
        match packet.WhichOneof("kind"):
            case "channel_ready":
                self._on_ready(packet.channel_ready, descriptors)
            case "make_queues":
                self._queue_pairs.make(packet.make_queues)
            case "free_queues":
                self._queue_pairs.free(packet.free_queues.channel_id)
            case "memory_changed":
                if end := ends.get(packet.memory_changed.channel_id):
                    end.follow(packet.memory_changed)
            case "channel_closed":
                if end := ends.get(packet.channel_closed.channel_id):
                    end.is_listed = False
                    self._on_closed(end, Error.from_fault(packet.channel_closed.fault))
            case "rank_gone":
                rank = packet.rank_gone.rank
                for end in self._ends_with(rank):
                    end.is_listed = False
                self._on_gone(rank, Error.from_fault(packet.rank_gone.fault))

    def _on_ready(self, ready: ChannelReady, descriptors: list[_native.Descriptor]) -> None:
        member, info = self._member, ready.channel
        # Before the knock, which lets the peer send.
        rdma = self._queue_pairs.connect(ready)
        if not info.automatic:
            native = member.worker.make_channel(info.peer, threaded=info.engine == "cpu_ts")
        elif info.peer not in member.lanes:
            native = member.worker.default_channel(info.peer)
        else:
            return
        member.ends.add(end := End(info, native, descriptors, rdma))
        end.note_offer(member.offers.get(end.likeness, ()))
        self._liveness.watch(end, descriptors)
        if not (socket := end.socket):
            self._on_confirmed(end)
            return
        socket.send_ready()
        if socket.receive_ready():
            self._on_confirmed(end)
        else:
            self._knocking[end] = socket.fileno()
            self._loop.add_reader(socket.fileno(), self._act, self._hear_knock, end)

    def _hear_knock(self, end: End, *, last_chance: bool = False) -> None:
        if end not in self._knocking:
            return
        has_knocked = end.socket.receive_ready() if end.socket else False
        if has_knocked is None and not last_chance:
            return
        self._loop.remove_reader(self._knocking.pop(end))
        if has_knocked:
            self._on_confirmed(end)
        else:
            end.error = end.error or StaleHandle("the peer never got its end of the channel")
            end.forget_all()

    def _on_confirmed(self, end: End) -> None:
        end.is_confirmed = True
        if end.info.automatic and end.info.peer not in self._member.lanes:
            self._member.lanes[end.info.peer] = end
            try:
                end.open()
            except Error as error:
                end.native.close(faults.pack(error))

    def _on_closed(self, end: End, error: Error) -> None:
        self._hear_knock(end, last_chance=True)
        if not end.error:
            end.error = error
            if end.is_open:
                self._member.close_after_reading(end, error)
            if end.is_lane and error.cause == Cause.LINK_DOWN:
                self._fail_any_source(end.info.peer, error)
        self._member.discard(end)

    def _fail_any_source(self, peer: int, error: Error) -> None:
        """The message that such a receive waits for may be one that can no longer come."""
        for group in self._member.groups.values():
            if peer in group.ranks:
                group.native.fail_any_source(faults.pack(error))

    def _ends_with(self, rank: int) -> list[End]:
        member = self._member
        return [end for end in member.ends.values() if rank in (end.info.peer, member.rank)]

    def _on_gone(self, rank: int, error: Error) -> None:
        member = self._member
        is_news = rank not in member.gone
        error = member.gone.setdefault(rank, error)
        if member.is_closed:
            return
        for end in self._ends_with(rank):
            self._on_closed(end, error)
        fault = faults.pack(error)
        if rank == member.rank:
            member.worker.close_default_channels(fault)
        elif is_news:
            member.worker.default_channel(rank).close_after_reading(fault)
            for group in member.groups.values():
                group.on_gone(rank, error)

    def _read_mailbox(self) -> None:
        member = self._member
        for number, note, lost in member.worker.collect():
            if signal := member.watched.pop(number, None):
                signal.set()
                continue
            if group := member.groups.get(number):
                group.on_trouble()
                continue
            with member.lock:
                end = member.ends.opened_on(number)
            if end and lost:
                _rdma.report_loss(member, end, note, lost)
            elif end and note:
                end.info.note = note
                member.daemon.tell(FromRank(path_note=PathNote(channel_id=end.info.id, note=note)))
            elif end:
                member.background.start(self._liveness.judge_hangup(end))
