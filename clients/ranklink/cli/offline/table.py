"""ranklink table"""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from google.protobuf.message import Message

from ranklink._base import checks
from ranklink._config import table_files
from ranklink._daemon.connection import Response
from ranklink.cli.output import counted, print_json, print_table, printable, wire_text
from ranklink.cli.query import ask_as_a_rank
from ranklink.errors import Error, InvalidArgument
from ranklink.v1.topology_pb2 import (
    DescribeTableRequest,
    DescribeTableResponse,
    Link,
    PlanLinksRequest,
    PlanLinksResponse,
    TableServer,
)

_Tree = tuple[str, Sequence["_Tree"]]


def ask_about(file: str, run_dir: str | None, request: Message, answer: type[Response]) -> Response:
    try:
        return ask_as_a_rank(run_dir, request, answer)
    except Error as error:
        raise error.reworded(f"{file}: {error}") from None


def main(arguments: Namespace) -> int:
    if arguments.engine and not arguments.link:
        raise InvalidArgument("table: --engine chooses among links; give --link A B with it")
    data = table_files.read("table", "FILE", arguments.file)
    if arguments.topology is None:
        topology = table_files.read_topology("table")
    else:
        topology = table_files.read("table", "--topology", arguments.topology, "a topology file")

    ask = partial(ask_about, arguments.file, arguments.run_dir)
    table = ask(DescribeTableRequest(rank_table=data, topology=topology), DescribeTableResponse)
    plan = None
    if arguments.link:
        last = table.world_size - 1
        rank, peer = (checks.integer("table", "--link", each, 0, last) for each in arguments.link)
        engine = wire_text(arguments.engine)
        request = PlanLinksRequest(
            rank_table=data, topology=topology, rank=rank, peer=peer, engine=engine
        )
        plan = ask(request, PlanLinksResponse)

    if arguments.json:
        print_json(_report(table, plan))
        return 0
    pods = f" in {counted(len(table.pods), 'pod')}" if table.pods else ""
    ranks, servers = counted(table.world_size, "rank"), counted(len(table.servers), "server")
    print(f"format {table.format}: {ranks} on {servers}{pods}")
    print(*_draw(_branches(table, set(arguments.link or ()))), sep="\n")
    if plan:
        _print_plan(plan)
    return 0


def _report(table: DescribeTableResponse, plan: PlanLinksResponse | None) -> dict[str, object]:
    report = {"format": table.format, "world_size": table.world_size, "servers": len(table.servers)}
    if plan is None:
        return report
    choice = {name: getattr(plan, name) for name in ("transport", "rule", "reason", "downgrade")}
    return report | {"links": [_columns(link) for link in plan.links]} | choice


def _columns(link: Link) -> dict[str, object]:
    return {
        "layer": link.layer,
        "local": link.local.address,
        "remote": link.remote.address,
        "die": link.die,
        "bandwidth": link.bandwidth,
    }


def _branches(table: DescribeTableResponse, only: set[int]) -> list[_Tree]:
    """With `only`, just what leads to those ranks."""

    def servers(indexes: Iterable[int]) -> list[_Tree]:
        return [tree for index in indexes if (tree := _server(table.servers[index], only))[1]]

    pods: list[_Tree] = [(f"pod {pod.id}", servers(pod.servers)) for pod in table.pods]
    in_pods = {index for pod in table.pods for index in pod.servers}
    loose = servers(index for index in range(len(table.servers)) if index not in in_pods)
    return [pod for pod in pods if pod[1]] + loose


def _server(server: TableServer, only: set[int]) -> _Tree:
    address = f" ({server.host_ip})" if server.host_ip else ""
    return f"server {server.id}{address}", [
        (f"rank {rank}: device {device}", ())
        for rank, device in zip(server.ranks, server.device_ids, strict=True)
        if rank in only or not only
    ]


def _draw(branches: Sequence[_Tree], indent: str = "") -> Iterator[str]:
    for number, (label, children) in enumerate(branches, 1):
        stem, below = ("`- ", "   ") if number == len(branches) else ("|- ", "|  ")
        yield indent + stem + printable(label)
        yield from _draw(children, indent + below)


def _print_plan(plan: PlanLinksResponse) -> None:
    used = list(plan.links)
    rows = [[n, *_columns(link).values(), ""] for n, link in enumerate(used, 1)]
    rows += [["-", *_columns(k).values(), k.obstacle] for k in plan.candidates if k not in used]
    print()
    if rows:
        print_table(("USE", "LAYER", "LOCAL", "REMOTE", "DIE", "BANDWIDTH", "OBSTACLE"), rows)
        print()
    choice = counted(len(used), "link") if used else "shared memory"
    print(printable(f"{choice}, by the rule {plan.rule}: {plan.reason}"))
    if plan.downgrade:
        print(printable(plan.downgrade))
