"""Goes on from the checkpoints that job.py left. Lightning's own launcher starts the second rank."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import dali_torch as dt
from tests.frameworks.models import Module, lightning_trainer
from tests.frameworks.training import RUNS
from tests.numbered import flat, numbered

FOLDER = Path(sys.argv[1])


def loader():
    return dt.DataLoader(numbered(FOLDER / "data.tfrecord"), 4)


results = {"len before fit": len(loader())}
lightning_trainer(2, max_epochs=1).fit(Module(loader))
rank = torch.distributed.get_rank()
with (
    mock.patch.multiple(os, sched_getaffinity=lambda _: range(16), cpu_count=lambda: 16, create=True),
    mock.patch("dali_torch.order.ranks._quota", lambda _: 16),
):
    results["workers of 16"] = loader().num_workers
model = Module()
if rank == 0:
    lightning_trainer(1).test(model, loader(), verbose=False)
    lightning_trainer(1).test(model, torch.utils.data.DataLoader(loader().dataset, 4), verbose=False)
results["tested alone"] = flat(model.validated)

# What torchrun would have set, which Accelerate needs.
os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
for run in RUNS:
    torch.manual_seed(100 + rank)
    steps = []
    results[f"resumed {run.__name__}"] = run(FOLDER / run.__name__, True, steps.append), steps
(FOLDER / f"second-{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
