"""SPDL: a pipeline of threads that decode, crop and resize with FFmpeg. It has no TFRecord reader."""

import math
import random
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import spdl.io.utils
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.batches import CHANNELS_LAST, NO_CRC, Batch, Run
from benchmarks.jobs import MEAN, STD, Job

# This also loads its native library, which aborts if two threads are the first to need it.
FFMPEG = spdl.io.utils.get_ffmpeg_versions()["libavcodec"]
VERSION = f"spdl {version('spdl')} on libavcodec {'.'.join(map(str, FFMPEG))}"


def random_crop(width: int, height: int) -> str:
    """RandomResizedCrop's draw, without its tensors, which would hold the GIL for long."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if w <= width and h <= height:
            return f"crop={w}:{h}:{random.randint(0, width - w)}:{random.randint(0, height - h)}"
    return centre_crop(min(width, height))


def centre_crop(side: int) -> str:
    return f"crop={side}:{side}"


def endless(job: Job, files: list[tuple[str, int]], threads: int) -> Iterator[Batch]:
    # Constants as long as a row: broadcasting over three channels is several times slower.
    mean, std = (torch.tensor(values).repeat(job.size, 1) for values in (MEAN, STD))
    scale, shift = 1 / (255 * std), -mean / std

    def order() -> Iterator[tuple[str, int]]:
        while True:
            yield from random.sample(files, len(files)) if job.shuffle else files

    def decode(sample: tuple[str, int]) -> tuple[Any, int]:
        encoded = Path(sample[0]).read_bytes()
        packets = spdl.io.demux_image(encoded)
        if job.recipe == "train":
            crop = random_crop(packets.width, packets.height) + ",hflip" * random.getrandbits(1)
        else:
            crop = centre_crop(min(packets.width, packets.height) * job.size // job.short_side)
        filters = f"{crop},scale={job.size}:{job.size}:flags=bilinear,format=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=filters), sample[1]

    def collate(samples: list[tuple[Any, int]]) -> Batch:
        frames, labels = zip(*samples, strict=True)
        pixels = spdl.io.to_torch(spdl.io.convert_frames(list(frames)))
        return pixels.float().mul_(scale).add_(shift), np.array(labels)

    stages = PipelineBuilder().add_source(order()).pipe(decode, concurrency=threads).aggregate(job.batch).pipe(collate)
    pipeline = stages.add_sink(2).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def variants(job: Job) -> list[dict[str, Any]]:
    return [{"threads": 3}]


def build(job: Job, threads: int) -> Run:
    torch.set_num_threads(1)
    notes = ["reads the same files from a folder", NO_CRC] * (job.source != "folder")
    return Run(endless(job, job.data.labelled_files, threads), [*notes, CHANNELS_LAST])
