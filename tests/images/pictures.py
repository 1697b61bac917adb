"""Encoded pictures through a real dataset and loader."""

import dali_torch as dt
from tests.records import example, write_records


def dataset_of(folder, files, *transforms, mode="RGB", **options):
    path = write_records(folder / "pictures.tfrecord", [example(image=data) for data in files])
    return dt.TFRecordDataset(path, features=tuple(dt.Image("image", own, mode=mode) for own in transforms), **options)


def one_batch(dataset, **options):
    """The whole dataset as a batch, and the loader's repr without its remarks."""
    loader = dt.DataLoader(dataset, batch_size=len(dataset), num_workers=0, seed=0, **options)
    try:
        (batch,) = loader
        return batch, "\n".join(line for line in repr(loader).splitlines() if not line.startswith("    "))
    finally:
        loader.close()
