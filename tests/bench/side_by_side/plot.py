"""Draws each cell's ratio against its size, beside its JSON file."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

path = Path(sys.argv[1])
panels = defaultdict(lambda: defaultdict(list))
for result in json.loads(path.read_text()):
    transport, ranks, work, nbytes, _ = result["fields"]
    panels[transport, ranks][work].append((max(nbytes, 4), result["ratio"]))
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ranklink", "font.size": 8})
figure = Figure(figsize=(10, 6), layout="constrained")
grid = figure.subplots(2, 3, sharex=True, sharey=True)
colours = {}
for (transport, ranks), works in panels.items():
    axes = grid[("shm", "tcp").index(transport)][(2, 4, 8).index(ranks)]
    for work, points in works.items():
        label = None if work in colours else work
        colour = colours.setdefault(work, matplotlib.colormaps["Paired"](len(colours)))
        axes.scatter(*zip(*points, strict=True), s=12, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=f"{transport}, {ranks} ranks", xscale="log", ylim=(0, 2.5))
figure.supxlabel("bytes")
figure.supylabel("ranklink's time over the fastest peer's; lower is better")
figure.legend(loc="outside right upper")
figure.savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
