import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.v1.channel_pb2 import UpdateMemoryRequest
from ranklink.v1.job_pb2 import RestoreRequest
from ranklinkd.core.work import finish
from ranklinkd.wire import pieces
from tests.tools.messages import messages_of


@settings(max_examples=40)
@given(st.sampled_from([RestoreRequest, UpdateMemoryRequest]), st.integers(1, 60), st.data())
def test_parsing_in_pieces_agrees_with_protobuf(kind, size, data):
    parts = data.draw(st.lists(messages_of(kind), max_size=2))
    whole = bytearray(b"".join(part.SerializeToString() for part in parts))
    whole = whole[: data.draw(st.none() | st.integers(0, len(whole)))]

    def outcome(parse):
        try:
            parse(message := kind())
        except DecodeError:
            return None
        return message.SerializeToString(deterministic=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", size)
        in_pieces = outcome(lambda message: finish(pieces.merge(message, memoryview(whole))))
    assert in_pieces == outcome(lambda message: message.MergeFromString(bytes(whole)))
