"""Measure latency and bandwidth between pairs of ranks, and check every byte.

It starts the ranks on this node. Under a launcher, such as torchrun, each process is one rank
instead, and rank 0 reports. Each figure is the median of five batches. A wrong byte exits with 1,
and so does a lost path of a transport that is named.
"""

import json
import sys
import tempfile
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ranklink._base.environment import first_set
from ranklink._channels import drivers
from ranklink._config import launcher_variables
from ranklink.cli.bench.settings import HOST_OPERATIONS, OPERATIONS, SIZES, Settings, check_size
from ranklink.cli.launch import run
from ranklink.cli.launch.launcher import launch
from ranklink.cli.output import print_json, print_table
from ranklink.cli.sizes import shown
from ranklink.errors import InvalidArgument
from ranklink.v1.topology_pb2 import DescribeTableResponse

_Results = list[dict[str, Any]]


def main(arguments: Namespace) -> int:
    inherited = first_set(*run.TABLE_VARIABLES)
    is_rank = arguments.ranks is None and _is_launched(bool(arguments.rank_table or inherited))
    if is_rank and inherited and not arguments.rank_table:
        arguments.rank_table = str(inherited[1])
    table = run.await_table("bench", arguments) if arguments.rank_table else None
    settings = Settings(
        transports=arguments.transport
        or ([None] if is_rank or table else [*drivers.ON_EVERY_HOST]),
        operations=_operations(arguments),
        sizes=arguments.size or [*SIZES],
        seconds=arguments.seconds,
        device=arguments.device,
        table_devices=_devices(table) if table else [],
    )
    if not is_rank:
        return _start_ranks(arguments, settings, table)
    from ranklink.cli.bench import rank  # Imported here, so that the CLI starts without NumPy.

    if results := rank.measure(settings, arguments.rank_table, arguments.run_dir):
        _report(arguments, results)
    return 0


def _operations(arguments: Namespace) -> list[str]:
    named = arguments.operation or (["all"] if arguments.device else HOST_OPERATIONS)
    return [*(OPERATIONS if "all" in named else named)]


def _is_launched(has_table: bool) -> bool:
    """Whether this process has been given a rank in a job of several."""
    has_rank, size = first_set("RANK", "RANK_ID"), first_set("WORLD_SIZE", parse=int)
    if has_rank and (size or has_table):
        return not size or size[1] != 1
    found = launcher_variables.find(has_rank=False, size=0).size
    return found is not None and found[1] != 1


def _devices(table: DescribeTableResponse) -> list[list[int]]:
    by_rank = {
        rank: [device, *server.device_ids]
        for server in table.servers
        for rank, device in zip(server.ranks, server.device_ids, strict=True)
    }
    return [by_rank[rank] for rank in range(table.world_size)]


def _start_ranks(
    arguments: Namespace, settings: Settings, table: DescribeTableResponse | None
) -> int:
    if table and len(table.servers) > 1 and arguments.ranks is None:
        raise InvalidArgument(
            f"bench: {arguments.rank_table} has {len(table.servers)} servers, and this process has "
            "no rank; start one for each rank on its server, with RANK_ID set or under a launcher"
        )
    size = run.size_of("bench", arguments, table, default=2)
    check_size(size)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        program = [sys.executable, "-P", "-m", "ranklink.cli.bench.rank"]
        command = [*program, json.dumps(asdict(settings)), str(path)]
        if status := launch(command, run.environments(size, arguments)):
            return status
        _report(arguments, json.loads(path.read_text()))
    return 0


def _report(arguments: Namespace, results: _Results) -> None:
    if arguments.json:
        print_json({"results": results})
        return
    rows = [_columns(result) for result in results]
    hidden = set() if any(each["device_path"] for each in results) else {"DEVICES", "PATH"}
    if not any(each["nics"] for each in results):
        hidden.add("NICS")
    if len({row["RANKS"] for row in rows}) == 1:
        hidden.add("RANKS")
    titles = [title for title in rows[0] if title not in hidden]
    print_table(titles, ([row[title] for title in titles] for row in rows))
    print("\nping-pong is half a round trip of send and recv. No byte arrived wrong.")


def _columns(result: dict[str, Any]) -> dict[str, str]:
    is_pair = len(result["ranks"]) == 2
    return {
        "TRANSPORT": result["transport"],
        "NICS": ",".join(result["nics"]) or "-",
        "RANKS": ",".join(map(str, result["ranks"])) if is_pair else "all",
        "DEVICES": ",".join(result["devices"]) if is_pair else "all",
        "PATH": result["device_path"] or "-",
        "OPERATION": result["operation"],
        "SIZE": shown(result["bytes"]),
        "MICROSECONDS": f"{result['microseconds']:.2f}",
        "GB/S": f"{result['gb_per_second']:.2f}",
    }
