"""The `ranklink` command. Each subcommand is a module, whose docstring is its help."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from ranklink import console
from ranklink._channels import drivers
from ranklink.cli import completion, keygen, sizes
from ranklink.cli.bench import command as bench
from ranklink.cli.bench import settings as bench_settings
from ranklink.cli.doctor import command as doctor
from ranklink.cli.launch import run
from ranklink.cli.offline import explain, table
from ranklink.cli.output import printable
from ranklink.cli.reports import channels, events, health, nics, status, top, trace, why
from ranklink.collectives.schedule import Operation
from ranklink.errors import Error, InvalidArgument


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 3600")
    return float(text)


_RUN_DIR = "the daemon's directory (default: RANKLINK_RUN_DIR, /run/ranklink or the private one)"
_SHARED_FLAGS: dict[str, dict[str, Any]] = {
    "--run-dir": {"metavar": "DIR", "default": argparse.SUPPRESS, "help": _RUN_DIR},
    "--json": {"action": "store_true", "help": "print JSON, for programs"},
    "--job": {"metavar": "NAME", "default": "", "help": "show only this job"},
    "--watch": {
        "nargs": "?",
        "const": 1.0,
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "repeat every SECONDS (default: 1), also across the daemon's restarts",
    },
}
_REPORT = ("--run-dir", "--json")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ranklink", description="Starts and inspects ranklink jobs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ranklink {version('ranklink')}")
    parser.add_argument("--run-dir", metavar="DIR", help=_RUN_DIR)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, module: ModuleType, *shared: str) -> Callable[..., object]:
        """Adds a command with some of the shared flags, and returns its `add_argument`."""
        text = " ".join((module.__doc__ or "").split())
        summary = text.partition(". ")[0]
        command = commands.add_parser(name, help=summary, description=text, allow_abbrev=False)
        command.set_defaults(main=module.main)
        for flag in shared:
            command.add_argument(flag, **_SHARED_FLAGS[flag])
        return command.add_argument

    flag = add("run", run, "--run-dir")
    flag("-n", "--ranks", type=int, metavar="N", help="how many ranks to start, up to 4096")
    flag("--rank-table", metavar="FILE", help="an HCCL rank table; all of its ranks run here")
    flag("--job", metavar="NAME", help="the job's name (default: a unique one)")
    text = (
        "start a replacement for a rank that fails, up to N times in all; the others must recover()"
    )
    flag("--restarts", type=int, default=0, metavar="N", help=text)
    flag("command", nargs=argparse.REMAINDER, help="the program and its arguments, after --")

    flag = add("status", status, *_REPORT, "--watch")
    text = "show one row for each of these nodes instead: release, key, health, jobs and NICs"
    flag("--peer", action="extend", nargs="+", metavar="HOST[:PORT]", help=text)
    add("channels", channels, *_REPORT, "--watch", "--job")
    add("nics", nics, *_REPORT)

    flag = add("table", table, *_REPORT)
    flag("file", metavar="FILE", help="an HCCL rank table")
    flag("--topology", metavar="FILE", help="the topology file of a 2.0 table (default: as init)")
    text = "show the table links from rank A to rank B, which of them are used, and why"
    flag("--link", nargs=2, type=int, metavar=("A", "B"), help=text)
    flag("--engine", default="", help="with --link, the engine to choose for (default: cpu)")

    flag = add("explain", explain, *_REPORT)
    operations, text = [*map(str, Operation)], "the collective"
    flag("operation", type=explain.operation, choices=operations, help=text)
    text = "the size of the buffer, or of one rank's block, such as 8, 4K or 64M"
    flag("--bytes", type=sizes.size, metavar="SIZE", help=text)
    either = commands.choices["explain"].add_mutually_exclusive_group(required=True).add_argument
    either("--ranks", type=int, metavar="N", help="how many ranks there are, up to 65536")
    either("--rank-table", metavar="FILE", help="take ranks, servers and pods from this table")
    flag("--servers", type=int, default=1, metavar="N", help="how many servers (default: 1)")
    flag("--pods", type=int, default=1, metavar="N", help="how many pods (default: 1)")
    flag("--rank", type=int, default=0, help="whose steps to show (default: 0, which is the root)")
    flag("--algorithm", help="use this algorithm, such as ring, or one a level: MESH-NHR-RING")

    flag = add("doctor", doctor, *_REPORT)
    text = "also have the local daemon dial the daemon at HOST[:PORT]; repeat it for several"
    flag("--peer", action="append", default=[], metavar="ADDR", help=text)
    text = "also write what a bug report needs to FILE, as JSON, with no key or secret"
    flag("--bundle", metavar="FILE", help=text)

    flag = add("why", why, *_REPORT)
    flag("job", metavar="JOB", help="the job's name, or a Slurm id: 4711, 4711.0 or 4700_11")
    flag("--history", action="store_true", help="also list each rank's last operations")

    flag = add("top", top, *_REPORT)
    flag("job", metavar="JOB", help="the job, as for `why`")
    text = "the length of a sample, which should span six steps or more (default: 2)"
    flag("--seconds", type=_seconds, default=2.0, metavar="S", help=text)

    flag = add("trace", trace, *_REPORT)
    flag("job", metavar="JOB", help="the job, as for `why`")
    text = "how long to record (default: 2)"
    flag("--seconds", type=_seconds, default=2.0, metavar="S", help=text)
    flag("--output", type=Path, required=True, metavar="FILE", help="the file to write")

    add("events", events, *_REPORT, "--job")

    flag = add("health", health, *_REPORT)
    text = "how long to wait for the daemon (default: 3)"
    flag("--timeout", type=_seconds, default=3.0, metavar="SECONDS", help=text)

    flag = add("bench", bench, *_REPORT)
    text = "use this accelerator's memory, such as cuda or npu:1; with no index, ranks spread out"
    flag("--device", type=bench_settings.device, help=text)
    text = "start N ranks on this node, even under a launcher (default: 2)"
    flag("-n", "--ranks", type=int, metavar="N", help=text)
    flag("--rank-table", metavar="FILE", help="an HCCL rank table, which gives ranks their devices")
    text = "what to time; repeat it for several (default: ping-pong and put; with --device, all)"
    operations = [*bench_settings.OPERATIONS, "all"]
    flag("--operation", action="append", type=str.lower, choices=operations, help=text)
    text = (
        f"what carries it; repeat it for several (default: {', '.join(drivers.ON_EVERY_HOST)}; "
        "with a launcher or a rank table, the daemon's choice)"
    )
    flag("--transport", action="append", type=str.lower, choices=drivers.names(), help=text)
    text = "the bytes in a transfer; repeat it for several (default: 8, 4K, 1M, 64M)"
    flag("--size", action="append", type=sizes.size, help=text)
    flag("--seconds", type=_seconds, default=0.3, help="the time for each figure (default: 0.3)")

    flag = add("keygen", keygen)
    flag("file", type=Path, metavar="FILE", help="the file to create, with mode 0600")

    flag = add("completion", completion)
    flag("shell", type=str.lower, choices=completion.SHELLS, help="the shell")
    commands.choices["completion"].set_defaults(parser=parser)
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
