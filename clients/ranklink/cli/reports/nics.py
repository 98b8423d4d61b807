"""List the RDMA ports that the daemon serves, and the NICs of this host's Ascend NPUs.

If there is no RDMA port, it says why, and exits with 0.
"""

from argparse import Namespace
from ipaddress import ip_address

from ranklink import npus
from ranklink.cli.output import plain, print_json, print_table, printable
from ranklink.cli.query import ask
from ranklink.v1.node_pb2 import GetStatusRequest, GetStatusResponse, NicStatus

_HEADER = ("NIC", "STATE", "LINK", "MTU", "GBIT/S", "NUMA", "LID", "ADDRESSES")


def main(arguments: Namespace) -> int:
    status = ask(arguments.run_dir, GetStatusRequest(), GetStatusResponse)
    on_npus = npus.list_nics()
    if arguments.json:
        report = {"nics": list(map(plain, status.nics)), "absence": status.nic_absence}
        print_json(report | ({"npus": [nic._asdict() for nic in on_npus]} if on_npus else {}))
        return 0
    if status.nics:
        print_table(_HEADER, map(_row, status.nics))
    else:
        print(printable(f"node {status.node} has no RDMA NIC: {status.nic_absence}"))
    if on_npus:
        print()
        print_table(("NPU", "ADDRESS"), on_npus)
    return 0


def _row(nic: NicStatus) -> tuple[object, ...]:
    routable = [host for host in nic.addresses if not ip_address(host).is_link_local]
    return (
        f"{nic.device}:{nic.port}",
        nic.state,
        nic.link_layer,
        nic.mtu,
        f"{nic.speed / 1000:g}" if nic.speed else "-",
        nic.numa_node if nic.HasField("numa_node") else "-",
        nic.lid or "-",
        ", ".join(routable or nic.addresses) or "-",
    )
