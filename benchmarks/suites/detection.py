"""Pictures with masks and boxes."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from benchmarks import environments
from benchmarks.jobs import Contender, Data, Job

LONGEST, MULTIPLE = 1333, 32


class AnnotatedJob(Job):
    """A batch is the pictures, and then a mask or a target for each."""

    def check(self, batch: Sequence[Any]) -> None:
        batches = import_module("benchmarks.batches")
        np, rows = batches.np, len(batch[-1])
        if self.recipe == "instances":
            pictures = np.asarray(getattr(batch[0], "tensors", batch[0]))
            sides = pictures.shape[2:]
            assert pictures.shape[:2] == (rows, 3) and pictures.dtype == np.float32, pictures.shape
            assert not any(side % MULTIPLE for side in sides) and max(sides) >= self.size, sides
        else:
            batches.check_pictures(np.stack(list(batch[0])), rows, self.size)
        if self.recipe == "segment":
            assert np.asarray(batch[1]).shape[:3] == (rows, self.size, self.size)


VOC = Data("palette-masks", 1024, pictures="imagenet", writer="benchmarks.annotated_data")
COCO = Data("coco", 512, pictures="coco", writer="benchmarks.annotated_data")
FEW_COCO = Data("coco", 128, pictures="coco", writer="benchmarks.annotated_data")
OURS, PEERS = "ours-annotated", "dali-annotated torch-annotated"
SEGMENT = "A JPEG and its palette PNG: RandomResizedCrop(256), flip, normalise"
GROUPS = {
    "detection": [
        AnnotatedJob("segment", VOC, PEERS, "segment", 32, 256, ours=OURS, what=SEGMENT),
        AnnotatedJob("segment-coco", COCO, PEERS, "segment", 32, 256, ours=OURS, what="`segment` on COCO's pictures"),
        AnnotatedJob(
            "ssd",
            COCO,
            f"{PEERS} dali-reordered",
            "ssd",
            32,
            300,
            ours=OURS,
            what="COCO: photometric distortion, zoom out, IoU crop, resize to 300, flip, normalise",
        ),
        AnnotatedJob(
            "instances",
            FEW_COCO,
            PEERS,
            "instances",
            4,
            800,
            ours=OURS,
            what="COCO with boxes and instance masks: shortest side 800, flip, normalise, padded batches",
        ),
    ]
}
CONTENDERS = {
    "ours-annotated": Contender("annotated"),
    "torch-annotated": Contender("annotated_torch"),
    "dali-annotated": Contender("annotated_dali", environments.DALI),
    "dali-reordered": Contender(
        "annotated_dali", environments.DALI, {"reordered": True}, "resizes first, then changes colours and pads"
    ),
}
