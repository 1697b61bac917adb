"""Trains with Lightning, which takes the loaders as they are.

python examples/synthetic.py out/data
torchrun --standalone --nproc_per_node=2 examples/train_lightning.py
"""

import os
from dataclasses import dataclass

import lightning
import torch
from common import read_config, small_network
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

import dali_torch as dt
from dali_torch.config import Config, build_loader


@dataclass
class Settings:
    root: str
    classes: int
    epochs: int
    learning_rate: float


class Classifier(lightning.LightningModule):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.network = small_network(config.settings.classes)
        self.accuracy = MulticlassAccuracy(config.settings.classes, average="micro")

    def train_dataloader(self) -> dt.DataLoader:
        return build_loader(self.config, "train", device=self.device)

    def val_dataloader(self) -> dt.DataLoader:
        return build_loader(self.config, "validation", device=self.device)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self.network(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.config.settings.learning_rate)


if __name__ == "__main__":
    config = read_config("shapes.yaml", Settings)
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=config.settings.epochs,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        default_root_dir="out/lightning",
    )
    trainer.fit(Classifier(config))
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.4f} after {trainer.global_step} steps")
