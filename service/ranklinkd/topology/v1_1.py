"""Rank table version 1.1: nodes whose ranks may be on a device or on the host."""

from ranklinkd.topology import fields
from ranklinkd.topology.fields import AddressOwners
from ranklinkd.topology.json_objects import JsonObject, Unique
from ranklinkd.topology.table import Device, RankTable, Server, Uplink

_ON_THE_HOST = -1
_device_id = fields.integer_in(_ON_THE_HOST, fields.MAX_INTEGER)
# HCCL picks a port in place of 0.
_port = fields.integer_in(0, 65535)
_HOST_NIC = (Uplink(0, location="host"),)


def read(document: JsonObject) -> RankTable:
    if "server_list" in document.values and "node_list" not in document.values:
        expected = "'1.0' or '1.2' with a server_list, since version 1.1 has a node_list"
        raise document.invalid("version", expected)
    unique = Unique("node_addr", "a unique address")
    nodes = {unique.claim(each, fields.address): each for each in document.children("node_list")}
    entries = {address: list(node.children("ranks")) for address, node in nodes.items()}
    fields.check_ranks([entry for ranks in entries.values() for entry in ranks])

    owners = AddressOwners()
    for address, node in nodes.items():
        owners.claim(address, address, node, "node_addr")
    servers = (
        Server.of(address, address, (_device(entry, address, owners) for entry in ranks))
        for address, ranks in entries.items()
    )
    return RankTable("1.1", tuple(servers))


def _device(entry: JsonObject, node: str, owners: AddressOwners) -> Device:
    """A rank with no NIC of its own uses its node's address."""
    address = entry.optional("rank_ip", fields.address) or node
    owners.claim(address, node, entry, "rank_ip")
    device_id = entry.optional("device_id", _device_id)
    device_id = None if device_id == _ON_THE_HOST else device_id
    port = entry.optional("port", _port) or None
    return Device(
        rank=entry.required("rank_id", fields.integer),
        id=device_id,
        addresses=(address,),
        device_port=port,
        host_port=port,
        uplinks=_HOST_NIC if device_id is None or address == node else None,
    )
