"""The topology file, which says how the ports of one server's devices are cabled."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranklinkd.topology import fields
from ranklinkd.topology.json_objects import JsonObject, Unique
from ranklinkd.topology.table import Uplink

SPARE = 64
local_id = fields.integer_in(0, SPARE)

_HOST_PORT = "d2h"
_link_type = fields.one_of("PEER2PEER", "PEER2NET")
_position = fields.one_of("device", "host")
_ports = fields.set_of(fields.port_name, 64)
_PROTOCOLS = ("UB_CTP", "UB_TP", "UB_RTP", "UBG", "UB_MEM", "UBOE", "ROCE", "HCCS", "PCIE", "TCP")
_protocols = fields.set_of(fields.one_of(*_PROTOCOLS), len(_PROTOCOLS))


class AddressEntry(NamedTuple):
    """An entry of a rank_addr_list, without its addresses."""

    kind: str
    ports: tuple[str, ...]
    plane: str


PortGroups = dict[tuple[str, str], set[str]]
"""A device's ports, by direct edge ("" for a switch) and location."""


def read(document: JsonObject) -> dict[int, PortGroups]:
    """Each device's ports, by its local_id."""
    if fields.version(document.values.get("version")) != 2.0:
        raise document.invalid("version", "'2.0'")
    ids = Unique("local_id", "a unique id")
    peers: dict[int, PortGroups] = {
        ids.claim(p, local_id): {} for p in document.children("peer_list")
    }
    fields.check_count(document, "peer_count", len(peers), "the length of peer_list")
    edges = list(document.children("edge_list", may_be_empty=True))
    fields.check_count(document, "edge_count", len(edges), "the length of edge_list")
    for edge in edges:
        edge.required("protocols", _protocols)
        location = edge.optional("position", _position) or "device"
        ends, name = [_end(edge, "local_a", peers)], ""
        if edge.required("link_type", _link_type) == "PEER2PEER":
            ends.append(_end(edge, "local_b", peers))
            if ends[0][0] == ends[1][0]:
                raise edge.invalid("local_b", "a peer other than local_a")
            name = " to ".join(f"{peer}:{','.join(ports)}" for peer, ports in sorted(ends))
        for peer, ports in ends:
            peers[peer].setdefault((name, location), set()).update(ports)
    return peers


def _end(edge: JsonObject, key: str, peers: dict[int, PortGroups]) -> tuple[int, list[str]]:
    if (peer := edge.required(key, local_id)) not in peers:
        raise edge.invalid(key, "a local_id of peer_list")
    return peer, sorted(edge.required(f"{key}_ports", _ports))


def uplinks(
    nics: Iterable[tuple[int, AddressEntry]], port_groups: PortGroups | None
) -> tuple[Uplink, ...]:
    """Takes pairs of a layer and an entry. With no topology file, every port leads to a switch."""
    return tuple(
        Uplink(
            address_index=address_index,
            layer=layer,
            # As in HCCL, a switch links only interfaces with equally many ports.
            plane=f"{edge}, direct" if edge else f"{nic.plane} x{len(ports)}",
            protocol="ub" if nic.kind == "EID" else "tcp",
            location=location,
            die=_die(ports),
            bandwidth=len(ports),
        )
        for address_index, (layer, nic) in enumerate(nics)
        for edge, location, ports in _groups_of(nic, port_groups)
        if layer == 0 or not edge
    )


def _groups_of(
    nic: AddressEntry, port_groups: PortGroups | None
) -> Iterator[tuple[str, str, set[str]]]:
    if port_groups is None:
        is_host = _HOST_PORT in map(str.lower, nic.ports)
        yield "", "host" if is_host else "device", set(nic.ports)
        return
    for (edge, location), ports in sorted(port_groups.items()):
        if shared := ports.intersection(nic.ports):
            yield edge, location, shared


def _die(ports: set[str]) -> int:
    """Ports are named "die/port"."""
    die, slash, _ = min(ports).partition("/")
    return int(die) if slash and die.strip().isdecimal() and len(die) < 10 else 0
