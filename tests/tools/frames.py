"""A link's frames, made and read in one go."""

from ranklinkd.core.records.messages import queue_of
from ranklinkd.core.work import finish
from ranklinkd.peers import frames


def pack(framer, *messages):
    body = [piece for each in messages for piece in finish(frames.encode(each, queue_of(each)))]
    return b"".join(finish(framer.seal(body)))


def unpack(framer, frame, is_large=False):
    envelopes = finish(framer.open(memoryview(frame)))
    decoded = (finish(frames.decode(each, is_large=is_large)) for each in envelopes)
    return tuple(filter(None, decoded))
