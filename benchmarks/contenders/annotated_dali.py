"""NVIDIA DALI on the CPU, on pictures with masks and boxes. Where there is a crop, it decodes only that."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia import dali
from nvidia.dali import fn, math, types

from benchmarks.batches import Batch, Run
from benchmarks.contenders.dali import NORMALISE
from benchmarks.contenders.dali import VERSION as VERSION
from benchmarks.jobs import Job
from benchmarks.suites.detection import LONGEST, MULTIPLE

LINEAR = {"interp_type": types.INTERP_LINEAR, "antialias": True}
NEAREST = {"interp_type": types.INTERP_NN, "antialias": False}
IN_PIXELS = {"axes": (0, 1), "normalized_anchor": False, "normalized_shape": False}
NOTES = {
    "segment": ["masks hold the palette's greys, not class numbers"],
    "ssd": ["contrast about a fixed grey", "no channel permutation"],
    "instances": ["one map of classes in place of a mask for each object"],
}


def listed(job: Job, folder: str) -> Any:
    paths = sorted(map(str, (job.data.path / folder).iterdir()))
    return fn.readers.file(files=paths, shuffle_after_epoch=True)[0]


def coco(job: Job, **options: Any) -> list[Any]:
    paths = {"file_root": str(job.data.path / "pictures"), "annotations_file": str(job.data.path / "instances.json")}
    return fn.readers.coco(**paths, ltrb=True, ratio=True, shuffle_after_epoch=True, **options)


def segment(job: Job) -> list[Any]:
    picture, mask, mirror = listed(job, "pictures"), listed(job, "masks"), fn.random.coin_flip()
    shape = fn.peek_image_shape(picture, adjust_orientation=False)
    crop = fn.random_crop_generator(shape, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
    picture = fn.decoders.image_slice(picture, *crop, adjust_orientation=False, **IN_PIXELS)
    mask = fn.decoders.image_slice(mask, *crop, output_type=types.GRAY, **IN_PIXELS)
    size = job.size, job.size
    picture = fn.crop_mirror_normalize(fn.resize(picture, size=size, **LINEAR), mirror=mirror, **NORMALISE)
    return [picture, fn.flip(fn.resize(mask, size=size, **NEAREST), horizontal=mirror)]


def sometimes(low: float, high: float, otherwise: float) -> Any:
    return otherwise + fn.random.coin_flip() * (fn.random.uniform(range=(low, high)) - otherwise)


def distort(picture: Any) -> Any:
    return fn.color_twist(
        picture,
        brightness=sometimes(0.875, 1.125, 1),
        contrast=sometimes(0.5, 1.5, 1),
        saturation=sometimes(0.5, 1.5, 1),
        hue=sometimes(-18, 18, 0),
    )


def ssd(job: Job, reordered: bool) -> list[Any]:
    """The zoom and the crop are worked out in coordinates, so that the large canvas is never made."""
    encoded, boxes, labels = coco(job)
    zoom, mirror = sometimes(1, 4, 1), fn.random.coin_flip()
    corner = fn.random.uniform(range=(0, 1), shape=[2]) * (zoom - 1)
    boxes = math.clamp((boxes + fn.reshape(fn.cat(corner, corner), shape=[1, 4])) / zoom, 0, 1)
    start, size, boxes, labels = fn.random_bbox_crop(
        boxes,
        labels,
        thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9],
        all_boxes_above_threshold=False,
        scaling=[0.3, 1.0],
        aspect_ratio=[0.5, 2.0],
        num_attempts=40,
        bbox_layout="xyXY",
    )
    whole = fn.cast(fn.peek_image_shape(encoded, adjust_orientation=False)[:2], dtype=types.FLOAT)
    start, size = math.floor((start * zoom - corner)[::-1] * whole), math.ceil((size * zoom)[::-1] * whole)
    low = math.clamp(start, 0, whole - 1)
    real = math.clamp(start + size, low + 1, whole) - low
    picture = fn.decoders.image_slice(encoded, low, real, adjust_orientation=False, **IN_PIXELS)
    padding = {"out_of_bounds_policy": "pad", "fill_values": [123, 117, 104], **IN_PIXELS}
    if reordered:
        shrink = job.size / size
        picture = distort(fn.resize(picture, size=math.max(real * shrink, 1), **LINEAR))
        picture = fn.slice(picture, math.floor((start - low) * shrink), 0 * size + job.size, **padding)
    else:
        picture = fn.resize(fn.slice(distort(picture), start - low, size, **padding), size=(job.size,) * 2, **LINEAR)
    boxes = fn.bb_flip(boxes, horizontal=mirror, ltrb=True)
    return [fn.crop_mirror_normalize(picture, mirror=mirror, **NORMALISE), boxes, labels]


def instances(job: Job) -> list[Any]:
    (encoded, boxes, labels, classes), mirror = coco(job, pixelwise_masks=True), fn.random.coin_flip()
    size = {"resize_shorter": job.size, "max_size": LONGEST}
    picture = fn.resize(fn.decoders.image(encoded, adjust_orientation=False), **size, **LINEAR)
    picture = fn.pad(fn.crop_mirror_normalize(picture, mirror=mirror, **NORMALISE), axes=(1, 2), align=MULTIPLE)
    classes = fn.resize(fn.cast(fn.reshape(classes, layout="HWC"), dtype=types.UINT8), **size, **NEAREST)
    return [picture, fn.flip(classes, horizontal=mirror), fn.bb_flip(boxes, horizontal=mirror, ltrb=True), labels]


def endless(pipeline: dali.Pipeline) -> Iterator[Batch]:
    while True:
        pictures, *others = pipeline.run()
        yield [np.asarray(pictures.as_tensor()), *(list(map(np.asarray, column)) for column in others)]


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"threads": 2}, {"threads": 3}]


def build(job: Job, threads: int, reordered: bool = False) -> Run:
    pipeline = dali.Pipeline(batch_size=job.batch, num_threads=threads, device_id=None)
    with pipeline:
        outputs = (
            ssd(job, reordered) if job.recipe == "ssd" else (segment if job.recipe == "segment" else instances)(job)
        )
        pipeline.set_outputs(*outputs)
    pipeline.build()
    return Run(endless(pipeline), NOTES[job.recipe])
