"""NVIDIA DALI on the CPU. Its outputs are taken as they are, without the copy that its torch iterator makes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia import dali
from nvidia.dali import fn, tfrecord, types

from benchmarks.batches import NO_CRC, Batch, Run, buffered, shuffle_buffer
from benchmarks.jobs import MEAN, STD, Field, Job

VERSION = f"DALI {dali.__version__}"
NORMALISE = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD], "dtype": types.FLOAT}


def feature(field: Field) -> Any:
    kinds = {"int": (tfrecord.int64, 0), "float": (tfrecord.float32, 0.0), "byte": (tfrecord.string, "")}
    return tfrecord.FixedLenFeature(field.shape, *kinds[field.kind])


def read(job: Job) -> list[Any]:
    if job.source == "folder":
        encoded, label = fn.readers.file(file_root=str(job.data.path / "folder"), shuffle_after_epoch=True)
        return [encoded, fn.cast(label, dtype=types.INT64)]
    columns = fn.readers.tfrecord(
        path=job.data.s3_records if job.source == "s3" else job.data.records,
        index_path=[f"{file}.idx" for file in job.data.records],
        features={field.key: feature(field) for field in job.data.fields},
        random_shuffle=job.shuffle,
        initial_fill=shuffle_buffer(job),
        tensor_init_bytes=1024,  # the default reserves 1 MiB for each record in the buffer
    )
    return [columns[field.key] for field in job.data.fields]


def pictures(encoded: Any, job: Job) -> Any:
    linear = {"interp_type": types.INTERP_LINEAR, "antialias": True}
    if job.recipe == "validation":
        whole = fn.decoders.image(encoded, adjust_orientation=False)
        crop = fn.resize_crop_mirror(whole, resize_shorter=job.short_side, crop=(job.size, job.size), **linear)
        return fn.crop_mirror_normalize(crop, **NORMALISE)
    crop = fn.decoders.image_random_crop(
        encoded, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], adjust_orientation=False
    )
    resized = fn.resize(crop, size=(job.size, job.size), **linear)
    return fn.crop_mirror_normalize(resized, mirror=fn.random.coin_flip(), **NORMALISE)


def cifar(job: Job) -> list[Any]:
    arrays = np.load(job.data.path / "arrays.npz")
    padded, labels = np.pad(arrays["images"], [(0, 0), (4, 4), (4, 4), (0, 0)]), arrays["labels"]

    def batches() -> Iterator[Batch]:
        while True:
            for ids in np.split(np.random.permutation(len(labels)), range(job.batch, len(labels), job.batch)):
                yield padded.take(ids, axis=0), labels[ids]

    images, label = fn.external_source(batches(), num_outputs=2, layout=["HWC", ""])
    place = {name: fn.random.uniform(range=(0, 1)) for name in ("crop_pos_x", "crop_pos_y")}
    size = (job.size, job.size)
    return [fn.crop_mirror_normalize(images, crop=size, mirror=fn.random.coin_flip(), **place, **NORMALISE), label]


def endless(pipeline: dali.Pipeline) -> Iterator[Batch]:
    while True:
        yield [np.asarray(column.as_tensor()) for column in pipeline.run()]


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"threads": threads} for threads in ((2, 3) if job.recipe and job.source != "cifar" else (1, 2))]


def build(job: Job, threads: int) -> Run:
    pipeline = dali.Pipeline(batch_size=job.batch, num_threads=threads, device_id=None)
    with pipeline:
        if job.source == "cifar":
            pipeline.set_outputs(*cifar(job))
        else:
            first, *others = read(job)
            pipeline.set_outputs(pictures(first, job) if job.recipe else first, *others)
    pipeline.build()
    of_records = [NO_CRC] + [buffered(shuffle_buffer(job))] * job.shuffle
    return Run(endless(pipeline), {"cifar": ["pads once, in memory"], "folder": []}.get(job.source, of_records))
