"""A job that connects one process to some others, and the messages on its channels."""

import json
import threading
from typing import Any, cast

from ranklink._ops.running_transfer import Transfer
from ranklink.channel import Channel
from ranklink.group import Group
from ranklink.spec import ChannelSpec
from ranklink.work import Work

Message = dict[str, Any]

_LENGTH_BYTES = 8
_NEVER_NOTIFIED = 0
_IDLE_SECONDS = 1.0


class Connection:
    """The job's last rank has a channel to each of the others. Any thread may close it."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.channels: list[Channel] = []
        self._closing = threading.Lock()

    def open(self) -> list[Channel]:
        last = self.group.size - 1
        peers = range(last) if self.group.rank == last else [last]
        self.channels = self.group.create_channels([ChannelSpec(peer, "weights") for peer in peers])
        return self.channels

    def peer_name(self) -> str:
        job, last = self.group._member.job, self.group.size - 1
        return f"node {job.node_of(last)}, pid {job.roster.members[last].pid}"

    def watch(self) -> Work:
        """Returns work that fails when the first channel ends."""
        work: Work = self.channels[0].wait(_NEVER_NOTIFIED, async_op=True)
        return work

    def close(self) -> None:
        with self._closing:
            self.group.close(timeout=0)


def idle_until(work: Work) -> None:
    """Waits for a peer that owes no answer, so the daemon must not report a stall.

    Closing the connection ends the wait.
    """
    while not work.done():
        cast(Transfer, work._operation).block(_IDLE_SECONDS)
    work.wait()


def tell(channel: Channel, **message: object) -> None:
    body = json.dumps(message).encode()
    channel.send(len(body).to_bytes(_LENGTH_BYTES, "little"))
    channel.send(body)


def answer(channel: Channel) -> Message:
    """Receives a message that is due now."""
    channel.recv(length := bytearray(_LENGTH_BYTES))
    return _body(channel, length)


def next_message(channel: Channel) -> Message:
    """Receives a message that may come at any time."""
    idle_until(channel.recv(length := bytearray(_LENGTH_BYTES), async_op=True))
    return _body(channel, length)


def _body(channel: Channel, length: bytearray) -> Message:
    channel.recv(body := bytearray(int.from_bytes(length, "little")))
    message: Message = json.loads(body)
    return message
