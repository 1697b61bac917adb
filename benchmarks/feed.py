"""The CPU time that a batch takes where a GPU decodes it, as far as that can be measured without one.

    DALI_TORCH_TEST_DATA=FOLDER python -m benchmarks.feed

The workers' tasks and the training process's gathering of their results run here in turn, on one core, over the train
recipe from the second epoch on. What the training process spends on messages and on launching kernels is left out.
"""

import pickle
import time
from statistics import median

import numpy as np
import torch

from benchmarks import script
from benchmarks.contenders import ours
from benchmarks.jobs import Job
from dali_torch.batch.columns import concatenate
from dali_torch.batch.deferred import Target
from dali_torch.images.gpu.decoder import staged_groups
from dali_torch.loader.batches import BatchMaker
from dali_torch.loader.pool import dumps
from dali_torch.loader.slabs import Slabs
from dali_torch.loader.worker import Task, TaskRunner
from dali_torch.order.draws import Draws
from dali_torch.sources.readable import reader_of

EPOCHS = 4


def milliseconds(job: Job) -> tuple[float, float]:
    """Medians for a batch: in the workers, and in gathering."""
    maker, slabs = BatchMaker(reader_of(ours.dataset(job)), Target(torch.device("cuda"), decode="device")), Slabs(1, 1)
    run, random, costs = TaskRunner(maker, slabs.memories, None, None, None), np.random.default_rng(0), []
    for epoch in range(EPOCHS):
        for ids in random.permutation(job.data.count).reshape(-1, job.batch):
            keys, slab, marks = Draws.at(epoch, ids).keys, slabs.take(), [time.process_time()]
            tasks = [
                Task(ids[at : at + maker.grain], keys[at : at + maker.grain], None, slab, at, [0, job.batch])
                for at in range(0, job.batch, maker.grain)
            ]
            results = [dumps(run(task)) for task in tasks]
            marks.append(time.process_time())
            crops = [pickle.loads(result).made.batch[0].column for result in results]
            staged_groups(slabs.lend(slab, crops[0].words), concatenate(*(each.sizes for each in crops)), False)
            costs += [np.diff([*marks, time.process_time()]) * 1e3] * (epoch > 0)
    return tuple(map(median, zip(*costs, strict=True)))


def feed(smoke: bool) -> script.Table:
    rows = []
    for name, title in (("folder", "An image folder"), ("train", "TFRecords")):
        rows.append([title, *(f"{cost:.1f}" for cost in milliseconds(script.prepared(name, smoke)))])
    return ["Source", "Workers, ms a batch of 256", "Gathering in the training process, ms"], rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    script.main(__doc__, feed)
