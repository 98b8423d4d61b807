"""Rank table versions 1.0 and 1.2: servers with their devices and, in 1.2, super pods."""

from collections import defaultdict

from ranklinkd.topology import fields
from ranklinkd.topology.fields import AddressOwners
from ranklinkd.topology.json_objects import JsonObject, Unique
from ranklinkd.topology.table import Device, RankTable, Server, Uplink

_pod_id = fields.text_up_to(127)
_position = fields.one_of("host", "device")


def read(document: JsonObject, version: str) -> RankTable:
    ids = Unique("server_id", "a unique id")
    by_id = {ids.claim(each, fields.identifier): each for each in document.children("server_list")}
    fields.check_count(document, "server_count", len(by_id), "the length of server_list")
    entries = {name: list(server.children("device")) for name, server in by_id.items()}
    fields.check_ranks([entry for devices in entries.values() for entry in devices])
    has_pods = version == "1.2" and document.values.get("super_pod_list") not in (None, [])
    pods = _pods(document, by_id) if has_pods else {}

    owners = AddressOwners()
    dies: dict[str, Unique] = defaultdict(
        lambda: Unique("super_device_id", "an id that is unique in its super pod")
    )
    servers = []
    for name, server in by_id.items():
        pod = pods.get(name)
        devices = [
            _device(entry, name, owners, dies[pod].claim(entry, fields.integer) if pod else 0)
            for entry in entries[name]
        ]
        servers.append(Server.of(name, server.optional("host_ip", fields.address), devices, pod))
    return RankTable(version, tuple(servers))


def _pods(document: JsonObject, servers: dict[str, JsonObject]) -> dict[str, str]:
    """Each server's pod."""
    ids, members = Unique("super_pod_id", "a unique id"), Unique("server_id", "a server of one pod")
    pods = {}
    for pod in document.children("super_pod_list"):
        pod_id = ids.claim(pod, _pod_id)
        for member in pod.children("server_list"):
            if (name := members.claim(member, fields.identifier)) not in servers:
                raise member.invalid("server_id", "the id of a server in server_list")
            pods[name] = pod_id
    for name, server in servers.items():
        if name not in pods:
            raise server.invalid("server_id", "a server that super_pod_list puts in a pod")
    return pods


def claim_addresses(
    entry: JsonObject, key: str, server: str, owners: AddressOwners
) -> tuple[str, ...]:
    addresses = entry.optional(key, fields.addresses) or ()
    for address in addresses:
        owners.claim(address, server, entry, key)
    return addresses


def _device(entry: JsonObject, server: str, owners: AddressOwners, die: int) -> Device:
    addresses = claim_addresses(entry, "device_ip", server, owners)
    backups = claim_addresses(entry, "backup_device_ip", server, owners)
    entry.optional("backup_device_port", fields.port)
    location = entry.optional("net_position", _position) or "device"
    indexes = range(len(addresses))
    return Device(
        rank=entry.required("rank_id", fields.integer),
        id=entry.required("device_id", fields.integer),
        addresses=addresses,
        device_port=entry.optional("device_port", fields.port),
        host_port=entry.optional("host_port", fields.port),
        uplinks=tuple(
            Uplink(address_index, location=location, die=die) for address_index in indexes
        )
        if die or location == "host"
        else None,
        backups=tuple((address_index, backup) for address_index in indexes for backup in backups),
    )
