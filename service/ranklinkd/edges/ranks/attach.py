"""attach.sock, for what gRPC cannot do: show who calls, pass descriptors and push events."""

import asyncio
import secrets
import socket
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import structlog

from ranklink.errors import Error, InvalidArgument, Mismatch, PermissionDenied
from ranklink.v1 import attach_pb2 as pb
from ranklink.v1.types_pb2 import Fault
from ranklinkd.core.limits import NOTE_CHARACTERS, over_quota
from ranklinkd.core.records import effects
from ranklinkd.core.records.activity import Activity, Progress
from ranklinkd.core.records.events import (
    ChannelCut,
    Detached,
    LeaseAttached,
    PagesRead,
    PathNoted,
    PathsPrepared,
    PeerDied,
    Reconnect,
)
from ranklinkd.core.records.values import Caller, Labels
from ranklinkd.edges.channels import descriptors
from ranklinkd.edges.network import sockets
from ranklinkd.edges.ranks import descriptor_quota, packets
from ranklinkd.edges.ranks.descriptor_quota import PER_SESSION
from ranklinkd.edges.ranks.session import Session
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner

VERSION = 1

_NOTICES_PER_CHECK = 16
_MAX_LABELS, _LABEL_CHARACTERS = 16, 256
# A rank reliably reads a refusal only in answer to its first packet. So this many connections past
# the quota may wait to send one.
_WAITING_FOR_REFUSAL = 4

_log = structlog.get_logger()


