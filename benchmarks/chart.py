"""Draws our ratio to the fastest peer on the main jobs: `python -m benchmarks.chart OUT.png RESULTS.json ...`."""

import sys

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.runner import fastest_peer

NAMES = {
    "train": "ImageNet training",
    "first-epoch": "ImageNet training, first epoch",
    "validation": "ImageNet validation",
    "timm": "timm's RandAugment recipe",
    "segment": "Segmentation",
    "cifar": "CIFAR",
    "tar": "Tar shards",
    "parquet": "Parquet",
    "tfds-train": "A TFDS image set",
    "tabular": "Tabular TFRecords",
}


def main(out: str, *results: str) -> None:
    jobs = report.load(results)[0]
    ratios = {NAMES[job]: report.ratio(jobs[job][0], fastest_peer(jobs[job])) for job in NAMES if job in jobs}
    figure = Figure(figsize=(6.5, 0.27 * len(ratios) + 0.7), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2a7f62")
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed over the fastest other loader's, on 2 cores", xlim=(0, 1.12 * max(ratios.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
