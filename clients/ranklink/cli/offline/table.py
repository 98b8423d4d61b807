"""Check a rank table, and show its ranks or links.

It dials no other node. It exits with 2 for a bad table, and with 1 for one that is initializing.
"""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ranklink._base import checks
from ranklink._config import table_files
from ranklink.cli.output import counted, print_json, print_table, printable, wire_text
from ranklink.cli.query import ask_about_table
from ranklink.errors import InvalidArgument
from ranklink.v1.topology_pb2 import (
    DescribeTableRequest,
    DescribeTableResponse,
    Link,
    PlanLinksRequest,
    PlanLinksResponse,
    TableServer,
)

_Tree = tuple[str, Sequence["_Tree"]]


def main(arguments: Namespace) -> int:
    if arguments.engine and not arguments.link:
        raise InvalidArgument("table: --engine chooses among links; give --link A B with it")
    data = table_files.read("table", "FILE", arguments.file)
    if arguments.topology is None:
        topology = table_files.read_topology("table")
    else:
        topology = table_files.read("table", "--topology", arguments.topology, "a topology file")

    ask = partial(ask_about_table, arguments.file, arguments.run_dir)
    table = ask(DescribeTableRequest(rank_table=data, topology=topology), DescribeTableResponse)
    choice = None
    if arguments.link:
        last = table.world_size - 1
        rank, peer = (checks.integer("table", "--link", each, 0, last) for each in arguments.link)
        engine = wire_text(arguments.engine)
        request = PlanLinksRequest(
            rank_table=data, topology=topology, rank=rank, peer=peer, engine=engine
        )
        choice = ask(request, PlanLinksResponse)

    if arguments.json:
        print_json(_report(table, choice))
        return 0
    pods = f" in {counted(len(table.pods), 'pod')}" if table.pods else ""
    ranks, servers = counted(table.world_size, "rank"), counted(len(table.servers), "server")
    print(f"format {table.format}: {ranks} on {servers}{pods}")
    print(*_draw(_branches(table, set(arguments.link or ()))), sep="\n")
    if choice:
        _print_choice(choice)
    return 0


def _report(table: DescribeTableResponse, choice: PlanLinksResponse | None) -> dict[str, object]:
    report = {"format": table.format, "world_size": table.world_size, "servers": len(table.servers)}
    if choice is None:
        return report
    fields = {name: getattr(choice, name) for name in ("transport", "rule", "reason", "downgrade")}
    return report | {"links": [_columns(link) for link in choice.links]} | fields


def _columns(link: Link) -> dict[str, object]:
    return {
        "layer": link.layer,
        "local": link.local.address,
        "remote": link.remote.address,
        "die": link.die,
        "bandwidth": link.bandwidth,
    }


def _branches(table: DescribeTableResponse, only: set[int]) -> list[_Tree]:
    """If `only` has ranks, the other ranks, and servers and pods without them, are left out."""

    def servers(indexes: Iterable[int]) -> list[_Tree]:
        return [tree for index in indexes if (tree := _server(table.servers[index], only))[1]]

    pods: list[_Tree] = [(f"pod {pod.id}", servers(pod.servers)) for pod in table.pods]
    in_pods = {index for pod in table.pods for index in pod.servers}
    loose = servers(index for index in range(len(table.servers)) if index not in in_pods)
    return [pod for pod in pods if pod[1]] + loose


def _server(server: TableServer, only: set[int]) -> _Tree:
    address = f" ({server.host_ip})" if server.host_ip not in ("", server.id) else ""
    on_host = set(server.host_ranks)
    return f"server {server.id}{address}", [
        (f"rank {rank}: {'host' if rank in on_host else f'device {device}'}", ())
        for rank, device in zip(server.ranks, server.device_ids, strict=True)
        if rank in only or not only
    ]


def _draw(branches: Sequence[_Tree], indent: str = "") -> Iterator[str]:
    for number, (label, children) in enumerate(branches, 1):
        stem, below = ("`- ", "   ") if number == len(branches) else ("|- ", "|  ")
        yield indent + stem + printable(label)
        yield from _draw(children, indent + below)


def _print_choice(choice: PlanLinksResponse) -> None:
    used = list(choice.links)
    rows = [[n, *_columns(link).values(), ""] for n, link in enumerate(used, 1)]
    rows += [["-", *_columns(k).values(), k.obstacle] for k in choice.candidates if k not in used]
    print()
    if rows:
        print_table(("USE", "LAYER", "LOCAL", "REMOTE", "DIE", "BANDWIDTH", "OBSTACLE"), rows)
        print()
    chosen = counted(len(used), "link") if used else "shared memory"
    print(printable(f"{chosen}, by the rule {choice.rule}: {choice.reason}"))
    if choice.downgrade:
        print(printable(choice.downgrade))
