"""Trains a click model on TFRecords of numbers and categories.

python examples/synthetic.py out/data
torchrun --standalone --nproc_per_node=2 examples/train_tabular.py
"""

from dataclasses import dataclass

import torch
from common import Learner, evaluate, job, log, read_config
from torch import Tensor, nn

from dali_torch.config import Config, build_loader


@dataclass
class Settings:
    root: str
    dense: int
    sparse: int
    buckets: int
    epochs: int
    learning_rate: float


class ClickModel(nn.Module):
    def __init__(self, dense: int, sparse: int, buckets: int, width: int = 4) -> None:
        super().__init__()
        self.buckets = buckets
        self.embedding = nn.Embedding(sparse * buckets, width)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.layers = nn.Sequential(nn.Linear(dense + sparse * width, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        columns = torch.arange(sparse.shape[1], device=sparse.device)
        embedded = self.embedding(columns * self.buckets + sparse % self.buckets)
        return self.layers(torch.cat([dense, embedded.flatten(1)], 1))


def main(config: Config, device: torch.device) -> None:
    settings = config.settings
    train, validation = build_loader(config, "train"), build_loader(config, "validation")

    torch.manual_seed(0)
    model = ClickModel(settings.dense, settings.sparse, settings.buckets)
    learner = Learner(model, device, settings.learning_rate, settings.epochs * len(train))
    for epoch in range(settings.epochs):
        train.set_epoch(epoch)
        learner.train_epoch(train)
        log(f"epoch {epoch}: {evaluate(learner.model, validation, device)}")


if __name__ == "__main__":
    config = read_config("tabular.yaml", Settings)
    with job() as device:
        main(config, device)
