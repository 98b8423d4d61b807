"""The hccl.json that MindCluster's ClusterD puts in a job's `job-summary` ConfigMap.

It looks like version 1.0, but `server_list` has an entry for each Kubernetes pod, so a server can
be listed several times.
"""

from collections import defaultdict

from ranklinkd.topology import fields
from ranklinkd.topology.fields import AddressOwners
from ranklinkd.topology.json_objects import JsonObject, Parser, T
from ranklinkd.topology.table import Device, RankTable, Server, Uplink

STATUS = "complete"

# The device plug-in writes -1 for hardware with no super pod, and -2 if it could not find out.
_id_if_known = fields.integer_in(-2, fields.MAX_INTEGER)
# It writes this for a virtual NPU, which has no NIC.
_NO_ADDRESS = "127.0.0.1"


def read(document: JsonObject) -> RankTable:
    listed = list(document.children("server_list"))
    _check_is_whole(document, len(listed))
    fields.check_ranks([entry for each in listed for entry in each.children("device")])
    servers: dict[str, list[JsonObject]] = defaultdict(list)
    for each in listed:
        servers[each.required("server_id", fields.identifier)].append(each)
    pods = _pods(servers)

    owners, made = AddressOwners(), []
    for name, listings in servers.items():
        entries = (entry for each in listings for entry in each.children("device"))
        devices = [_device(entry, name, owners, is_in_pod=bool(pods)) for entry in entries]
        host_ip = _agreed(listings, "host_ip", fields.address)
        made.append(Server.of(name, host_ip, devices, pods.get(name)))
    return RankTable("clusterd", tuple(made))


def _check_is_whole(document: JsonObject, listed: int) -> None:
    """Each part of a large table says "complete", and the first would pass for a smaller job."""
    parts = document.optional("total", fields.integer) or 1
    if parts > 1 and document.optional("server_count", fields.integer) != listed:
        raise document.invalid(
            "server_count",
            f"{listed}, the length of server_list. This is one of the {parts} parts that ClusterD "
            "has split the table into, so join the server_list of all its job-summary ConfigMaps",
        )
    fields.check_count(document, "server_count", listed, "the length of server_list")


def _pods(servers: dict[str, list[JsonObject]]) -> dict[str, str]:
    """Each server's super pod, or nothing unless every server has one."""
    ids = {name: _agreed(each, "super_pod_id", _id_if_known) for name, each in servers.items()}
    if any(each is None or each < 0 for each in ids.values()):
        return {}
    return {name: str(each) for name, each in ids.items()}


def _agreed(listings: list[JsonObject], key: str, parse: Parser[T]) -> T | None:
    first, *others = listings
    value = first.optional(key, parse)
    for other in others:
        if other.optional(key, parse) != value:
            raise other.invalid(key, f"the same as in {first.path}, which has the same server_id")
    return value


def _device(entry: JsonObject, server: str, owners: AddressOwners, *, is_in_pod: bool) -> Device:
    address = entry.optional("device_ip", fields.address)
    addresses = () if address is None or address == _NO_ADDRESS else (address,)
    for each in addresses:
        owners.claim(each, server, entry, "device_ip")
    die = (entry.optional("super_device_id", _id_if_known) or 0) if is_in_pod else 0
    return Device(
        rank=entry.required("rank_id", fields.integer),
        id=entry.required("device_id", fields.integer),
        addresses=addresses,
        uplinks=(Uplink(0, die=die),) if addresses and die > 0 else None,
    )
