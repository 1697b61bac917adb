"""Draws our ratio to the fastest peer for each job: `python -m benchmarks.chart OUT.png RESULTS.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(out: str, *results: str) -> None:
    jobs = {name: job for path in results for name, job in json.loads(Path(path).read_text())["jobs"].items()}
    ratios = {name: job["ratio"] for name, job in jobs.items() if job["ratio"]}
    figure = Figure(figsize=(7, 0.24 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if ratio >= 2 else "#c98a2b" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(2, color="grey", linestyle=":", zorder=0)
    axes.set(xscale="log", xlabel="Samples a second, over the fastest peer's", xlim=(0.6, 2 * max(ratios.values())))
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.set_ylim(len(ratios), -1)
    axes.minorticks_off()
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