class Attach:
    def __init__(self, runner: Runner, path: Path) -> None:
        self._runner = runner
        self._sessions: dict[int, Session] = {}
        self._by_token: dict[str, Session] = {}
        self._by_uid: defaultdict[int, set[Session]] = defaultdict(set)
        self._notices_sent: Counter[int] = Counter()
        self._unsent_bytes: Counter[int] = Counter()
        self._deadlines: dict[Session, asyncio.TimerHandle] = {}
        self._ids = count()
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(str(path))
        listener.listen(sockets.BACKLOG)
        self._acceptor = sockets.Acceptor(listener, self._on_connection)
        runner.on(effects.SendNotice, self._send_notice)
        runner.on(effects.ReadPages, self._read_pages)

    @property
    def is_idle(self) -> bool:
        return not self._sessions

    def caller(self, token: str) -> Caller:
        if session := self._by_token.get(token):
            return session.caller
        raise PermissionDenied(
            "the token is not valid: its attach socket has closed, or the daemon has restarted; "
            "attach again"
        )

    def activity(self, number: int) -> Activity | None:
        session = self._sessions.get(number)
        return session.page.read() if session else None

    def progress(self, number: int) -> Progress | None:
        session = self._sessions.get(number)
        return session.page.progress() if session else None

    def _read_pages(self, effect: effects.ReadPages) -> None:
        clock = time.monotonic()
        readings = (
            session.page.read_timeline(rank, session.caller.pid, effect.cursors.get(rank))
            for rank, number in effect.sessions.items()
            if (session := self._sessions.get(number))
        )
        self._runner.submit(PagesRead(effect.number, clock, tuple(filter(None, readings))))

    def close(self) -> None:
        self._acceptor.close()
        for session in list(self._sessions.values()):
            session.close()

    def _on_connection(self, connection: socket.socket) -> None:
        number = next(self._ids)
        try:
            session = self._sessions[number] = Session(
                number,
                connection,
                self._runner.scheduler,
                self._unsent_bytes,
                self._on_packet,
                self._on_end,
            )
        except OSError:
            connection.close()
            return
        self._by_uid[session.caller.uid].add(session)
        if error := self._quota_error(session.caller.uid, _WAITING_FOR_REFUSAL):
            self._refuse(session, Rejection.LIMIT, error)
            return
        silence = InvalidArgument("attach: no packet came; expected one within handshake_timeout")
        self._deadlines[session] = asyncio.get_running_loop().call_later(
            self._runner.node.limits.handshake_timeout,
            partial(self._refuse, session, Rejection.SILENT, silence),
        )

    def _quota_error(self, uid: int, allowance: int = 0) -> Error | None:
        count, limit = len(self._by_uid[uid]), descriptor_quota.per_user(self._runner)
        if (count - allowance) * PER_SESSION <= limit:
            return None
        state = f"this user has {count} ranks attached, at {PER_SESSION} descriptors each"
        return over_quota(descriptor_quota.SETTING, limit, "attach", state)

    def _refuse(self, session: Session, kind: Rejection, error: Error) -> None:
        self._runner.rejected[kind] += 1
        _log.warning(f"refused to attach ({kind})", uid=session.caller.uid, reason=str(error))
        session.send(pb.ToRank(refused=Fault(**error.fault_fields())))
        session.close()

    def _on_end(self, session: Session) -> None:
        del self._sessions[session.caller.session]
        self._by_token.pop(session.token, None)
        self._by_uid[session.caller.uid].remove(session)
        if deadline := self._deadlines.pop(session, None):
            deadline.cancel()
        page = session.page
        self._runner.submit(
            Detached(session.caller.session, page.read(), session.end_reason, page.goodbye())
        )

    def _on_packet(self, session: Session, packet: pb.FromRank) -> None:
        kind, number = packet.WhichOneof("kind"), session.caller.session
        if deadline := self._deadlines.pop(session, None):
            deadline.cancel()
            self._attach(session, packet)
        elif kind == "path_note":
            note = packet.path_note
            text = note.note[:NOTE_CHARACTERS]
            self._runner.submit(PathNoted(number, note.channel_id, text, note.lost_paths))
        elif kind == "queues_made":
            made = packet.queues_made
            data = packets.path_data(made.queues)
            self._runner.submit(PathsPrepared(number, made.channel_id, data))
        elif kind == "peer_died":
            self._runner.submit(PeerDied(number, packet.peer_died.rank, packet.peer_died.ticket))
        elif kind == "reconnect":
            wanted = packet.reconnect
            self._runner.submit(Reconnect(number, wanted.channel_id, wanted.number))
        elif kind == "channel_cut":
            cut = packet.channel_cut
            self._runner.submit(ChannelCut(number, cut.channel_id, cut.reason[:NOTE_CHARACTERS]))

    def _attach(self, session: Session, packet: pb.FromRank) -> None:
        if refusal := self._quota_error(session.caller.uid):
            self._refuse(session, Rejection.LIMIT, refusal)
            return
        try:
            if not packet.HasField("attach"):
                raise InvalidArgument("attach: the first packet is not Attach; expected that")
            if packet.attach.version < VERSION:
                raise Mismatch(
                    f"attach version differs: the rank speaks {packet.attach.version} and the "
                    f"daemon {VERSION}; upgrade the rank's ranklink"
                )
            if packet.attach.lease:
                self._runner.node.jobs.unattached(packet.attach.lease)
        except Error as error:
            self._refuse(session, Rejection.MALFORMED, error)
            return
        session.caller = replace(
            session.caller,
            transports=packets.transports(packet.attach),
            heals=packet.attach.heals,
            labels=_labels(packet.attach),
            can_encrypt=packet.attach.can_encrypt,
        )
        session.token = secrets.token_hex(16)
        self._by_token[session.token] = session
        config = self._runner.node.config
        attached = pb.Attached(
            version=VERSION,
            token=session.token,
            node=config.node,
            node_timeout=config.node_timeout,
            can_encrypt=config.can_encrypt,
        )
        session.send(pb.ToRank(attached=attached))
        if packet.attach.lease and session.caller.session in self._sessions:
            self._runner.submit(LeaseAttached(packet.attach.lease, session.caller))

    def _send_notice(self, effect: effects.SendNotice) -> None:
        session = self._sessions.get(effect.session)
        passed = descriptors.gather(*effect.descriptors)
        if session is None:
            passed.close()
            return
        session.enqueue(packets.of(effect.notice), packets.cost(effect.notice), passed)
        if session.unsent_bytes:
            self._check_unsent(session)
        if effect.descriptors:
            self._check_descriptors(session.caller.uid)

    def _check_unsent(self, session: Session) -> None:
        """Cuts off the rank that is furthest behind, if its user's packets take too much memory."""
        uid = session.caller.uid
        if self._unsent_bytes[uid] > self._runner.node.limits.max_bytes_per_user:
            slowest = max(self._by_uid[uid], key=lambda each: each.unsent_bytes)
            slowest.cut_off("its user's max_bytes_per_user")

    def _check_descriptors(self, uid: int) -> None:
        """Cuts off the rank that is furthest behind, if its user holds too many descriptors."""
        self._notices_sent[uid] += 1
        if self._notices_sent[uid] % _NOTICES_PER_CHECK:
            return
        backlogs = {session: session.backlog() for session in self._by_uid[uid]}
        held = len(backlogs) * PER_SESSION + sum(backlogs.values())
        if held > descriptor_quota.per_user(self._runner):
            max(backlogs, key=backlogs.__getitem__).cut_off(
                f"its user's {descriptor_quota.SETTING}"
            )


def _labels(attach: pb.Attach) -> Labels:
    kept = sorted(attach.labels.items())[:_MAX_LABELS]
    return tuple((name[:_LABEL_CHARACTERS], text[:_LABEL_CHARACTERS]) for name, text in kept)
