"""The ranklink command."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from ranklink import console
from ranklink._channels import drivers
from ranklink.cli import keygen, sizes
from ranklink.cli.doctor import command as doctor
from ranklink.cli.launch import bench, run
from ranklink.cli.offline import explain, table
from ranklink.cli.output import printable
from ranklink.cli.reports import channels, events, health, nics, status, why
from ranklink.collectives.schedule import Operation
from ranklink.errors import Error, InvalidArgument

Command = Callable[[argparse.Namespace], int]


def _keygen(arguments: argparse.Namespace) -> int:
    keygen.write_key(arguments.file)
    print(f"wrote {printable(arguments.file)}; copy it to every node, and keep it private")
    return 0


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 3600")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ranklink", description="Starts and inspects ranklink jobs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ranklink {version('ranklink')}")
    run_dir_help = "the daemon's run directory (default: RANKLINK_RUN_DIR)"
    parser.add_argument("--run-dir", metavar="DIR", help=run_dir_help)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, main: Command, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(main=main)
        return command

    def add_client(name: str, main: Command, summary: str) -> argparse.ArgumentParser:
        command = add(name, main, summary)
        command.add_argument(
            "--run-dir", metavar="DIR", default=argparse.SUPPRESS, help=run_dir_help
        )
        return command

    def add_report(name: str, main: Command, summary: str) -> argparse.ArgumentParser:
        command = add_client(name, main, summary)
        command.add_argument("--json", action="store_true", help="print JSON")
        return command

    def add_table(name: str, main: Command, summary: str) -> argparse.ArgumentParser:
        command = add_report(name, main, summary)
        watch_help = "show it again every SECONDS (default: 1)"
        command.add_argument(
            "--watch", nargs="?", const=1.0, type=_seconds, metavar="SECONDS", help=watch_help
        )
        return command

    command = add_client("run", run.main, "start the ranks of a job on this node")
    command.add_argument("-n", "--ranks", type=int, metavar="N", help="how many ranks to start")
    command.add_argument("--rank-table", metavar="FILE", help="an HCCL rank table; it sets N")
    command.add_argument("--job", metavar="NAME", help="the job's name (default: a unique one)")
    command.add_argument("command", nargs=argparse.REMAINDER, help="-- COMMAND...")

    add_table("status", status.main, "show this node's jobs, ranks, listeners and links")

    command = add_table("channels", channels.main, "list the channel ends on this node")
    command.add_argument("--job", metavar="NAME", default="", help="only this job's")

    add_report("nics", nics.main, "list the RDMA ports that the daemon serves")

    command = add_report("table", table.main, "check a rank table, and show its ranks or links")
    command.add_argument("file", metavar="FILE", help="an HCCL rank table")
    command.add_argument("--topology", metavar="FILE", help="the topology file of a 2.0 table")
    link_help = "show the links between two ranks, the choice and its reason"
    command.add_argument("--link", nargs=2, type=int, metavar=("A", "B"), help=link_help)
    command.add_argument("--engine", default="", help="the engine to choose for (default: cpu)")

    command = add_report("explain", explain.main, "show how a collective would run, and why")
    command.add_argument("operation", type=explain.operation, choices=[*map(str, Operation)])
    bytes_help = "of the buffer, or of one rank's block; such as 8, 4K or 64M"
    command.add_argument("--bytes", type=sizes.size, metavar="SIZE", help=bytes_help)
    where = command.add_mutually_exclusive_group(required=True)
    where.add_argument("--ranks", type=int, metavar="N", help="how many ranks there are")
    where.add_argument("--rank-table", metavar="FILE", help="an HCCL rank table")
    command.add_argument("--servers", type=int, default=1, metavar="N", help="that share the ranks")
    command.add_argument("--pods", type=int, default=1, metavar="N", help="that share the servers")
    command.add_argument("--rank", type=int, default=0, help="whose steps to show; 0 is the root")
    command.add_argument("--algorithm", help="as the collectives' argument of that name")

    command = add_report("doctor", doctor.main, "check this node, and give each fault's fix")
    peer_help = "also check the daemon at HOST[:PORT]; repeat it for several"
    command.add_argument("--peer", action="append", default=[], metavar="ADDR", help=peer_help)

    command = add_report("why", why.main, "say who waits for whom in a job, and who is at fault")
    command.add_argument("job", metavar="JOB", help="the job's name")
    command.add_argument("--history", action="store_true", help="list each rank's last operations")

    command = add_report("events", events.main, "follow joins, channel changes and failures")
    command.add_argument("--job", metavar="NAME", default="", help="only this job's")

    command = add_report("health", health.main, "exit with 0 if the daemon is healthy, else 1")
    command.add_argument(
        "--timeout", type=_seconds, default=3.0, metavar="SECONDS", help="how long to wait"
    )

    command = add_report("bench", bench.main, "measure latency and bandwidth between two ranks")
    command.add_argument("--transport", action="append", type=str.lower, choices=drivers.names())
    command.add_argument("--size", action="append", type=sizes.size, help="such as 8, 4K or 64M")
    command.add_argument("--seconds", type=_seconds, default=0.3, help="time for each figure")

    command = add("keygen", _keygen, "write a new cluster key")
    command.add_argument("file", type=Path, metavar="FILE")
    return parser


def main() -> int:
    console.prepare()
    arguments = _parser().parse_args()
    try:
        result: int = arguments.main(arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"ranklink: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Otherwise Python tries the flush again at exit, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return result
