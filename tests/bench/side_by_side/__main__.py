"""ranklink, Open MPI, MPICH, Gloo and NIXL on the same work, in turns. `make bench` runs it."""

import argparse
import json
import operator
import random
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from ranklink.cli.output import print_table
from tests.bench.side_by_side.cells import every_cell
from tests.bench.side_by_side.teams import LIBRARIES, TOOLS, Team, takes_part

BATCH_SECONDS = 0.004
WORST_TARGET = 1.2
# For each summary: its cells, and the target for their geometric mean over Open MPI's.
SUMMARIES = {
    "shm point-to-point and all_reduce": ("shm (ping-pong|put|all_reduce)", 0.6),
    **{
        f"{transport} collectives, {ranks} ranks": (
            f"{transport} (?!ping|put).*, {ranks} ranks",
            0.7,
        )
        for transport in ("shm", "tcp")
        for ranks in (2, 4, 8)
    },
    "tcp point-to-point": ("tcp (ping-pong|put)", None),
}


def measure(cell, teams, rounds):
    for team in teams.values():
        team.ask(cell)
    repeats = dict.fromkeys(teams, 1)
    for _ in range(2 if cell.nbytes < 1 << 24 else 0):
        for name, team in teams.items():
            repeats[name] = max(round(BATCH_SECONDS / team.ask(repeats[name])), 1)
    times = {name: [] for name in teams}
    for number in range(rounds):
        for name in list(teams)[:: -1 if number % 2 else 1]:
            times[name].append(teams[name].ask(repeats[name]) * 1e6)
    for team in teams.values():
        team.ask(0)
    medians = {name: statistics.median(each) for name, each in times.items()}
    fastest = min(medians.keys() - {"ranklink"}, key=medians.get)
    ratios = [ours / theirs for ours, theirs in zip(times["ranklink"], times[fastest], strict=True)]
    return {
        "cell": str(cell),
        "fields": cell,
        "microseconds": times,
        "medians": medians,
        "fastest_peer": fastest,
        "ratios": ratios,
        "ratio": statistics.median(ratios),
        "over": {
            name: statistics.median(map(operator.truediv, times["ranklink"], each))
            for name, each in times.items()
        },
    }


def run(cells, libraries, rounds, directory):
    results = []
    for (transport, size), some in groupby(cells, lambda cell: cell[:2]):
        with ExitStack() as stack:
            teams = {}
            for cell in some:
                names = [name for name in libraries if takes_part(name, cell)]
                for name in (name for name in names if name not in teams):
                    teams[name] = stack.enter_context(Team(name, transport, size, directory))
                results.append(measure(cell, {name: teams[name] for name in names}, rounds))
                progress = f"[{len(results)}/{len(cells)}] {cell}: {results[-1]['ratio']:.2f}"
                print(progress, file=sys.stderr)
    return results


def shown(microseconds):
    return f"{microseconds:.3g}" if microseconds < 100 else f"{microseconds:,.0f}"


def report(results):
    print_table(
        ("median microseconds", *LIBRARIES, "ratio", "range"),
        (
            (
                result["cell"],
                *(shown(result["medians"][n]) if n in result["medians"] else "" for n in LIBRARIES),
                f"{result['ratio']:.2f}",
                f"{min(result['ratios']):.2f}-{max(result['ratios']):.2f}",
            )
            for result in results
        ),
    )
    print()
    print_table(
        ("geometric mean, worst", "cells", "Open MPI", "MPICH", "the fastest", "targets"),
        filter(None, (summary(name, *each, results) for name, each in SUMMARIES.items())),
    )


def summary(name, cells, target, results):
    def figures(ratios):
        return f"{statistics.geometric_mean(ratios):.2f}, {max(ratios):.2f}" if ratios else ""

    chosen = [result for result in results if re.match(cells, result["cell"])]
    over = [[r["over"][mpi] for r in chosen if mpi in r["over"]] for mpi in ("Open MPI", "MPICH")]
    columns = map(figures, (*over, [result["ratio"] for result in chosen]))
    return chosen and (name, len(chosen), *columns, f"{target or '-'}, {WORST_TARGET}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cells whose names match this pattern")
    parser.add_argument("--without", action="append", default=[], choices=LIBRARIES[1:])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, default=6, help="how many to draw for each work")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    print(f"the sizes are those of --seed={arguments.seed}")
    drawn = every_cell(random.Random(arguments.seed), arguments.sizes)
    cells = [cell for cell in drawn if re.search(arguments.only, str(cell))]
    libraries = [name for name in LIBRARIES if name not in arguments.without]
    with tempfile.TemporaryDirectory() as directory:
        results = run(cells, libraries, arguments.rounds, directory)
    report(results)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (numbers := arguments.out / "side-by-side.json").write_text(json.dumps(results, indent=1))
    plot = [TOOLS / "peers/bin/python", Path(__file__).with_name("plot.py"), numbers]
    subprocess.run(plot, check=True)
    print(f"wrote {numbers} and {numbers.with_suffix('.svg')}")


main()
