"""The group templates, which have no version: "lab" gives rank ids, and "cloud" implies them."""

from collections import defaultdict

from ranklinkd.topology import fields
from ranklinkd.topology.json_objects import JsonObject, Unique
from ranklinkd.topology.table import Device, RankTable, Server
from ranklinkd.topology.v1 import claim_addresses

_pod_name = fields.text_up_to(253)


def read(document: JsonObject) -> RankTable:
    groups = list(document.children("group_list"))
    fields.check_count(document, "group_count", len(groups), "the length of group_list")
    names = Unique("group_name", "a unique name")
    instances = []
    for group in groups:
        if group.optional("group_name", _pod_name):
            names.claim(group, _pod_name)
        instances += _instances(group)
    is_lab = "deploy_mode" in document.values
    ranked = _lab_ranks(instances) if is_lab else _cloud_ranks(instances)

    owners = fields.AddressOwners()
    devices: dict[str, list[Device]] = defaultdict(list)
    for rank, server, entry in ranked:
        addresses = claim_addresses(entry, "device_ip", server, owners)
        devices[server].append(Device(rank, entry.required("device_id", fields.integer), addresses))
    servers = tuple(Server.of(name, None, each) for name, each in devices.items())
    return RankTable("group-lab" if is_lab else "group-cloud", servers)


def _instances(group: JsonObject) -> list[JsonObject]:
    instances = list(group.children("instance_list"))
    devices = sum(len(list(each.children("devices"))) for each in instances)
    fields.check_count(group, "instance_count", len(instances), "the length of instance_list")
    for key in ("device_count", "device_num"):
        fields.check_count(group, key, devices, "the number of devices in the group")
    servers = len(set(map(_server, instances)))
    fields.check_count(group, "server_num", servers, "the number of servers in the group")
    return instances


def _server(instance: JsonObject) -> str:
    return instance.required("server_id", fields.identifier)


def _lab_ranks(instances: list[JsonObject]) -> list[tuple[int, str, JsonObject]]:
    fields.check_ranks(instances)
    ranked = []
    for instance in instances:
        entry, *others = instance.children("devices")
        if others:
            raise instance.invalid("devices", "one device, as the instance has one rank_id")
        ranked.append((instance.required("rank_id", fields.integer), _server(instance), entry))
    return ranked


def _cloud_ranks(instances: list[JsonObject]) -> list[tuple[int, str, JsonObject]]:
    """In order of server_id, as text, and then of device_id."""
    pods = Unique("pod_name", "a unique name")
    ids: dict[str, Unique] = defaultdict(
        lambda: Unique("device_id", "an id that is unique in its server")
    )
    entries = {}
    for instance in instances:
        if instance.optional("pod_name", _pod_name):
            pods.claim(instance, _pod_name)
        server = _server(instance)
        for entry in instance.children("devices"):
            entries[server, ids[server].claim(entry, fields.integer)] = entry
    return [(rank, key[0], entries[key]) for rank, key in enumerate(sorted(entries))]
