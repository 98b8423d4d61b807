"""Start the ranks of a job on this node.

Each line of output is labelled with its rank. When a rank fails and is not replaced, the rest are
stopped, and the exit status is that rank's. For several nodes, use torchrun, mpirun or srun.
"""

import secrets
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from _ranklink_torch import SECRET_VARIABLE
from ranklink._async.steps import Steps, run
from ranklink._base import checks
from ranklink._config import options, table_files
from ranklink.cli.launch.launcher import launch
from ranklink.cli.query import ask_about_table
from ranklink.errors import Cause, Error, InvalidArgument
from ranklink.v1.topology_pb2 import DescribeTableRequest, DescribeTableResponse

# Far more than one machine can run, and few enough to catch a typing mistake.
_MAX_RANKS = 4096
# Each process that has been replaced keeps its id until the job ends.
_MAX_RESTARTS = 10_000
TABLE_VARIABLES = ("RANKLINK_RANK_TABLE", "RANK_TABLE_FILE")


def main(arguments: Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InvalidArgument("run: no command is given; write ranklink run -n N -- COMMAND...")
    restarts = checks.integer("run", "--restarts", arguments.restarts, 0, _MAX_RESTARTS)
    table = await_table("run", arguments) if arguments.rank_table else None
    size = size_of("run", arguments, table)
    # PyTorch's store may end with a rank, so a replacement cannot get the job's secret from it.
    shared = {SECRET_VARIABLE: secrets.token_hex(16)} if restarts else {}
    ranks = environments(size, arguments, arguments.job)
    return launch(command, [each | shared for each in ranks], restarts)


def environments(size: int, arguments: Namespace, job: str | None = None) -> list[dict[str, str]]:
    """The variables of each rank."""
    table = str(Path(arguments.rank_table).absolute()) if arguments.rank_table else ""
    shared = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "RANKLINK_JOB": job or f"run-{secrets.token_hex(4)}",
        # Every rank is here, whatever hosts a rank table or an outer launcher names.
        "RANKLINK_ROOT": "localhost",
        "RANKLINK_REPLACE": "",
        **dict.fromkeys(TABLE_VARIABLES, table),
    }
    if arguments.run_dir:
        shared["RANKLINK_RUN_DIR"] = str(Path(arguments.run_dir).absolute())
    names = ("RANK", "LOCAL_RANK", "RANK_ID")
    return [shared | dict.fromkeys(names, str(rank)) for rank in range(size)]


def size_of(
    operation: str,
    arguments: Namespace,
    table: DescribeTableResponse | None,
    default: int | None = None,
) -> int:
    """From -n or the rank table, which must agree."""
    size = arguments.ranks
    if table and size not in (None, table.world_size):
        expected = f"{table.world_size}, the number of ranks in {arguments.rank_table}"
        raise InvalidArgument.of(operation, "-n", size, expected)
    if size is None:
        size = table.world_size if table else default
    return checks.integer(operation, "-n", size, 1, _MAX_RANKS)


def await_table(operation: str, arguments: Namespace) -> DescribeTableResponse:
    deadline = time.monotonic() + options.setup_timeout(operation)
    path, describe = arguments.rank_table, partial(_describe, arguments)
    return run(table_files.once_complete(operation, "--rank-table", path, describe, deadline))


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
