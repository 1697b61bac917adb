"""For torchrun. Trains once to the end, then again until rank 1 is killed; after the restart, from the checkpoint."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import dali_torch as dt
from tests.sources import open_pictures


def train(folder, name, die_at=None):
    torch.manual_seed(dist.get_rank())
    data, checkpoint = open_pictures(folder / "pictures-0"), folder / name
    loader = dt.DataLoader(data, 4, shuffle=True, num_workers=1)
    run = {"weights": torch.zeros(3 * 16 * 16), "seen": torch.zeros(len(data)), "loader": loader.state_dict()}
    if checkpoint.exists():
        run = torch.load(checkpoint)
        loader.load_state_dict(run["loader"])
    run["began_at"] = [run["loader"]["epoch"], run["loader"]["position"]]
    for epoch in range(run["loader"]["epoch"], 3):
        for step, (images, labels) in enumerate(loader):
            gradient = images.flatten(1).T @ (images.flatten(1) @ run["weights"] - labels)
            seen = labels.bincount(minlength=len(data))
            dist.all_reduce(gradient)
            dist.all_reduce(seen)
            run |= {"weights": run["weights"] - 1e-4 * gradient, "seen": run["seen"] + seen}
            if dist.get_rank() == 0:
                torch.save({**run, "loader": loader.state_dict()}, checkpoint)
            dist.barrier()
            if (epoch, step, dist.get_rank()) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # A store for each attempt, since the launcher's would still hold the addresses of the dead ranks.
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", f"file://{folder}/store-{attempt}", **place)
    if attempt == 0:
        train(folder, "whole.pt")
    train(folder, "restarted.pt", die_at=None if attempt else (1, 1, 1))
    dist.destroy_process_group()
