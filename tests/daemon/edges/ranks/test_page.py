import struct
import zlib

from hypothesis import given
from hypothesis import strategies as st

from ranklink.v1.attach_pb2 import PageWait, PageWaits
from ranklink.v1.node_pb2 import DiagnoseResponse
from ranklinkd.core.records.activity import RankState
from ranklinkd.edges.ranks import page
from ranklinkd.wire import codec

TIMEOUT_CAUSES = {"not_calling", "frozen", "deadlock", "daemon_down", "link_down"}


def page_with(waits=b"", operations=0, entries=b""):
    header = struct.pack("<I4xQ", 1, operations).ljust(64, b"\0")
    listed = struct.pack("<II", len(waits), zlib.crc32(waits)) + waits
    return (header + entries).ljust(4096, b"\0") + listed.ljust(4096, b"\0")


@given(st.binary(max_size=99), st.integers(0, 2**64 - 1), st.binary(max_size=2560))
def test_any_page_can_be_read_and_reported(waits, operations, entries):
    activity = page.parse(page_with(waits, operations, entries), 10.0)
    report = DiagnoseResponse(ranks=[codec.encode(RankState(0, "n", 1, "running", activity))])
    assert report.ranks[0].activity.operations == operations


def test_a_page_is_distrusted():
    wait = PageWait(wait={"operation": "a\nb" * 99, "peers": [1]}, since=float("nan"))
    data = page_with(PageWaits(waits=[wait]).SerializeToString())
    (seen,) = page.parse(data, 10.0).waits
    assert (seen.operation, seen.seconds) == ("ab" * 10 + "a", 0)
    torn = data[:4110] + b"x" + data[4111:]
    assert page.parse(torn, 10.0).waits == ()
    assert page.parse(data[:-1], 10.0) is None
