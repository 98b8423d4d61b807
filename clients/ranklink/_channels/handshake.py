"""A rank's part in connecting a channel: it prepares the paths, and swaps ready bytes.

All of it runs on the background thread.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from weakref import ref

from ranklink._base import faults
from ranklink._channels import drivers
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.drivers.interface import Driver
from ranklink._channels.end import End
from ranklink._daemon.session import Session
from ranklink._native import Descriptor, TlsConnection
from ranklink._state.runtime import Runtime
from ranklink.errors import Error, StaleHandle, Unavailable
from ranklink.v1.attach_pb2 import ChannelReady, FromRank, MakeQueues, QueuesMade

# Of node_timeout.
_HANDSHAKE_SHARE = 0.3


class Handshakes:
    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        table: ChannelTable,
        loaded: Mapping[str, Driver],
        *,
        must_encrypt: bool,
    ) -> None:
        self._must_encrypt = must_encrypt
        self._runtime = runtime
        self._session = session
        self._table = table
        self._drivers = loaded
        self._prepared: dict[str, dict[str, object]] = {}
        """By channel id and transport, what drivers have prepared for unready channels."""
        self._connecting: dict[End, Future[None]] = {}
        """The ends whose drivers are still connecting on other threads."""
        self._unconfirmed: dict[End, int] = {}
        """The socket of each end that waits for its peer's ready byte."""
        self.on_reset: Callable[[End, str], None] = lambda *_: None
        """Gets each end that heals, and whose socket has failed before that byte came."""

    def prepare_paths(self, request: MakeQueues) -> None:
        transport = drivers.transport_of(request)
        queues, prepared = self._drivers[transport].prepare_paths(request)
        self._prepared.setdefault(request.channel_id, {})[transport] = prepared
        answer = QueuesMade(channel_id=request.channel_id, queues=queues)
        self._session.tell(FromRank(queues_made=answer))

    def free_paths(self, channel_id: str) -> None:
        self._prepared.pop(channel_id, None)

    def free_all_paths(self) -> None:
        self._prepared.clear()

    def accept(self, ready: ChannelReady, descriptors: list[Descriptor]) -> End | None:
        """Adds the end to the table. None for a second default channel to one peer."""
        info, worker = ready.channel, self._runtime.worker
        prepared = self._prepared.pop(info.id, {}).get(info.transport)
        if not info.automatic:
            native = worker.make_channel(info.peer, threaded=info.engine == "cpu_ts")
        elif info.peer not in self._table.defaults:
            native = worker.default_channel(info.peer)
        else:
            return None
        driver = self._drivers[info.transport]
        end = End(info, native, driver, driver.connect(ready, prepared), descriptors, ready.key)
        if self._must_encrypt and not (info.encrypted or driver.is_local):
            message = (
                f"channel {info.name!r} must be encrypted, but a daemon has offered it in clear "
                "text; upgrade the daemons of both ranks"
            )
            end.refuse(Unavailable(message, ranks=[info.rank, info.peer]))
        if work := driver.connecting(prepared):
            self._connecting[end] = work
        self._table.add(end)
        end.note_initial_regions(self._table.creating_with_regions.get(end.spec_key, ()))
        return end

    def swap_ready_bytes(self, end: End) -> None:
        """The peer may send as soon as it has read this end's byte."""
        if work := self._connecting.get(end):
            work.add_done_callback(lambda _: self._runtime.background.call(self._on_connected, end))
        else:
            self._send_ready_byte(end)

    def _on_connected(self, end: End) -> None:
        with self._runtime.changing():
            if self._connecting.pop(end, None) and not self._runtime.is_closed:
                self._send_ready_byte(end)

    def _send_ready_byte(self, end: End) -> None:
        end.send_ready()
        if not (socket := end.socket) or socket.receive_ready():
            self._on_confirmed(end)
        else:
            self._unconfirmed[end] = socket.fileno()
            self._runtime.background.loop.add_reader(socket.fileno(), self._on_readable, end)
            if end.info.encrypted:
                seconds = _HANDSHAKE_SHARE * self._session.daemon.node_timeout
                self._runtime.background.loop.call_later(seconds, self._on_overdue, ref(end))

    def _on_overdue(self, reference: ref[End]) -> None:
        """A handshake that has lost bytes on the way neither ends nor fails."""
        with self._runtime.changing():
            end = reference()
            socket = end.socket if end and end in self._unconfirmed else None
            if end and isinstance(socket, TlsConnection) and socket.awaits_rest():
                self.on_reset(end, "its TLS handshake has stopped half-way")

    def _on_readable(self, end: End) -> None:
        with self._runtime.changing():
            self.read_ready_byte(end, is_last_try=False)

    def read_ready_byte(self, end: End, *, is_last_try: bool) -> None:
        if self._connecting.pop(end, None):
            self._abandon(end)
        if end not in self._unconfirmed:
            return
        is_ready = end.socket.receive_ready() if end.socket else False
        if is_ready is None and not is_last_try:
            return
        self._runtime.background.loop.remove_reader(self._unconfirmed[end])
        if not is_ready and end.info.heals and not is_last_try:
            # The peer may have had this end's byte, and be using the channel.
            self.on_reset(end, end.socket_failure)
            return
        del self._unconfirmed[end]
        if is_ready:
            self._on_confirmed(end)
        else:
            self._abandon(end)

    def confirm_without_ready_byte(self, end: End) -> None:
        """For an end with a new connection, which it gets only if the peer has its end."""
        if end in self._unconfirmed:
            self._runtime.background.loop.remove_reader(self._unconfirmed.pop(end))
            self._on_confirmed(end)

    def _abandon(self, end: End) -> None:
        end.fail(StaleHandle("the peer never got its end of the channel"))
        end.forget_all()

    def _on_confirmed(self, end: End) -> None:
        """A default channel opens at once. Any other is opened by the call that asked for it."""
        end.confirm()
        if end.info.automatic and end.info.peer not in self._table.defaults:
            self._table.set_default(end)
            try:
                end.open()
            except Error as error:
                end.native.close(faults.pack(error))
