"""Version 2.0 rank tables and topology files. Their addresses are never dialled."""

from itertools import combinations

DEVICES = 8
SERVERS_IN_POD = 8


def nic(address, *ports, plane="0", **more):
    kind = "IPV6" if ":" in address else "IPV4" if "." in address else "EID"
    return {"addr_type": kind, "addr": address, "ports": list(ports), "plane_id": plane, **more}


def level(layer, network, *nics):
    return {
        "net_layer": layer,
        "net_instance_id": network,
        "net_type": "CLOS" if layer else "TOPO_FILE_DESC",
        "rank_addr_list": list(nics),
    }


def table(*ranks):
    """Each rank is a list of levels."""
    entries = [
        {"rank_id": n, "device_id": n % DEVICES, "local_id": n % DEVICES, "level_list": levels}
        for n, levels in enumerate(ranks)
    ]
    return {"version": "2.0", "rank_count": len(entries), "rank_list": entries}


def eid(rank, number):
    return f"{rank:024x}{number:08x}"


def cluster(size):
    """Ten addresses a rank: a mesh in its server, two dies in its pod and a host NIC beyond."""
    return table(*map(_levels, range(size)))


def _levels(rank):
    server, device = divmod(rank, DEVICES)
    mesh = [nic(eid(rank, n), f"0/{n}") for n in range(DEVICES) if n != device]
    dies = [
        nic(eid(rank, 8), "0/8", "0/9", plane="a"),
        nic(eid(rank, 9), "1/0", "1/1", "1/2", "1/3", plane="b"),
    ]
    return [
        level(0, f"server-{server}", *mesh),
        level(1, f"pod-{server // SERVERS_IN_POD}", *dies),
        level(2, "cluster", nic(f"198.18.{rank >> 8}.{rank & 255}", "d2h")),
    ]


def edge(kind, a, ports, **more):
    return {"link_type": kind, "protocols": ["UB_CTP"], "local_a": a, "local_a_ports": ports} | more


def topology():
    """The topology file of a server of `cluster`."""
    edges = [
        edge("PEER2PEER", a, [f"0/{b}"], local_b=b, local_b_ports=[f"0/{a}"])
        for a, b in combinations(range(DEVICES), 2)
    ]
    for a in range(DEVICES):
        edges.append(edge("PEER2NET", a, ["0/8", "0/9", "1/0", "1/1", "1/2", "1/3"]))
        edges.append(edge("PEER2NET", a, ["d2h"], protocols=["ROCE"], position="HOST"))
    return {
        "version": "2.0",
        "peer_count": DEVICES,
        "peer_list": [{"local_id": n} for n in range(DEVICES)],
        "edge_count": len(edges),
        "edge_list": edges,
    }
