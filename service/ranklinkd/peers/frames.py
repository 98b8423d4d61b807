"""A link's frames after the handshake: batches of messages, each batch with an HMAC."""

import hmac
import weakref
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import get_args

from google.protobuf.message import DecodeError

from ranklinkd import codec, rosters
from ranklinkd.core.messages import Formed, Message
from ranklinkd.peers.v1.peers_pb2 import Batch, Envelope

# A full set of regions is 35 MB, and a roster up to limits.ROSTER_BYTES.
LARGEST_FRAME = 64 << 20

# The daemon that gets a frame acts on all of it before it serves anyone else.
_BATCH_BYTES = 8 << 10
_MAC_BYTES = sha256().digest_size
_KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}
# A root sends one roster to every node. By the id of each message that is still alive.
_formed: dict[int, bytes] = {}


class Framer:
    """Each direction has its own key and counts its frames, so none can be replayed or moved."""

    def __init__(self, *, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key = sending_key
        self._receiving_key = receiving_key
        self._sent = 0
        self._received = 0

    def pack(self, messages: Iterable[Message]) -> Iterator[bytes]:
        batch = bytearray()
        for message in messages:
            batch += _encode(message)
            if len(batch) >= _BATCH_BYTES:
                yield self._seal(bytes(batch))
                batch.clear()
        if batch:
            yield self._seal(bytes(batch))

    def _seal(self, body: bytes) -> bytes:
        self._sent += 1
        return _mac(self._sending_key, self._sent, body) + body

    def unpack(self, frame: bytes) -> tuple[Message, ...]:
        """Raises ValueError, after which the link must close."""
        mac, body = frame[:_MAC_BYTES], frame[_MAC_BYTES:]
        self._received += 1
        if not hmac.compare_digest(mac, _mac(self._receiving_key, self._received, body)):
            raise ValueError("a frame is not authentic")
        try:
            batch = Batch.FromString(body)
        except DecodeError as error:
            raise ValueError("a frame is malformed") from error
        return tuple(
            _decode(kind, envelope)
            for envelope in batch.messages[:]
            if (kind := envelope.WhichOneof("kind"))
        )


def _decode(kind: str, envelope: Envelope) -> Message:
    message = codec.decode(_KINDS[kind], getattr(envelope, kind))
    if isinstance(message, Formed):
        rosters.remember(message.roster, envelope.formed.roster)
    return message


def _encode(message: Message) -> bytes:
    """As a batch of one. Protobuf reads batches that are joined end to end as one."""
    batch = Batch()
    if not isinstance(message, Formed):
        batch.messages.add(**{type(message).__name__.lower(): codec.encode(message)})
        return batch.SerializeToString()
    if id(message) not in _formed:
        formed = batch.messages.add(formed={"owner": message.owner}).formed
        formed.roster.MergeFromString(rosters.packed(message.roster))
        _formed[id(message)] = batch.SerializeToString()
        weakref.finalize(message, _formed.pop, id(message))
    return _formed[id(message)]


def _mac(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, sha256)
