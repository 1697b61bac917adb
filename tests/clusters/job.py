"""A node's rank in a job of two epochs, which saves at every step: `job.py DATA FOLDER [STEP]`.

With STEP, the second node is lost before it takes that step. Each rank writes its steps to `FOLDER/<node>.jsonl`.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import dali_torch as dt
from tests.numbered import numbered

data, folder, lost_at = sys.argv[1], Path(sys.argv[2]), list(map(int, sys.argv[3:]))
node, checkpoint = os.environ["NODE"], folder / "checkpoint.json"
if os.environ["WORLD_SIZE"] == "1" and not checkpoint.exists():
    signal.pause()  # The launcher starts this rank again when the other node has come.

dist.init_process_group("gloo")
loader = dt.DataLoader(numbered(data, cache_dir=folder / node / "blocks"), 4, shuffle=True)
saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "loader": loader.state_dict()}
loader.load_state_dict(saved["loader"])
step = saved["step"]
for epoch in range(saved["loader"]["epoch"], 2):
    loader.set_epoch(epoch)
    for batch in loader:
        if node == "second" and step in lost_at:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
        step += 1
        with open(folder / f"{node}.jsonl", "a") as log:
            print(json.dumps({"epoch": epoch, "ranks": dist.get_world_size(), "ids": batch["id"].tolist()}), file=log)
        if dist.get_rank() == 0:
            checkpoint.write_text(json.dumps({"step": step, "loader": loader.state_dict()}))
        dist.barrier()
dist.destroy_process_group()
