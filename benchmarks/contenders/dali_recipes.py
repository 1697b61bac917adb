"""DALI on the CPU, with its own counterparts of timm's transform and of a multi-crop."""

from typing import Any

from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment

from benchmarks.batches import Run
from benchmarks.contenders.dali import NORMALISE, VERSION, endless, read, variants
from benchmarks.jobs import Job
from benchmarks.suites.anyones import SMALL_CROP

__all__ = ["VERSION", "build", "variants"]
CUBIC = {"interp_type": types.INTERP_CUBIC, "antialias": True}
RATIOS = {"random_aspect_ratio": [3 / 4, 4 / 3]}


def like_timm(crop: Any, size: int) -> Any:
    """timm applies each of its two operations half of the time, so one is the same work. Its warps are bilinear."""
    return rand_augment.rand_augment(fn.resize(crop, size=(size, size), **CUBIC), n=1, m=27, fill_value=128)


def build(job: Job, threads: int) -> Run:
    @pipeline_def(enable_conditionals=job.recipe == "timm")
    def graph() -> Any:
        (encoded, labels), views = read(job), []
        if job.recipe == "timm":
            crop = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1.0], adjust_orientation=False, **RATIOS)
            views = [like_timm(crop, job.size)]
        else:
            whole = fn.decoders.image(encoded, adjust_orientation=False)
            crops = [(job.size, [0.32, 1])] * 2 + [(SMALL_CROP, [0.05, 0.32])] * 8
            views = [
                fn.random_resized_crop(whole, size=size, random_area=area, **RATIOS, **CUBIC) for size, area in crops
            ]
        return (*[fn.crop_mirror_normalize(view, mirror=fn.random.coin_flip(), **NORMALISE) for view in views], labels)

    pipeline = graph(batch_size=job.batch, num_threads=threads, device_id=None)
    pipeline.build()
    return Run(endless(pipeline), ["its own RandAugment, with bilinear warps", "no erasing"] * (job.recipe == "timm"))
