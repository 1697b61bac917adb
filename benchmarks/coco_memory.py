"""Memory over an epoch with annotations the size of COCO's training set (Linux only).

    DALI_TORCH_TEST_DATA=FOLDER python -m benchmarks.coco_memory [--workers 2 8] [--start fork]

The annotations are those of the public sample, repeated for 118,287 pictures. The pictures are small, so that an epoch
is short. Memory is anonymous and shared PSS, summed over the process and its workers.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path

import psutil
from PIL import Image
from torchvision.transforms import v2

import dali_torch as dt
from benchmarks import annotated_data
from benchmarks.jobs import SCRATCH
from benchmarks.memory import resident

PICTURES, MOST_OBJECTS, BATCH = 118_287, 9, 64
FOLDER, KEYS = SCRATCH / "coco-annotations", ("boxes", "labels", "masks")
SHARES = 0.05, 0.25, 0.5, 0.75, 1.0  # Of the epoch.


def write(path: Path) -> None:
    """Everything is shrunk to a sixteenth. Crowds are left out, since their run lengths cannot be."""
    content, _ = annotated_data.sample()
    content["annotations"] = [each for each in content["annotations"] if not each["iscrowd"]]
    for each in content["annotations"]:
        each["bbox"], *each["segmentation"] = (
            [round(value / 16, 3) for value in row] for row in (each["bbox"], *each["segmentation"])
        )
    content = annotated_data.repeated(content, PICTURES, MOST_OBJECTS)
    for image in content["images"]:
        image["file_name"] = "picture.jpg"
    FOLDER.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40)).save(FOLDER / "picture.jpg")
    path.write_text(json.dumps(content))
    print(f"{len(content['annotations']):,} annotations in {path.stat().st_size / 1e6:,.0f} MB")


def megabytes() -> str:
    return f"{resident(psutil.Process())[0] / 1e6:,.0f}"


def main(options: argparse.Namespace) -> None:
    if not (path := FOLDER / "instances.json").exists():
        (writer := multiprocessing.Process(target=write, args=(path,))).start()
        writer.join()
    before, began, transforms = megabytes(), time.perf_counter(), v2.RandomHorizontalFlip()
    dataset = dt.CocoDetection(FOLDER, path, transforms, target_keys=KEYS)
    print(
        f"{before} MB after imports, and {megabytes()} MB after opening, which took {time.perf_counter() - began:.0f} s"
    )
    for workers in options.workers:
        loader = dt.DataLoader(dataset, BATCH, True, num_workers=workers, multiprocessing_context=options.start)
        marks = {round(share * len(loader)) for share in SHARES}
        seen = [megabytes() for step, _ in enumerate(loader, 1) if step in marks]
        print(
            f"{workers} workers: {', '.join(f'{mb} MB at {share:.0%}' for mb, share in zip(seen, SHARES, strict=True))}"
        )
        loader.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--start", default="fork", help="how workers are started")
    main(parser.parse_args())
