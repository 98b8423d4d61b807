"""A link's frames after the handshake: batches of messages, each batch with an HMAC."""

import hmac
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256

from google.protobuf.message import DecodeError

from ranklinkd.core.records.messages import Formed, Message
from ranklinkd.core.records.values import Roster
from ranklinkd.core.work import Steps, chunks
from ranklinkd.peers.v1 import peers_pb2
from ranklinkd.peers.v1.peers_pb2 import Batch, Envelope, Part
from ranklinkd.wire import codec, pieces, rosters
from ranklinkd.wire.schema import ENVELOPE_FIELDS

# The regions of one channel end take up to 35 MB, and a roster up to limits.ROSTER_LINK_BYTES.
MAX_FRAME_BYTES = 64 << 20
MAC_BYTES = sha256().digest_size

_HASHED_PER_STEP = 64 << 10
_PART_BYTES = 64 << 10
_KINDS = {name: kind for kind, name in ENVELOPE_FIELDS.items()}
_FIELDS = {kind: Envelope.DESCRIPTOR.fields_by_name[name] for name, kind in _KINDS.items()}


class Framer:
    """Each direction has its own key and counts its frames, so none can be replayed or moved."""

    def __init__(self, *, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key = sending_key
        self._receiving_key = receiving_key
        self._sent = 0
        self._received = 0

    def seal(self, body: list[bytes]) -> Steps[list[bytes]]:
        self._sent += 1
        return [(yield from _mac(self._sending_key, self._sent, body)), *body]

    def open(self, frame: memoryview) -> Steps[Sequence[Envelope]]:
        """Raises ValueError, after which the link must close."""
        return (yield from parse((yield from self.verify(frame))))

    def verify(self, frame: memoryview) -> Steps[memoryview]:
        """Returns the frame's body. Raises as `open` does."""
        mac, body = frame[:MAC_BYTES], frame[MAC_BYTES:]
        self._received += 1
        parts = (body[at : at + _HASHED_PER_STEP] for at in range(0, len(body), _HASHED_PER_STEP))
        expected = yield from _mac(self._receiving_key, self._received, parts)
        if not hmac.compare_digest(mac, expected):
            raise ValueError("a frame is not authentic")
        return body


def parse(body: memoryview) -> Steps[Sequence[Envelope]]:
    """Raises ValueError."""
    try:
        yield from pieces.merge(batch := Batch(), body)
    except DecodeError as error:
        raise ValueError("a frame is malformed") from error
    return batch.messages[:]


def in_parts(encoded: list[bytes], queue: str) -> Iterator[list[bytes]]:
    left = pieces.size(encoded)
    for piece in encoded:
        for at in range(0, len(piece), _PART_BYTES):
            left -= len(data := piece[at : at + _PART_BYTES])
            envelope = Envelope(part=Part(data=data, is_last=not left), queue=queue)
            yield [Batch(messages=[envelope]).SerializeToString()]


def encode(message: Message, queue: str, *, compress: bool) -> Steps[list[bytes]]:
    """Encodes a Batch with one message. Protobuf reads concatenated batches as one batch."""
    if isinstance(message, Formed):
        packed = yield from _encode_formed(message, compress=compress)
    elif codec.is_short(message):
        batch = Batch()
        batch.messages.add(queue=queue, **{_FIELDS[type(message)].name: codec.encode(message)})
        return [batch.SerializeToString()]
    else:
        protobuf_type = type(getattr(Envelope(), _FIELDS[type(message)].name))
        packed = yield from codec.pack(protobuf_type, message)
    envelope = pieces.enclose(_FIELDS[type(message)].number, packed)
    envelope += pieces.enclose(Envelope.QUEUE_FIELD_NUMBER, [queue.encode()])
    return pieces.enclose(Batch.MESSAGES_FIELD_NUMBER, envelope)


def decode(envelope: Envelope, *, is_large: bool) -> Steps[Message | None]:
    """None for a kind of message that a later release added. Raises ValueError."""
    if (name := envelope.WhichOneof("kind") or "") not in _KINDS:
        return None
    kind, given = _KINDS[name], getattr(envelope, name)
    if kind is Formed:
        return (yield from _decode_formed(given))
    return (yield from codec.unpack(kind, given)) if is_large else codec.decode(kind, given)


def _encode_formed(formed: Formed, *, compress: bool) -> Steps[list[bytes]]:
    kind = peers_pb2.Formed
    head = kind(owner=formed.owner, branch=formed.branch, relay_to=formed.relay_to)
    packed = [head.SerializeToString()]
    if not compress:
        plain = yield from rosters.pack(formed.roster)
        return packed + pieces.enclose(kind.ROSTER_FIELD_NUMBER, plain)
    for blocks in chunks((yield from rosters.compress(formed.roster))):
        for block in blocks:
            # Not copied, so that all links share the blocks.
            packed += pieces.enclose(kind.COMPRESSED_ROSTER_FIELD_NUMBER, [block])
        yield
    return packed


def _decode_formed(given: peers_pb2.Formed) -> Steps[Formed]:
    if given.compressed_roster:
        roster = yield from rosters.inflate(given.compressed_roster)
    else:
        roster = yield from codec.unpack(Roster, given.roster)
        rosters.remember(roster, [given.roster.SerializeToString()])
    return Formed(roster, given.owner, given.branch, tuple(given.relay_to[:]))


def _mac(key: bytes, number: int, body: Iterable[bytes | memoryview]) -> Steps[bytes]:
    mac, hashed = hmac.new(key, number.to_bytes(8), sha256), 0
    for part in body:
        mac.update(part)
        if (hashed := hashed + len(part)) >= _HASHED_PER_STEP:
            hashed = 0
            yield
    return mac.digest()
