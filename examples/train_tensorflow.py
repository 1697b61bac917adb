"""Feeds a Keras model through DLPack, which shares each batch's memory with TensorFlow. For one process.

python examples/synthetic.py out/data
python examples/train_tensorflow.py
"""

from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf
import torch
from common import read_config
from tensorflow import keras

import dali_torch as dt
from dali_torch.config import Config, build_loader


@dataclass
class Settings:
    root: str
    classes: int
    epochs: int
    learning_rate: float


def for_tensorflow(loader: dt.DataLoader) -> Iterator[list[tf.Tensor]]:
    """The loader's batches, with pictures as [B, H, W, C]. With channels_last that layout needs no copy."""
    for images, labels in loader:
        tensors = images.permute(0, 2, 3, 1).contiguous(), labels
        if images.is_cuda:  # TensorFlow has streams of its own, and does not wait for torch's.
            torch.cuda.current_stream().synchronize()
        yield [tf.experimental.dlpack.from_dlpack(torch.to_dlpack(tensor)) for tensor in tensors]


def main(config: Config) -> None:
    settings, gpus = config.settings, tf.config.list_physical_devices("GPU")
    for gpu in gpus:  # TensorFlow would otherwise take all the memory, and leave the loader none.
        tf.config.experimental.set_memory_growth(gpu, True)
    device = "auto" if gpus else "cpu"
    train = build_loader(config, "train", device=device, world_size=1)
    validation = build_loader(config, "validation", device=device, world_size=1)

    keras.utils.set_random_seed(0)
    convolutions = [keras.layers.Conv2D(width, 3, strides=2, activation="relu") for width in (16, 32, 64)]
    model = keras.Sequential([*convolutions, keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(settings.classes)])
    model.compile(keras.optimizers.Adam(settings.learning_rate), keras.losses.SparseCategoricalCrossentropy(True))

    # The *_on_batch calls wait for their results, so TensorFlow is done with a batch before its memory is reused.
    for epoch in range(settings.epochs):
        for images, labels in for_tensorflow(train):
            model.train_on_batch(images, labels)
        correct = seen = 0
        for images, labels in for_tensorflow(validation):
            correct += (model.predict_on_batch(images).argmax(1) == labels.numpy()).sum()
            seen += len(labels)
        print(f"epoch {epoch}: accuracy {correct / seen:.4f} ({correct} of {seen})")


if __name__ == "__main__":
    main(read_config("shapes.yaml", Settings))
