"""Rank table version 2.0: ranks, each with its addresses on up to eight layers of networks.

A large table has most of a million addresses, wired in a few ways. Each way is checked once.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import call

from ranklinkd.topology import fields, topology_file
from ranklinkd.topology.folding import KEY, Folded, Folder
from ranklinkd.topology.records import Parser, Record
from ranklinkd.topology.table import Device, RankTable, Server, Wire
from ranklinkd.topology.topology_file import SPARE, Nic, Outlets

_MOST_RANKS = 65536
_MOST_ADDRESSES = 24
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
    first: Record
    """The level that named it first."""
    width: int
    owners: dict[str, str] = field(default_factory=dict)

    def claim(self, level: Record, addresses: list[str], server: str) -> None:
        for address in addresses:
            if (owner := self.owners.setdefault(address, server)) != server:
                expected = f"an address of this server alone, but server {owner!r} has it too"
                raise _items(level)[addresses.index(address)].invalid("addr", expected)


def read(document: Record, topology: dict[int, Outlets] | None) -> RankTable:
    listed = document.records("rank_list")
    if len(document.values["rank_list"]) > _MOST_RANKS:
        raise document.invalid("rank_list", f"at most {_MOST_RANKS:,} ranks")
    entries = list(listed)
    fields.check_count(document, "rank_count", len(entries), "the length of rank_list")
    ranks = fields.check_ranks(entries)
    local_ids = [entry.required("local_id", topology_file.local_id) for entry in entries]
    _check_spare(entries, local_ids)
    reader = _Reader(topology)
    homes: dict[str | int, list[tuple[Device, Record]]] = defaultdict(list)
    for entry, rank, local_id in zip(entries, ranks, local_ids, strict=True):
        device = reader.device(entry, rank, local_id)
        homes[device.networks[0] or device.rank].append((device, entry))
    return RankTable("2.0", tuple(_server(home, members) for home, members in homes.items()))


def _check_spare(entries: list[Record], local_ids: list[int]) -> None:
    spares = [entry for entry, each in zip(entries, local_ids, strict=True) if each == SPARE]
    if spares[1:]:
        raise spares[1].invalid("local_id", f"one spare in a table, but {spares[0].path} is one")
    for spare in spares:
        replaced = spare.required("replaced_local_id", _replaced_id)
        for entry, local_id in zip(entries, local_ids, strict=True):
            if local_id == replaced and _home(entry) == _home(spare):
                raise spare.invalid("replaced_local_id", f"an unused id, but {entry.path} has it")


def _home(entry: Record) -> str:
    return next(entry.records("level_list")).required("net_instance_id", _name)


@dataclass(frozen=True, slots=True, eq=False)
class _Shape:
    """A rank_addr_list that has been checked, without its addresses."""

    nics: tuple[Nic, ...]
    parsers: tuple[Parser[str], ...]


class _Reader:
    def __init__(self, topology: dict[int, Outlets] | None) -> None:
        self._topology = topology
        self._folder = Folder()
        self._networks: dict[tuple[int, str], _Network] = {}
        self._shapes: dict[tuple[Nic, ...], _Shape] = {}
        self._checked: dict[bytes, _Shape] = {}
        self._wires: dict[object, tuple[Wire, ...]] = {}

    def device(self, entry: Record, rank: int, local_id: int) -> Device:
        networks: list[str] = []
        shapes: list[tuple[int, _Shape]] = []
        addresses: list[str] = []
        backups: list[tuple[int, str]] = []
        for level in entry.records("level_list"):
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
            self._wired(entry, local_id, shapes),
            tuple(networks),
            tuple(backups),
        )

    def _addresses(
        self, level: Record, first_slot: int, backups: list[tuple[int, str]]
    ) -> tuple[_Shape, list[str]]:
        """Adds to `backups`."""
        folded = level.values.get(KEY)
        if type(folded) is not Folded:
            folded = self._folder.fold(level.values).get(KEY)
        if type(folded) is Folded and (shape := self._checked.get(folded.shape)):
            try:
                return shape, list(map(call, shape.parsers, folded.addresses))
            except ValueError:
                pass  # The entry is found below.
        items = _items(level)
        nics = tuple(map(_nic, items))
        shape = self._shapes.setdefault(nics, _Shape(nics, tuple(_PARSERS[n.kind] for n in nics)))
        spares = [
            (slot, address)
            for slot, (item, nic) in enumerate(zip(items, nics, strict=True), first_slot)
            for address in _backups(item, nic)
        ]
        backups += spares
        if type(folded) is Folded and not spares:
            self._checked[folded.shape] = shape
        pairs = zip(items, shape.parsers, strict=True)
        return shape, [item.required("addr", parse) for item, parse in pairs]

    def _network(self, level: Record, layer: int, width: int) -> _Network:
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

    def _wired(
        self, entry: Record, local_id: int, shapes: list[tuple[int, _Shape]]
    ) -> tuple[Wire, ...]:
        outlets = None
        if self._topology is not None:
            if local_id == SPARE and local_id not in self._topology:
                local_id = entry.required("replaced_local_id", _replaced_id)
            if (outlets := self._topology.get(local_id)) is None:
                raise entry.invalid("local_id", "a local_id of the topology file's peer_list")
        if (wires := self._wires.get(key := (local_id, *shapes))) is None:
            nics = [(layer, nic) for layer, shape in shapes for nic in shape.nics]
            wires = self._wires[key] = topology_file.wires(nics, outlets)
        return wires


def _items(level: Record) -> list[Record]:
    """Unfolds the level's list, which errors can then show."""
    if type(folded := level.values.get(KEY)) is Folded:
        level.values[KEY] = folded.unfold()
    items = level.records(KEY, may_be_empty=True)
    if len(level.values[KEY]) > _MOST_ADDRESSES:
        raise level.invalid(KEY, f"at most {_MOST_ADDRESSES} addresses")
    return list(items)


def _nic(item: Record) -> Nic:
    plane = item.optional("plane_id", _name) or "0"
    return Nic(item.required("addr_type", _kind), item.required("ports", _ports), plane)


def _backups(item: Record, nic: Nic) -> tuple[str, ...]:
    if not item.values.get("backup_addr"):
        return ()
    if nic.kind == "EID":
        raise item.invalid("backup_addr", "none, as an EID has no backups")
    return item.required("backup_addr", fields.set_of(_PARSERS[nic.kind], 16))


def _server(home: str | int, members: list[tuple[Device, Record]]) -> Server:
    """A server is a net instance of layer 0, or else a rank that has none."""
    members.sort(key=lambda member: member[0].rank)
    devices = tuple(device for device, _ in members)
    controls = [_control_address(entry) for _, entry in members if "control_plane" in entry.values]
    hosts = (
        device.addresses[wire.slot]
        for device in devices
        for wire in device.wires or ()
        if wire.location == "host" and wire.protocol == "tcp"
    )
    networks = devices[0].networks
    return Server(
        id=home if isinstance(home, str) else f"(rank {home})",
        host_ip=next(filter(None, controls), None) or next(hosts, None),
        devices=devices,
        pod=networks[1] or None if len(networks) > 2 else None,
    )


def _control_address(entry: Record) -> str | None:
    control = entry.record("control_plane")
    if control is None or not control.values:
        return None
    kind = control.required("addr_type", _kind)
    address = control.required("addr", _PARSERS[kind])
    return None if kind == "EID" else address
