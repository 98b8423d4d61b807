"""The topology file, which says how the ports of one server's devices are wired."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranklinkd.topology import fields
from ranklinkd.topology.records import Record, Unique
from ranklinkd.topology.table import Wire

SPARE = 64
local_id = fields.integer_in(0, SPARE)

_HOST_PORT = "d2h"
_link_type = fields.one_of("PEER2PEER", "PEER2NET")
_position = fields.one_of("device", "host")
_ports = fields.set_of(fields.port_name, 64)
_PROTOCOLS = ("UB_CTP", "UB_TP", "UB_RTP", "UBG", "UB_MEM", "UBOE", "ROCE", "HCCS", "PCIE", "TCP")
_protocols = fields.set_of(fields.one_of(*_PROTOCOLS), len(_PROTOCOLS))


class Nic(NamedTuple):
    """An entry of a rank_addr_list, without its addresses."""

    kind: str
    ports: tuple[str, ...]
    plane: str


Outlets = dict[tuple[str, str], set[str]]
"""A device's ports, by direct edge ("" for a switch) and location."""


def read(document: Record) -> dict[int, Outlets]:
    """By local_id."""
    if fields.version(document.values.get("version")) != 2.0:
        raise document.invalid("version", "'2.0'")
    ids = Unique("local_id", "a unique id")
    peers: dict[int, Outlets] = {ids.claim(p, local_id): {} for p in document.records("peer_list")}
    fields.check_count(document, "peer_count", len(peers), "the length of peer_list")
    edges = list(document.records("edge_list", may_be_empty=True))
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


def _end(edge: Record, key: str, peers: dict[int, Outlets]) -> tuple[int, list[str]]:
    if (peer := edge.required(key, local_id)) not in peers:
        raise edge.invalid(key, "a local_id of peer_list")
    return peer, sorted(edge.required(f"{key}_ports", _ports))


def wires(nics: Iterable[tuple[int, Nic]], outlets: Outlets | None) -> tuple[Wire, ...]:
    """Each NIC comes with its layer. With no topology file, every port leads to a switch."""
    return tuple(
        Wire(
            slot=slot,
            layer=layer,
            # As in HCCL, a switch links only interfaces with equally many ports.
            plane=f"{edge}, direct" if edge else f"{nic.plane} x{len(ports)}",
            protocol="ub" if nic.kind == "EID" else "tcp",
            location=location,
            die=_die(ports),
            bandwidth=len(ports),
        )
        for slot, (layer, nic) in enumerate(nics)
        for edge, location, ports in _plugs(nic, outlets)
        if layer == 0 or not edge
    )


def _plugs(nic: Nic, outlets: Outlets | None) -> Iterator[tuple[str, str, set[str]]]:
    if outlets is None:
        is_host = _HOST_PORT in map(str.lower, nic.ports)
        yield "", "host" if is_host else "device", set(nic.ports)
        return
    for (edge, location), ports in sorted(outlets.items()):
        if shared := ports.intersection(nic.ports):
            yield edge, location, shared


def _die(ports: set[str]) -> int:
    """Ports are named "die/port"."""
    die, slash, _ = min(ports).partition("/")
    return int(die) if slash and die.strip().isdecimal() and len(die) < 10 else 0
