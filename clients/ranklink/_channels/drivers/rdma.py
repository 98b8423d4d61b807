"""A rank's part in setting RDMA channels up, and in reporting their paths' failures."""

import math
from collections.abc import Sequence

from ranklink import _native
from ranklink._async.steps import Steps, pause
from ranklink._channels.end import End
from ranklink._session.member import Member
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import (
    ChannelCut,
    ChannelReady,
    FromRank,
    MakeQueues,
    PathNote,
    QueuesMade,
)
from ranklink.v1.types_pb2 import Path, Queues

_FULL_SOCKET_PAUSE = 0.01


class QueuePairs:
    """Those of channels that are not ready yet. Dropping the last reference frees them."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._made: dict[str, dict[tuple[str, str], _native.RdmaPath]] = {}

    def make(self, order: MakeQueues) -> None:
        made = self._made[order.channel_id] = {}
        answer = QueuesMade(channel_id=order.channel_id)
        for path in order.paths:
            nic, settings = path.nic, self._member.options.rdma
            try:
                queues = _native.RdmaPath(nic.device, nic.port, nic.gid_index, *settings)
            except Unavailable as error:
                answer.queues.add(refusal=str(error))
            else:
                made[_ends(path)] = queues
                answer.queues.append(_to_wire(queues.address()))
        _tell(self._member, FromRank(queues_made=answer))

    def connect(self, ready: ChannelReady) -> list[tuple[_native.RdmaPath, int]]:
        """Returns the paths that the channel keeps, with their weights, and frees the rest."""
        made = self._made.pop(ready.channel.id, {})
        kept = []
        for peer, path in zip(ready.queues[:], ready.channel.paths, strict=False):
            made[_ends(path)].connect(_from_wire(peer))
            kept.append((made[_ends(path)], path.weight))
        return kept

    def free(self, channel_id: str) -> None:
        self._made.pop(channel_id, None)

    def free_all(self) -> None:
        self._made.clear()


def report_loss(member: Member, end: End, reason: str, lost: int) -> None:
    """`lost` has a bit for each path that is lost so far."""
    info = end.info
    if end.error or end.native.failure():
        return
    before = _in_use(info.paths)
    gone = [p for index, p in enumerate(info.paths) if lost >> index & 1 and not p.is_lost]
    for path in gone:
        path.is_lost = True
    if any(path.is_lost for path in before):
        news = f"moved from {_names(gone)} to {_names(_in_use(info.paths))}: {reason}"
    else:
        news = f"lost the backup {_names(gone)}: {reason}"
    # The latest leads, since the daemon cuts a long note short.
    info.note = "; before that, ".join(filter(None, (news, info.note)))
    _tell(member, FromRank(path_note=PathNote(channel_id=info.id, note=info.note, lost_paths=lost)))


def report_cut(member: Member, end: End, reason: str) -> None:
    """The peer may be idle, and would then never find out."""
    cut = ChannelCut(channel_id=end.info.id, reason=reason)
    _tell(member, FromRank(channel_cut=cut))


def _in_use(paths: Sequence[Path]) -> list[Path]:
    left = [path for path in paths if not path.is_lost]
    return [path for path in left if path.weight] or left[:1]


def _names(paths: list[Path]) -> str:
    return " and ".join(dict.fromkeys(path.nic.device or "TCP" for path in paths))


def _ends(path: Path) -> tuple[str, str]:
    return path.local.address, path.remote.address


def _to_wire(mine: _native.QueueAddress) -> Queues:
    return Queues(
        gid=bytes(mine.gid),
        lid=mine.lid,
        mtu=mine.mtu,
        numbers=mine.numbers,
        first_packet=mine.first_packet,
        reads=mine.reads,
    )


def _from_wire(peer: Queues) -> _native.QueueAddress:
    return _native.QueueAddress(
        list(peer.gid), peer.lid, peer.mtu, list(peer.numbers), peer.first_packet, peer.reads
    )


def _tell(member: Member, packet: FromRank) -> None:
    if not (member.is_attached and member.daemon.tell(packet)):
        member.background.start(_tell_later(member, packet))


def _tell_later(member: Member, packet: FromRank) -> Steps[None]:
    """Outlasts a full socket or a restart. No caller waits for it, and it ends with the group."""
    while member.rank not in member.gone:
        yield from pause(_FULL_SOCKET_PAUSE)
        yield from member.changes.until(lambda: member.is_attached, math.inf)
        if member.daemon.tell(packet):
            return
