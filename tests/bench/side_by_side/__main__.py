"""ranklink, Open MPI, MPICH, Gloo and NIXL on the same work, in turns. `make bench` runs it."""

import argparse
import json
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

BATCH_SECONDS = 0.025
# The worst cell, and the geometric mean.
TARGETS = {
    "shm point-to-point": (1.1, 0.8),
    "tcp point-to-point": (1.15, 0.9),
    "shm all_reduce": (1.15, 0.75),
    "tcp all_reduce": (1.2, 0.9),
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
        "family": cell.family,
        "microseconds": times,
        "medians": medians,
        "fastest_peer": fastest,
        "ratios": ratios,
        "ratio": statistics.median(ratios),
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
    for family, (worst, mean) in TARGETS.items():
        if ratios := [result["ratio"] for result in results if result["family"] == family]:
            print(
                f"{family}: worst cell {max(ratios):.2f} (target {worst}), "
                f"geometric mean {statistics.geometric_mean(ratios):.2f} (target {mean})"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cells whose names match this pattern")
    parser.add_argument("--without", action="append", default=[], choices=LIBRARIES[1:])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    cells = [cell for cell in every_cell() if re.search(arguments.only, str(cell))]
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
