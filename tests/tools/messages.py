"""Arbitrary protobuf messages, with values that a daemon could take seriously."""

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import strategies as st

from ranklink._protobuf import is_repeated

# Any other text could be a host's name, and would be looked up.
_TEXT = st.sampled_from(["", "t ?", "cpu?", "127.0.0.1", "::1", "\0", "\x1b[2J\n", "\u00e9" * 300])
_WORDS = st.sampled_from(["shm", "tcp", "rdma", "cpu", "aiv", "host", "device", "PeerLost"])
_ADDRESSES = {"root", "address", "peer", "addresses", "peers"}
_SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_DOUBLE: st.floats(),
    Field.CPPTYPE_INT32: st.sampled_from([0, 1, -1, 2**31 - 1]),
    Field.CPPTYPE_INT64: st.sampled_from([0, 1, -1, 2**63 - 1]),
    Field.CPPTYPE_UINT32: st.sampled_from([0, 1, 2, 2**32 - 1]),
    Field.CPPTYPE_UINT64: st.sampled_from([0, 1, 2**64 - 1]),
}


def messages_of(kind):
    fields = {field.name: _values(field) for field in kind.DESCRIPTOR.fields}
    return st.fixed_dictionaries({}, optional=fields).map(lambda given: kind(**given))


def _values(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(_values, field.message_type.fields), max_size=3)
    if field.message_type:
        one = messages_of(GetMessageClass(field.message_type))
    elif field.type == Field.TYPE_BYTES:
        one = st.binary(max_size=20)
    elif field.type == Field.TYPE_STRING:
        one = _TEXT if field.name in _ADDRESSES else _TEXT | _WORDS
    else:
        one = _SCALARS[field.cpp_type]
    return st.lists(one, max_size=3) if is_repeated(field) else one
