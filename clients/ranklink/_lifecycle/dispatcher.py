"""Hands each packet from the daemon, and each report from the native worker, to its owner."""

from dataclasses import dataclass

from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._channels.handshake import Handshakes
from ranklink._daemon.session import Session
from ranklink._lifecycle.restore import Restorer
from ranklink._liveness.dead_peers import DeadPeers
from ranklink._liveness.healing import Healer
from ranklink._liveness.local_processes import LocalProcesses
from ranklink._liveness.silent_connections import SilentConnections
from ranklink._native import Descriptor
from ranklink._state.completions import Completions
from ranklink._state.group_table import GroupTable
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Error
from ranklink.v1.attach_pb2 import FromRank, ToRank


@dataclass(eq=False, repr=False)
class Dispatcher:
    """It runs on the background thread."""

    _job: Job
    _runtime: Runtime
    _session: Session
    _channels: ChannelTable
    _groups: GroupTable
    _completions: Completions
    _handshakes: Handshakes
    _processes: LocalProcesses
    _dead_peers: DeadPeers
    _healer: Healer
    _silent_connections: SilentConnections
    _restorer: Restorer

    def start(self) -> None:
        self._handshakes.on_reset = self._healer.on_lost
        self._runtime.background.loop.add_reader(self._runtime.worker.fileno(), self._on_reports)
        self._listen()

    def _listen(self) -> None:
        self._session.listen(self._on_packet, self._on_disconnect)

    def _on_disconnect(self) -> None:
        self._handshakes.free_all_paths()
        self._restorer.start(on_restored=self._listen)

    def _on_packet(self, packet: ToRank, descriptors: list[Descriptor]) -> None:
        match packet.WhichOneof("kind"):
            case "make_queues":
                self._handshakes.prepare_paths(packet.make_queues)
            case "free_queues":
                self._handshakes.free_paths(packet.free_queues.channel_id)
            case "channel_ready":
                if end := self._handshakes.accept(packet.channel_ready, descriptors):
                    self._processes.look_for(end.info)
                    self._silent_connections.watch(end, descriptors)
                    self._handshakes.swap_ready_bytes(end)
            case "reconnected":
                self._healer.on_reconnected(packet.reconnected, descriptors)
            case "memory_changed":
                if end := self._channels.get(packet.memory_changed.channel_id):
                    end.on_memory_changed(packet.memory_changed)
            case "channel_closed":
                if end := self._channels.get(packet.channel_closed.channel_id):
                    error = Error.from_fault(packet.channel_closed.fault)
                    self._dead_peers.on_channel_closed(end, error)
            case "rank_gone":
                gone = packet.rank_gone
                if gone.ticket == self._job.replacement_ticket(gone.rank):
                    self._dead_peers.on_rank_gone(gone.rank, Error.from_fault(gone.fault))

    def _on_reports(self) -> None:
        """Each report has the id of a request, a group or a channel."""
        for native_id, reason, lost in self._runtime.worker.collect():
            if self._completions.complete(native_id):
                continue
            if group := self._groups.get(native_id):
                group.on_stuck()
                continue
            with self._runtime.lock:
                end = self._channels.opened_on(native_id)
            if end:
                self._on_channel_report(end, reason, lost)

    def _on_channel_report(self, end: End, reason: str, lost: int) -> None:
        if reason and end.info.heals:
            self._healer.on_lost(end, reason) if lost else self._healer.on_resumed(end)
        elif reason and end.driver.is_path_report(lost):
            if not (end.error or end.native.failure()):
                self._session.tell(FromRank(path_note=end.on_slower_path(reason, lost)))
        elif reason:
            self._session.daemon.tell(FromRank(path_note=end.on_slower_path(reason, 0)))
        else:
            self._runtime.background.start(self._dead_peers.on_hangup(end))
