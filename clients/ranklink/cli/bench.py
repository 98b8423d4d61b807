"""ranklink bench"""

import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from ranklink.cli.launcher import launch
from ranklink.cli.output import print_json, print_table
from ranklink.cli.run import job_environment, rank_environments

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size(text: str) -> int:
    """Reads 8, 4K or 64MiB."""
    number = text.strip().upper().removesuffix("B").removesuffix("I")
    unit = number[-1:] if number[-1:] in _UNITS else ""
    nbytes = int(number.removesuffix(unit)) * _UNITS[unit]
    if nbytes < 1:
        raise ValueError(text)
    return nbytes


def _shown(nbytes: int) -> str:
    unit = max((u for u, factor in _UNITS.items() if nbytes % factor == 0), key=_UNITS.__getitem__)
    return f"{nbytes // _UNITS[unit]} {unit}{'iB' if unit else 'B'}"


def main(arguments: Namespace) -> int:
    plan = {
        "transports": arguments.transport or ["shm", "tcp"],
        "sizes": arguments.size or [8, 4 << 10, 1 << 20, 64 << 20],
        "seconds": arguments.seconds,
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        command = [sys.executable, "-P", "-m", "ranklink.cli.measure", json.dumps(plan), str(path)]
        if status := launch(command, rank_environments(job_environment(2, arguments.run_dir), 2)):
            return status
        results = json.loads(path.read_text())
    if arguments.json:
        print_json({"results": results})
        return 0
    print_table(
        ("TRANSPORT", "OPERATION", "SIZE", "MICROSECONDS", "GB/S"),
        (
            (
                *(result["transport"], result["operation"], _shown(result["bytes"])),
                *(f"{result['microseconds']:.2f}", f"{result['gb_per_second']:.2f}"),
            )
            for result in results
        ),
    )
    print("\nping-pong is half a round trip of send and recv; put is to a registered region.")
    return 0
