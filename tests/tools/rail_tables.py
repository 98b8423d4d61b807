"""Version 2.0 rank tables for test nodes, and what their channels make of them."""

import json

import numpy as np

from tests.tools.inside import pattern


def loopback_rails(node):
    """A rank on one of `rail_nodes`, with two links in the ratio 2:1."""
    return node, [(f"127.0.1.{node + 2}", 2), (f"127.0.2.{node + 2}", 1)]


def write_table(path, ranks, **fields):
    """Each rank is its node's number and, for each plane, an address and how many ports it has."""
    listed = [
        {
            "rank_id": rank,
            "device_id": rank,
            "local_id": rank,
            "level_list": [
                {"net_layer": 0, "net_instance_id": f"server{node}", "rank_addr_list": []},
                {"net_layer": 1, "net_instance_id": "all", "rank_addr_list": _addresses(nics)},
            ],
            **fields,
        }
        for rank, (node, nics) in enumerate(ranks)
    ]
    path.write_text(json.dumps({"version": "2.0", "rank_count": len(ranks), "rank_list": listed}))
    return path


def _addresses(nics):
    return [
        {
            "addr_type": "IPV4",
            "addr": address,
            "plane_id": str(plane),
            "ports": [f"0/{4 * plane + port}" for port in range(width)],
        }
        for plane, (address, width) in enumerate(nics)
    ]


def paths_of(channel):
    return [(p.local.address, p.remote.address, p.weight) for p in channel._end.info.paths]


def note_of(channel):
    return channel._end.info.note


def send_one_way(group, channel, nbytes):
    """From rank 0 to rank 1, which checks it."""
    if group.rank == 0:
        channel.send(pattern(nbytes))
    else:
        inbox = np.empty(nbytes, np.uint8)
        channel.recv(inbox)
        assert np.array_equal(inbox, pattern(nbytes))
    group.barrier()
