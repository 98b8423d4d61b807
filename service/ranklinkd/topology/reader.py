"""Recognises a rank table's format and hands it to that format's reader."""

from collections.abc import Callable
from typing import Any

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.topology import syntax, v1
from ranklinkd.topology.fields import invalid, missing, tidy_keys
from ranklinkd.topology.table import RankTable

_Reader = Callable[[dict[str, Any]], RankTable]

# Keyed by number, so that 1, 1.0 and "1.0" are one version.
_READERS: dict[float, _Reader] = {1.0: v1.read}
_READABLE = "this release reads version 1.0"
# These products write files that claim a rank table's version and have another shape.
_LOOK_ALIKES = {
    "server_group_list": "MindIE",
    "prefill_device_list": "vllm-ascend",
    "decode_device_list": "vllm-ascend",
}


def read_table(data: bytes) -> RankTable:
    """Parses and checks the contents of a rank table file, in time linear in its size.

    Raises Unavailable while the table's status is "initializing", when reading it again later may
    succeed, and InvalidArgument for any other fault.
    """
    value = syntax.parse(data)
    try:
        document = tidy_keys(value)
    except ValueError as error:
        raise invalid("the top level", value, str(error)) from None

    # First, because the stub that Kubernetes mounts has nothing but a status.
    if _status(document) == "initializing":
        raise Unavailable(
            "rank table: status is 'initializing'; wait until its writer sets it to 'completed'"
        )
    _refuse_look_alike(document)
    read = _reader_for(document)
    if "status" not in document:
        raise missing("status", "'completed'")
    if _status(document) != "completed":
        raise invalid("status", document["status"], "'completed'")
    return read(document)


def _status(document: dict[str, Any]) -> str | None:
    status = document.get("status")
    return status.strip().lower() if isinstance(status, str) else None


def _refuse_look_alike(document: dict[str, Any]) -> None:
    for key, product in _LOOK_ALIKES.items():
        if key in document and "server_list" not in document:
            raise InvalidArgument(
                f"rank table: {key} marks this as a {product} file; "
                "expected an HCCL rank table, with server_list at its top level"
            )


def _reader_for(document: dict[str, Any]) -> _Reader:
    if "version" not in document:
        if "group_list" in document:
            raise InvalidArgument(
                f"rank table: group_list with no version is a group template; {_READABLE}"
            )
        raise missing("version", f"'1.0' ({_READABLE})")
    version = document["version"]
    try:
        return _READERS[float(str(version))]
    except (KeyError, ValueError):
        raise invalid("version", version, f"'1.0' ({_READABLE})") from None
