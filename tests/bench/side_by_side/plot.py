"""Draws each cell's ratio and range, beside its JSON file."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

path = Path(sys.argv[1])
results = json.loads(path.read_text())
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ranklink", "font.size": 8})
figure = Figure(figsize=(8, 1 + 0.19 * len(results)), layout="constrained")
axes = figure.subplots()
ratios = [result["ratio"] for result in results]
spread = [
    [result["ratio"] - min(result["ratios"]) for result in results],
    [max(result["ratios"]) - result["ratio"] for result in results],
]
labels = [f"{result['cell']} ({result['fastest_peer']})" for result in results]
colours = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
axes.barh(labels, ratios, xerr=spread, color=colours, error_kw={"linewidth": 0.7})
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xlabel="ranklink's time over the fastest peer's; shorter is better", xlim=(0, 2))
axes.set_ylim(len(results) - 0.4, -0.6)
figure.savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
