"""Measure latency and bandwidth between two ranks.

It starts both on this node, times half a round trip and a put, and checks the data. Each figure is
the median of five batches.
"""

import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from ranklink._channels import drivers
from ranklink.cli.launch.launcher import launch
from ranklink.cli.launch.run import job_environment, rank_environments
from ranklink.cli.output import print_json, print_table
from ranklink.cli.sizes import shown


def main(arguments: Namespace) -> int:
    settings = {
        "transports": arguments.transport or drivers.ON_EVERY_HOST,
        "sizes": arguments.size or [8, 4 << 10, 1 << 20, 64 << 20],
        "seconds": arguments.seconds,
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        command = [
            sys.executable,
            "-P",
            "-m",
            "ranklink.cli.launch.bench_rank",
            json.dumps(settings),
            str(path),
        ]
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
                *(result["transport"], result["operation"], shown(result["bytes"])),
                *(f"{result['microseconds']:.2f}", f"{result['gb_per_second']:.2f}"),
            )
            for result in results
        ),
    )
    print("\nping-pong is half a round trip of send and recv; put is to a registered region.")
    return 0
