"""`ranklink bench` and DDP over the Ascend NICs."""

import json

import pytest
from torch.nn.parallel import DistributedDataParallel

from ranklink.cli.bench.settings import OPERATIONS
from tests.devices.ascend.cann import nic_bytes, nic_of
from tests.devices.torch_ranks import in_default_group, layers, same_on_both
from tests.tools.benches import QUICK, bench


def table_of(kind, hosts):
    ranks = [
        (host, {"rank_id": str(n), "device_id": str(n)}, nic_of(n)) for n, host in enumerate(hosts)
    ]
    if kind == "1.1":
        nodes = [{"node_addr": host, "ranks": [ids | {"rank_ip": nic}]} for host, ids, nic in ranks]
        return {"status": "completed", "version": "1.1", "node_list": nodes}
    servers = [
        {"server_id": host, "device": [ids | {"device_ip": nic}]} for host, ids, nic in ranks
    ]
    return {"status": "complete", "server_list": servers}


@pytest.mark.parametrize("kind", ["1.1", "clusterd"])
def test_bench_qualifies_the_nics_of_a_table(launch, nodes, scratch, kind):
    hosts = [node.address.partition(":")[0] for node in nodes]
    (table := scratch / "table").write_text(json.dumps(table_of(kind, hosts)))
    flags = "--device=npu", "--rank-table", table, *QUICK, "--size=8", "--json"
    (status, out, errors), other = launch(lambda: bench(*flags))
    assert (status, errors, other) == (0, "", (0, "", ""))
    found = [
        (each["operation"], each["transport"], each["device_path"], each["devices"])
        for each in json.loads(out)["results"]
    ]
    assert found == [(each, "ascend", "direct", ["npu:0", "npu:1"]) for each in OPERATIONS] * 2


def test_ddp_ends_with_the_weights_that_it_has_on_the_cpu(launch, scratch):
    def rank(_rank):
        weights = same_on_both(lambda device: DistributedDataParallel(layers(device, 256)), 256)
        return weights, nic_bytes()

    (first, crossed), (second, also_crossed) = in_default_group(launch, scratch, rank)
    assert first == second
    assert crossed + also_crossed > 4 * len(first)
