"""Ping-pong on ranklink and on mpi4py over Open MPI, in turns: compare_mpi.py MPI_VENV [ROUNDS]"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from ranklink.cli.output import print_table

SIZES = ["8", str(4 << 10), str(1 << 20), str(64 << 20)]
SECONDS = "0.3"
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def output(command, **environment):
    done = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, check=True, timeout=300
    )
    return json.loads(done.stdout)


def ranklink(transport):
    command = ["ranklink", "bench", "--json", "--transport", transport, "--seconds", SECONDS]
    results = output(command + [f"--size={size}" for size in SIZES])["results"]
    return [result["microseconds"] for result in results if result["operation"] == "ping-pong"]


def mpi(transport, venv):
    script = Path(__file__).with_name("mpi_ping_pong.py")
    command = [venv / "bin/mpiexec", "-n", "2", venv / "bin/python", script, SECONDS, *SIZES]
    btl = "self,sm" if transport == "shm" else "self,tcp"
    return output(command, OMPI_MCA_btl=btl, **MPI_ENVIRONMENT)


def main(venv, rounds=7):
    rows = []
    for transport in ("shm", "tcp"):
        runs = [(ranklink(transport), mpi(transport, Path(venv))) for _ in range(int(rounds))]
        for cell, size in enumerate(SIZES):
            pairs = [(ours[cell], theirs[cell]) for ours, theirs in runs]
            ratios = [ours / theirs for ours, theirs in pairs]
            medians = [
                f"{statistics.median(side):.2f}" for side in (*zip(*pairs, strict=True), ratios)
            ]
            rows.append([transport, size, *medians, f"{min(ratios):.2f}-{max(ratios):.2f}"])
    print_table(("transport", "bytes", "ranklink us", "Open MPI us", "ratio", "range"), rows)


main(*sys.argv[1:])
