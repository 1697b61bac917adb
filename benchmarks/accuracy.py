"""Trains examples/train_cifar.py through our loader and through torchvision's, and compares the accuracies.

    DALI_TORCH_TEST_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.accuracy [--seeds 3] [KEY=VALUE ...]

The pictures are those of cifar10-jpeg.tar.gz in FOLDER, packed as a look-alike of the official archive.
"""

import argparse
import contextlib
import io
import os
import re
import runpy
import statistics
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from benchmarks.pictures import CIFAR
from tests.cifar import trust, write_archive

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "train_cifar.py"


def look_alike(source: Path, folder: Path) -> Path:
    """Packs pictures named `split/class/file` in the official layout, and returns the archive."""
    with tarfile.open(source) as tar:
        files = [(*PurePosixPath(m.name).parts[:2], tar.extractfile(m).read()) for m in tar if m.isfile()]
    classes = sorted({name for _, name, _ in files})

    def split(wanted: str) -> tuple[np.ndarray, list[int]]:
        chosen = [(name, data) for part, name, data in files if part == wanted]
        pictures = [np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for _, data in chosen]
        return np.stack(pictures), [classes.index(name) for name, _ in chosen]

    return write_archive(folder, "CIFAR10", split("train"), split("test"), classes, unpack=True)


def accuracy(overrides: list[str]) -> float:
    """Runs the example in this process, where the look-alike's md5s are trusted. Gives its last accuracy in percent."""
    sys.argv = [str(EXAMPLE), *overrides]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return 100 * float(re.findall(r"accuracy ([\d.]+)", printed.getvalue())[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to configs/cifar10.yaml")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("a spread needs at least 2 seeds")
    if not os.environ.get("DALI_TORCH_TEST_DATA"):
        parser.error(f"set DALI_TORCH_TEST_DATA to the folder that holds {CIFAR}")
    sys.path.insert(0, str(EXAMPLE.parent))
    results: dict[str, list[float]] = {"dali_torch": [], "torchvision": []}
    with tempfile.TemporaryDirectory() as folder:
        trust(setattr, look_alike(Path(os.environ["DALI_TORCH_TEST_DATA"]) / CIFAR, Path(folder)))
        os.environ.update(CIFAR10_DATASET_PATH=folder, CIFAR10_OFFLINE="1")
        for seed in range(arguments.seeds):
            for name, found in results.items():
                choices = [f"root={folder}", f"seed={seed}", f"torchvision={name == 'torchvision'}"]
                found.append(accuracy([f"settings.{choice}" for choice in choices] + arguments.overrides))
                print(f"{name}, seed {seed}: {found[-1]:.2f}%", file=sys.stderr, flush=True)
    print("| Loader | Accuracy for each seed, % | Mean | Standard deviation |\n|---|---|---|---|")
    for name, found in results.items():
        each = ", ".join(f"{value:.2f}" for value in found)
        print(f"| {name} | {each} | {statistics.mean(found):.2f} | {statistics.stdev(found):.2f} |")


if __name__ == "__main__":
    main()
