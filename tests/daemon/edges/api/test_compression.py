import gzip
import zlib

import pytest

from ranklink.v1 import channel_pb2, job_pb2, node_pb2, topology_pb2
from ranklinkd.edges.rpc.compression import inflated


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
async def test_a_request_is_inflated_no_further_than_the_limit(compress):
    data = compress(bytes(1000))
    assert await inflated(data, 1001) == bytes(1000)
    assert await inflated(data, 10) == bytes(10)
    assert await inflated(data[:-1], 1001) == data[:-1]


@pytest.mark.parametrize("data", [b"", b"\x0a\x01x", b"\x78\x01", b"\x78\x05\x0a\x01x", b"\x1f"])
async def test_other_bytes_are_left_for_the_parser(data):
    assert await inflated(data, 100) == data


def test_no_request_starts_as_zlib_does():
    for module in (channel_pb2, job_pb2, node_pb2, topology_pb2):
        (service,) = module.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            field = method.input_type.fields_by_number.get(15)
            assert not field or field.cpp_type in (field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE)
