"""Small models that note what they are given."""

import lightning
import torch
import transformers


class Module(lightning.LightningModule):
    def __init__(self, make=None, estimates=False):
        super().__init__()
        self.layer, self.make, self.estimates = torch.nn.Linear(1, 1), make, estimates
        self.trained, self.validated = [], []

    def train_dataloader(self):
        return self.make()

    predict_dataloader = train_dataloader

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return error(self.layer, **batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["id"].tolist())

    test_step = validation_step

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def error(layer, id, noise=0):
    return (layer((id / 100 + noise)[:, None].float()) - 1).square().mean()


def lightning_trainer(devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": "callbacks" in options, "max_epochs": 2, **quiet, **options}
    return lightning.Trainer(
        accelerator="cpu", devices=devices, **{"strategy": "ddp"} if devices > 1 else {}, **options
    )


class Network(torch.nn.Module):
    """For Hugging Face's Trainer. Its loss in evaluation is the mean id."""

    def __init__(self):
        super().__init__()
        self.layer, self.trained = torch.nn.Linear(1, 1), []

    def forward(self, id, noise=0, labels=None, return_loss=True):
        if self.training:
            self.trained.append(id.tolist())
        return {"loss": error(self.layer, id, noise) if self.training else id.float().mean(), "logits": id[:, None]}


def hugging_face(kind, folder, dataset, model=None, collator=None, **options):
    options = {"num_train_epochs": 2, "save_strategy": "no", "logging_strategy": "no", "learning_rate": 0.1, **options}
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "label_names": [], **options}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **options)
    trainer = kind(model or Network(), arguments, collator, train_dataset=dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
