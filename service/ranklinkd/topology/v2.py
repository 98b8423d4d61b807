"""Rank table version 2.0: ranks, each with its addresses on up to eight layers of networks.

A large table has nearly a million addresses, in lists of a few shapes. Each shape is checked once.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import call

from ranklinkd.topology import fields, topology_file
from ranklinkd.topology.address_lists import KEY, CompactList, Compactor
from ranklinkd.topology.json_objects import JsonObject, Parser
from ranklinkd.topology.table import Device, RankTable, Server, Uplink
from ranklinkd.topology.topology_file import SPARE, AddressEntry, PortGroups

_MAX_RANKS = 65536
_MAX_ADDRESSES = 24
_layer = fields.integer_in(0, 7)
_name = fields.text_up_to(1024)
_ports = fields.set_of(fields.port_name, 16)
_replaced_id = fields.integer_in(0, SPARE - 1)
_NET_TYPES = ("CLOS", "TOPO_FILE_DESC", "1DMESH", "2DMESH", "A3_SERVER", "A2_AX_SERVER")
_net_type = fields.one_of(*_NET_TYPES)


def _ipv4(value: object) -> str:
    if ":" in (address := fields.address(value)):
        raise ValueError("an IPv4 address, as addr_type says")
    return address


def _ipv6(value: object) -> str:
    if ":" not in (address := fields.address(value)):
        raise ValueError("an IPv6 address, as addr_type says")
    return address


_PARSERS: dict[str, Parser[str]] = {"EID": fields.eid, "IPV4": _ipv4, "IPV6": _ipv6}
_kind = fields.one_of(*_PARSERS)


@dataclass(slots=True)
class _Network:
    name: str
    first: JsonObject
    """The first entry of a level_list that named this network."""
    width: int
    owners: dict[str, str] = field(default_factory=dict)

    def claim(self, level: JsonObject, addresses: list[str], server: str) -> None:
        for address in addresses:
            if (owner := self.owners.setdefault(address, server)) != server:
                expected = f"an address of this server alone, but server {owner!r} has it too"
                raise _items(level)[addresses.index(address)].invalid("addr", expected)


def read(document: JsonObject, topology: dict[int, PortGroups] | None) -> RankTable:
    listed = document.children("rank_list")
    if len(document.values["rank_list"]) > _MAX_RANKS:
        raise document.invalid("rank_list", f"at most {_MAX_RANKS:,} ranks")
    entries = list(listed)
    fields.check_count(document, "rank_count", len(entries), "the length of rank_list")
    ranks = fields.check_ranks(entries)
    local_ids = [entry.required("local_id", topology_file.local_id) for entry in entries]
    _check_spare(entries, local_ids)
    reader = _Reader(topology)
    by_server: dict[str | int, list[tuple[Device, JsonObject]]] = defaultdict(list)
    for entry, rank, local_id in zip(entries, ranks, local_ids, strict=True):
        device = reader.device(entry, rank, local_id)
        by_server[device.networks[0] or device.rank].append((device, entry))
    return RankTable(
        "2.0", tuple(_server(server_id, members) for server_id, members in by_server.items())
    )


def _check_spare(entries: list[JsonObject], local_ids: list[int]) -> None:
    spares = [entry for entry, each in zip(entries, local_ids, strict=True) if each == SPARE]
    if spares[1:]:
        raise spares[1].invalid("local_id", f"one spare in a table, but {spares[0].path} is one")
    for spare in spares:
        replaced = spare.required("replaced_local_id", _replaced_id)
        for entry, local_id in zip(entries, local_ids, strict=True):
            if local_id == replaced and _server_id(entry) == _server_id(spare):
                raise spare.invalid("replaced_local_id", f"an unused id, but {entry.path} has it")


def _server_id(entry: JsonObject) -> str:
    return next(entry.children("level_list")).required("net_instance_id", _name)


@dataclass(frozen=True, slots=True, eq=False)
class _Shape:
    """A rank_addr_list that has been checked, without its addresses."""

    nics: tuple[AddressEntry, ...]
    parsers: tuple[Parser[str], ...]


class _Reader:
    def __init__(self, topology: dict[int, PortGroups] | None) -> None:
        self._topology = topology
        self._compactor = Compactor()
        self._networks: dict[tuple[int, str], _Network] = {}
        self._shapes: dict[tuple[AddressEntry, ...], _Shape] = {}
        self._checked: dict[bytes, _Shape] = {}
        self._uplinks: dict[object, tuple[Uplink, ...]] = {}

    def device(self, entry: JsonObject, rank: int, local_id: int) -> Device:
        networks: list[str] = []
        shapes: list[tuple[int, _Shape]] = []
        addresses: list[str] = []
        backups: list[tuple[int, str]] = []
        for level in entry.children("level_list"):
            layer = level.required("net_layer", _layer)
            if layer < len(networks):
                raise level.invalid("net_layer", f"a layer above {len(networks) - 1}, the last one")
            if layer > len(networks):
                networks += [""] * (layer - len(networks))
            shape, found = self._addresses(level, len(addresses), backups)
            network = self._network(level, layer, len(found))
            networks.append(network.name)
            if layer and networks[0]:
                network.claim(level, found, networks[0])
            shapes.append((layer, shape))
            addresses += found
        return Device(
            rank,
            entry.required("device_id", fields.integer),
            tuple(addresses),
            entry.optional("device_port", fields.port),
            entry.optional("host_port", fields.port),
            self._uplinks_of(entry, local_id, shapes),
            tuple(networks),
            tuple(backups),
        )

    def _addresses(
        self, level: JsonObject, first_index: int, backups: list[tuple[int, str]]
    ) -> tuple[_Shape, list[str]]:
        """Returns the level's shape and addresses, and appends its backups to `backups`."""
        compacted = level.values.get(KEY)
        if type(compacted) is not CompactList:
            compacted = self._compactor.compact(level.values).get(KEY)
        if type(compacted) is CompactList and (shape := self._checked.get(compacted.shape)):
            try:
                return shape, list(map(call, shape.parsers, compacted.addresses))
            except ValueError:
                pass  # The slow path below names the bad entry.
        items = _items(level)
        nics = tuple(map(_nic, items))
        shape = self._shapes.setdefault(nics, _Shape(nics, tuple(_PARSERS[n.kind] for n in nics)))
        spares = [
            (address_index, address)
            for address_index, (item, nic) in enumerate(zip(items, nics, strict=True), first_index)
            for address in _backups(item, nic)
        ]
        backups += spares
        if type(compacted) is CompactList and not spares:
            self._checked[compacted.shape] = shape
        pairs = zip(items, shape.parsers, strict=True)
        return shape, [item.required("addr", parse) for item, parse in pairs]

    def _network(self, level: JsonObject, layer: int, width: int) -> _Network:
        name = level.values.get("net_instance_id")
        network = self._networks.get((layer, name)) if type(name) is str else None
        if network is None:
            name = level.required("net_instance_id", _name)
            network = self._networks.setdefault((layer, name), _Network(name, level, width))
        if level.values.get("net_type") not in _NET_TYPES:
            level.optional("net_type", _net_type)
        if width != network.width:
            _items(level)
            expected = f"a list of {network.width}, as in {network.first.path} of this net instance"
            raise level.invalid(KEY, expected)
        return network

    def _uplinks_of(
        self, entry: JsonObject, local_id: int, shapes: list[tuple[int, _Shape]]
    ) -> tuple[Uplink, ...]:
        port_groups = None
        if self._topology is not None:
            if local_id == SPARE and local_id not in self._topology:
                local_id = entry.required("replaced_local_id", _replaced_id)
            if (port_groups := self._topology.get(local_id)) is None:
                raise entry.invalid("local_id", "a local_id of the topology file's peer_list")
        if (uplinks := self._uplinks.get(key := (local_id, *shapes))) is None:
            nics = [(layer, nic) for layer, shape in shapes for nic in shape.nics]
            uplinks = self._uplinks[key] = topology_file.uplinks(nics, port_groups)
        return uplinks


