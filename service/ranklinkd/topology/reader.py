"""Recognises a rank table's format and hands it to that format's reader."""

from ranklink.errors import Cause, InvalidArgument, Unavailable
from ranklinkd.topology import clusterd, fields, groups, syntax, topology_file, v1, v1_1, v2
from ranklinkd.topology.json_objects import JsonObject, is_blank
from ranklinkd.topology.table import RankTable

# These products write files that claim a rank table's version and have another shape.
_LOOK_ALIKES = {
    "server_group_list": "MindIE",
    "prefill_device_list": "vllm-ascend",
    "decode_device_list": "vllm-ascend",
}
_VERSIONS = (
    "'1.0', '1.1', '1.2' or '2.0', or none with a group_list or with ClusterD's status 'complete'"
)


def read_table(data: bytes | memoryview, topology: bytes | memoryview = b"") -> RankTable:
    """Parses and checks the contents of a rank table file, in time linear in its size.

    Only version 2.0 reads the topology file. Raises Unavailable while the table's status is
    "initializing", when reading it again later may succeed, and InvalidArgument for any other
    fault.
    """
    document = _document(data, "rank table")
    status = document.values.get("status")
    status = status.strip().lower() if isinstance(status, str) else None
    # First, because the stub that Kubernetes mounts has nothing but a status.
    if status == "initializing":
        raise Unavailable(
            "rank table: status is 'initializing'; wait until its writer sets it to 'completed'",
            cause=Cause.INITIALIZING,
        )
    _refuse_look_alike(document)
    version = fields.version(document.values.get("version"))
    if version == 2.0:
        peers = topology_file.read(_document(topology, "topology file")) if topology else None
        return v2.read(document, peers)
    # ClusterD's first releases wrote version 1.0.
    is_clusterd = status == clusterd.STATUS and "server_list" in document.values
    if is_clusterd and (version == 1.0 or is_blank(document.values.get("version"))):
        return clusterd.read(document)
    is_group = "group_list" in document.values and "version" not in document.values
    if not is_group and version not in (1.0, 1.1, 1.2):
        raise document.invalid("version", _VERSIONS)
    if status != "completed":
        raise document.invalid("status", "'completed'")
    if is_group:
        return groups.read(document)
    return v1_1.read(document) if version == 1.1 else v1.read(document, str(version))


def _document(data: bytes | memoryview, source: str) -> JsonObject:
    try:
        value = syntax.parse(data)
    except ValueError as error:
        raise InvalidArgument(f"{source}: {error}") from None
    return JsonObject(value, source)


def _refuse_look_alike(document: JsonObject) -> None:
    if document.values.get("kind") == "ConfigMap":
        raise InvalidArgument(
            "rank table: this is a Kubernetes ConfigMap; expected the hccl.json inside it, which "
            "kubectl prints with -o jsonpath='{.data.hccl\\.json}'"
        )
    for key, product in _LOOK_ALIKES.items():
        if key in document.values and "server_list" not in document.values:
            raise InvalidArgument(
                f"rank table: {key} marks this as a {product} file; "
                "expected an HCCL rank table, with server_list at its top level"
            )
