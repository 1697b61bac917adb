"""Clones a robot's behaviour from RLDS episodes: the last frames of a camera in, the next actions out.

torchrun --standalone --nproc_per_node=2 examples/train_rlds.py gs://bucket/bridge/1.0.0 --camera observation/image_0
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from common import distribute, job, log, small_network
from torch import Tensor, nn
from torchvision import transforms as T

import dali_torch as dt


class Policy(nn.Module):
    """Gives actions that are scaled so that the training set's 1st and 99th percentiles are -1 and 1."""

    def __init__(self, history: int, horizon: int, actions: dict[str, Tensor], width: int = 64) -> None:
        super().__init__()
        self.register_buffer("middle", (actions["q99"] + actions["q01"]) / 2)
        self.register_buffer("reach", ((actions["q99"] - actions["q01"]) / 2).clamp(min=1e-6))
        self.eye, self.head = small_network(width), nn.Linear(history * width, horizon * len(actions["mean"]))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The error for each coming step that the episode has."""
        seen = self.eye(batch["frames"].flatten(0, 1)).unflatten(0, batch["history_mask"].shape)
        guess = self.head((seen * batch["history_mask"][..., None]).flatten(1)).view(batch["action"].shape)
        wanted = ((batch["action"] - self.middle) / self.reach).clamp(-1, 1)
        return (guess - wanted).abs().mean(-1) * batch["horizon_mask"]


def main(options: argparse.Namespace, device: torch.device) -> None:
    def steps(split: str, crop: Any) -> dt.RLDS:
        keys = {"frames": options.camera, "action": options.action}
        return dt.RLDS(options.path, split, keys, T.Compose([crop, T.ToTensor()]), options.history, options.horizon)

    episodes = steps("train[:90%]", T.RandomResizedCrop(options.size, scale=(0.8, 1)))
    train = dt.DataLoader(episodes, options.batch_size, shuffle=True, device=device)
    held_out = steps("train[90%:]", T.Resize((options.size, options.size)))
    validation = dt.DataLoader(held_out, options.batch_size, device=device)
    log(repr(train))

    torch.manual_seed(0)
    policy = Policy(options.history, options.horizon, episodes.statistics()["action"])
    model = distribute(policy, device)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    for epoch in range(options.epochs):
        train.set_epoch(epoch)
        model.train()
        for batch in train:
            optimizer.zero_grad()
            (model(batch).sum() / batch["horizon_mask"].sum()).backward()
            optimizer.step()

        model.eval()
        totals = torch.zeros(3, device=device)
        with torch.no_grad():
            for batch in validation:
                mask = batch["horizon_mask"]
                totals += torch.stack([policy(batch).sum(), mask.sum(), mask[:, 0].sum()])
        if dist.is_initialized():
            dist.all_reduce(totals)
        log(f"epoch {epoch}: error {totals[0] / totals[1]:.4f} over {totals[2]:.0f} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a folder that holds dataset_info.json, local or remote")
    parser.add_argument("--camera", default="observation/image")
    parser.add_argument("--action", default="action", help="a vector, such as action/world_vector")
    parser.add_argument("--history", type=int, default=2)
    parser.add_argument("--horizon", type=int, default=8)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    with job() as device:
        main(parser.parse_args(), device)
