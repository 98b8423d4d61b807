"""Start the ranks of a job on this node.

Each line of output is labelled with its rank. When a rank fails, the rest are stopped, and the exit
status is that rank's. For several nodes, use torchrun, mpirun or srun.
"""

import secrets
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from ranklink._async.steps import Steps, run
from ranklink._base import checks
from ranklink._config import options, table_files
from ranklink.cli.launch.launcher import launch
from ranklink.cli.query import ask_about_table
from ranklink.errors import Cause, Error, InvalidArgument
from ranklink.v1.topology_pb2 import DescribeTableRequest, DescribeTableResponse

# Far more than one machine can run, and few enough to catch a typing mistake.
_MAX_RANKS = 4096
_TABLE_VARIABLES = ("RANKLINK_RANK_TABLE", "RANK_TABLE_FILE")


def main(arguments: Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InvalidArgument("run: no command is given; write ranklink run -n N -- COMMAND...")
    size = _size(arguments)
    table = str(Path(arguments.rank_table).absolute()) if arguments.rank_table else ""
    shared = job_environment(size, arguments.run_dir, arguments.job)
    shared |= dict.fromkeys(_TABLE_VARIABLES, table)
    return launch(command, rank_environments(shared, size))


def job_environment(size: int, run_dir: str | None, job: str | None = None) -> dict[str, str]:
    environment = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "RANKLINK_JOB": job or f"run-{secrets.token_hex(4)}",
        # Every rank is here, whatever hosts a rank table or an outer launcher names.
        "RANKLINK_ROOT": "localhost",
        **dict.fromkeys(_TABLE_VARIABLES, ""),
    }
    if run_dir:
        environment["RANKLINK_RUN_DIR"] = str(Path(run_dir).absolute())
    return environment


def rank_environments(shared: dict[str, str], size: int) -> list[dict[str, str]]:
    names = ("RANK", "LOCAL_RANK", "RANK_ID")
    return [shared | dict.fromkeys(names, str(rank)) for rank in range(size)]


def _size(arguments: Namespace) -> int:
    size = arguments.ranks
    if arguments.rank_table:
        deadline = time.monotonic() + options.setup_timeout("run")
        path, describe = arguments.rank_table, partial(_describe, arguments)
        table = run(table_files.once_complete("run", "--rank-table", path, describe, deadline))
        if size not in (None, table.world_size):
            expected = f"{table.world_size}, the number of ranks in {arguments.rank_table}"
            raise InvalidArgument.of("run", "-n", size, expected)
        size = table.world_size
    return checks.integer("run", "-n", size, 1, _MAX_RANKS)


def _describe(arguments: Namespace, table: bytes) -> Steps[DescribeTableResponse]:
    yield from ()  # The command has nothing else to do meanwhile, so it blocks.
    request = DescribeTableRequest(rank_table=table)
    try:
        return ask_about_table(
            arguments.rank_table, arguments.run_dir, request, DescribeTableResponse
        )
    except Error as error:
        if error.cause == Cause.INITIALIZING:
            print(f"ranklink: waiting for {arguments.rank_table} to be completed", file=sys.stderr)
        raise
