"""Rank table version 2.0: ranks, each with its addresses on up to eight layers of networks.

A large table has most of a million addresses, wired in a few ways. Each way is checked once.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ranklinkd.topology import fields, wiring
from ranklinkd.topology.records import Parser, Record
from ranklinkd.topology.table import Device, RankTable, Server, Wire
from ranklinkd.topology.wiring import SPARE, Nic, Outlets

_MOST_RANKS = 65536
_MOST_ADDRESSES = 24
_layer = fields.integer_in(0, 7)
_name = fields.text_up_to(1024)
_ports = fields.set_of(fields.port_name, 16)
_replaced_id = fields.integer_in(0, SPARE - 1)
_net_type = fields.one_of("CLOS", "TOPO_FILE_DESC", "1DMESH", "2DMESH", "A3_SERVER", "A2_AX_SERVER")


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
    owners: fields.AddressOwners = field(default_factory=fields.AddressOwners)


def read(document: Record, topology: dict[int, Outlets] | None) -> RankTable:
    listed = document.records("rank_list")
    if len(document.values["rank_list"]) > _MOST_RANKS:
        raise document.invalid("rank_list", f"at most {_MOST_RANKS:,} ranks")
    entries = list(listed)
    fields.check_count(document, "rank_count", len(entries), "the length of rank_list")
    fields.check_ranks(entries)
    _check_spare(entries)
    reader = _Reader(topology)
    homes: dict[str | int, list[tuple[Device, Record]]] = defaultdict(list)
    for entry in entries:
        device = reader.device(entry)
        homes[device.networks[0] or device.rank].append((device, entry))
    return RankTable("2.0", tuple(_server(home, members) for home, members in homes.items()))


def _check_spare(entries: list[Record]) -> None:
    spares = [entry for entry in entries if entry.required("local_id", wiring.local_id) == SPARE]
    if spares[1:]:
        raise spares[1].invalid("local_id", f"one spare in a table, but {spares[0].path} is one")
    for spare in spares:
        replaced = spare.required("replaced_local_id", _replaced_id)
        for entry in entries:
            has_it = entry.required("local_id", wiring.local_id) == replaced
            if has_it and _home(entry) == _home(spare):
                raise spare.invalid("replaced_local_id", f"an unused id, but {entry.path} has it")


def _home(entry: Record) -> str:
    return next(entry.records("level_list")).required("net_instance_id", _name)


class _Reader:
    def __init__(self, topology: dict[int, Outlets] | None) -> None:
        self._topology = topology
        self._networks: dict[tuple[int, str], _Network] = {}
        self._nics: dict[str, Nic] = {}
        self._wires: dict[object, tuple[Wire, ...]] = {}

    def device(self, entry: Record) -> Device:
        networks: list[str] = []
        nics: list[tuple[int, Nic]] = []
        addresses: list[str] = []
        backups: list[tuple[int, str]] = []
        for level in entry.records("level_list"):
            layer = level.required("net_layer", _layer)
            if layer < len(networks):
                raise level.invalid("net_layer", f"a layer above {len(networks) - 1}, the last one")
            listed = level.records("rank_addr_list", may_be_empty=True)
            network = self._network(level, layer)
            networks += [*[""] * (layer - len(networks)), network.name]
            for item in listed:
                nic = self._nic(item)
                address = item.required("addr", _PARSERS[nic.kind])
                if layer and networks[0]:
                    network.owners.claim(address, networks[0], item, "addr")
                if item.values.get("backup_addr"):
                    backups += [(len(addresses), each) for each in _backups(item, nic)]
                nics.append((layer, nic))
                addresses.append(address)
        return Device(
            rank=entry.required("rank_id", fields.integer),
            id=entry.required("device_id", fields.integer),
            addresses=tuple(addresses),
            device_port=entry.optional("device_port", fields.port),
            host_port=entry.optional("host_port", fields.port),
            wires=self._wired(entry, tuple(nics)),
            networks=tuple(networks),
            backups=tuple(backups),
        )

    def _network(self, level: Record, layer: int) -> _Network:
        name = level.required("net_instance_id", _name)
        level.optional("net_type", _net_type)
        width = len(level.values["rank_addr_list"])
        if (network := self._networks.get((layer, name))) is None:
            if width > _MOST_ADDRESSES:
                raise level.invalid("rank_addr_list", f"at most {_MOST_ADDRESSES} addresses")
            network = self._networks[layer, name] = _Network(name, level, width)
        if width != network.width:
            expected = f"a list of {network.width}, as in {network.first.path} of this net instance"
            raise level.invalid("rank_addr_list", expected)
        return network

    def _nic(self, item: Record) -> Nic:
        get = item.values.get
        try:
            spelling = f"{get('addr_type')!r}{get('ports')}{get('plane_id')!r}"
        except ValueError:  # A number too long to print, which the checks refuse.
            return _nic(item)
        if not isinstance(get("ports"), list) or (nic := self._nics.get(spelling)) is None:
            nic = self._nics[spelling] = _nic(item)
        return nic

    def _wired(self, entry: Record, nics: tuple[tuple[int, Nic], ...]) -> tuple[Wire, ...]:
        peer, outlets = None, None
        if self._topology is not None:
            peer = entry.required("local_id", wiring.local_id)
            if peer == SPARE and peer not in self._topology:
                peer = entry.required("replaced_local_id", _replaced_id)
            if (outlets := self._topology.get(peer)) is None:
                raise entry.invalid("local_id", "a local_id of the topology file's peer_list")
        if (wires := self._wires.get((peer, nics))) is None:
            wires = self._wires[peer, nics] = wiring.wires(nics, outlets)
        return wires


def _nic(item: Record) -> Nic:
    plane = item.optional("plane_id", _name) or "0"
    return Nic(item.required("addr_type", _kind), item.required("ports", _ports), plane)


def _backups(item: Record, nic: Nic) -> tuple[str, ...]:
    if nic.kind == "EID":
        raise item.invalid("backup_addr", "none, as an EID has no backups")
    return item.required("backup_addr", fields.set_of(_PARSERS[nic.kind], 16))


def _server(home: str | int, members: list[tuple[Device, Record]]) -> Server:
    """A server is a net instance of layer 0, or else a rank that has none."""
    members.sort(key=lambda member: member[0].rank)
    devices = tuple(device for device, _ in members)
    controls = [_control_address(entry) for _, entry in members]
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
