"""A link's frames, made and read in one go."""

from ranklinkd.core.records.messages import queue_of
from ranklinkd.core.work import finish
from ranklinkd.peers import frames


def pack(framer, *messages, compress=True):
    encoded = (frames.encode(each, queue_of(each), compress=compress) for each in messages)
    body = [piece for steps in encoded for piece in finish(steps)]
    return b"".join(finish(framer.seal(body)))


def unpack(framer, frame, is_large=False):
    envelopes = finish(framer.open(memoryview(frame)))
    decoded = (finish(frames.decode(each, is_large=is_large)) for each in envelopes)
    return tuple(filter(None, decoded))
