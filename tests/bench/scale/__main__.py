"""How set-up and the daemon scale. docs/performance.md gives the method.

python -m tests.bench.scale [PART ...]
"""

import argparse
import subprocess
import sys

PARTS = (
    "set_up",
    "channels",
    "against_release",
    "books",
    "isolation",
    "many_nodes",
    "simulated",
    "largest",
    "waiting",
)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("parts", nargs="*", metavar="PART", help=f"one of {', '.join(PARTS)}")
parts = parser.parse_args().parts
for part in parts:
    if part not in PARTS:
        parser.error(f"{part!r} is not a part; expected one of {', '.join(PARTS)}")
# Each forks its ranks, which must not inherit another part's imports.
for part in parts or PARTS:
    print(f"\n{part}", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.bench.scale.{part}"], check=True)