def _items(level: JsonObject) -> list[JsonObject]:
    """Expands the level's address list in place, so that errors can show it."""
    if type(compacted := level.values.get(KEY)) is CompactList:
        level.values[KEY] = compacted.expand()
    items = level.children(KEY, may_be_empty=True)
    if len(level.values[KEY]) > _MAX_ADDRESSES:
        raise level.invalid(KEY, f"at most {_MAX_ADDRESSES} addresses")
    return list(items)


def _nic(item: JsonObject) -> AddressEntry:
    plane = item.optional("plane_id", _name) or "0"
    return AddressEntry(item.required("addr_type", _kind), item.required("ports", _ports), plane)


def _backups(item: JsonObject, nic: AddressEntry) -> tuple[str, ...]:
    if not item.values.get("backup_addr"):
        return ()
    if nic.kind == "EID":
        raise item.invalid("backup_addr", "none, as an EID has no backups")
    return item.required("backup_addr", fields.set_of(_PARSERS[nic.kind], 16))


def _server(server_id: str | int, members: list[tuple[Device, JsonObject]]) -> Server:
    """A server is a net instance of layer 0, or else a rank that has none."""
    members.sort(key=lambda member: member[0].rank)
    devices = tuple(device for device, _ in members)
    controls = [_control_address(entry) for _, entry in members if "control_plane" in entry.values]
    hosts = (
        device.addresses[uplink.address_index]
        for device in devices
        for uplink in device.uplinks or ()
        if uplink.location == "host" and uplink.protocol == "tcp"
    )
    networks = devices[0].networks
    return Server(
        id=server_id if isinstance(server_id, str) else f"(rank {server_id})",
        host_ip=next(filter(None, controls), None) or next(hosts, None),
        devices=devices,
        pod=networks[1] or None if len(networks) > 2 else None,
    )


def _control_address(entry: JsonObject) -> str | None:
    control = entry.child("control_plane")
    if control is None or not control.values:
        return None
    kind = control.required("addr_type", _kind)
    address = control.required("addr", _PARSERS[kind])
    return None if kind == "EID" else address
