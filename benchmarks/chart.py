"""Draws our ratio to the fastest peer for each job: `python -m benchmarks.chart OUT.png RESULTS.json ...`."""

import sys

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.runner import fastest_peer
from benchmarks.suites import GROUPS, JOBS


def ratios_of(jobs: report.Results) -> dict[str, float]:
    """One for each job, and in the grid one for each interface."""
    ratios = {}
    for name, results in jobs.items():
        in_grid = JOBS[name] in GROUPS["grid"]
        rows = {name + r.contender.removeprefix("ours"): r for r in results} if in_grid else {name: results[0]}
        ratios |= {label: report.ratio(result, fastest_peer(results)) for label, result in rows.items()}
    return {label: ratio for label, ratio in ratios.items() if ratio}


def main(out: str, *results: str) -> None:
    ratios = ratios_of(report.load(results)[0])
    figure = Figure(figsize=(7, 0.24 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if ratio >= 2 else "#c98a2b" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(2, color="grey", linestyle=":", zorder=0)
    axes.set(xscale="log", xlabel="Samples a second, over the fastest peer's")
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 20], ["0.2x", "0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.set_xlim(0.6 * min(1, *ratios.values()), 2 * max(1, *ratios.values()))
    axes.set_ylim(len(ratios), -1)
    axes.minorticks_off()
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
