"""Workers of torch's loader use a batch's memory again, but never while anyone can read it."""

import multiprocessing
import os
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import dali_torch as dt
from tests.records import example, write_records

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux opens a descriptor anew"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
COUNT, SIDE = 48, 512


@pytest.fixture
def path(tmp_path):
    """Picture `n` is all `n`."""
    for number in range(COUNT):
        (folder := tmp_path / f"{number:02}").mkdir()
        PIL.Image.new("RGB", (4, 4), (number,) * 3).save(folder / "picture.png")
    return tmp_path


def loader_of(path, **options):
    transform = v2.Compose([v2.Resize((SIDE, SIDE)), v2.PILToTensor()])
    return DataLoader(dt.ImageFolder(path, transform, **options), num_workers=1)


def file_of(tensor):
    return os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino


@pytest.mark.parametrize("options", [{}, {"shuffle": False}], ids=["map-style", "iterable"])
def test_kept_batches_stay_whole_while_the_memory_of_others_is_used_again(path, options):
    kept, files = {}, set()
    for images, numbers in loader_of(path, **options):
        assert images.shape == (1, 3, SIDE, SIDE) and (images == numbers).all()
        files.add(file_of(images))
        if (number := int(numbers)) in (1, 9):
            kept[number] = images[0, 1] if number == 1 else images.numpy()
    assert all((np.asarray(part) == number).all() for number, part in kept.items())
    assert options or len(files) < 10  # An iterable dataset makes many small batches at once.


def test_a_caller_may_keep_every_batch(path):
    assert [images.unique().tolist() for images, _ in list(loader_of(path))] == [[n] for n in range(COUNT)]


def _exit_with_value(images, go):
    go.wait()
    os._exit(int(images.numpy().max()))


def test_a_batch_that_only_a_child_process_has_stays_whole(path):
    context, batches = multiprocessing.get_context("fork"), iter(loader_of(path))
    go = context.Event()
    child = context.Process(target=_exit_with_value, args=(next(batches)[0], go))
    child.start()  # It forgets its arguments.
    assert sum(1 for _ in batches) == COUNT - 1
    go.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_large_columns_that_are_made_elsewhere(tmp_path, strategy, request):
    request.addfinalizer(lambda: torch.multiprocessing.set_sharing_strategy("file_descriptor"))
    torch.multiprocessing.set_sharing_strategy(strategy)
    path = write_records(tmp_path / "data.tfrecord", [example(raw=bytes([n]) * 300_000) for n in range(12)])
    data = dt.TFRecordDataset(path, features=dt.Raw("raw", "uint8", (300_000,)), shuffle=False)
    batches = list(DataLoader(data, 2, num_workers=1))
    assert torch.equal(torch.cat(batches), torch.arange(12, dtype=torch.uint8)[:, None].expand(12, 300_000))
