"""Whole loaders on the device."""

import gc

import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.images.gpu import packing
from dali_torch.loader.transfer import Transfer
from tests.gpu.probes import churn, delay, new_stream, no_host_sync
from tests.records import example, write_records

pytestmark = pytest.mark.gpu

NORMALISE = [T.ToTensor(), T.Normalize((0.5, 0.4, 0.3), (0.25, 0.25, 0.25))]
SHIFT = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *NORMALISE])
SEGMENT = 20 << 20  # What torch's allocator reserves at a time for tensors of a few MB.


def crop(size):
    return T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), *NORMALISE])


@pytest.fixture
def make(folder, cifar):
    """Makes loaders that give the same batches each time, and closes them."""
    loaders = []

    def make(source, device, size=48, batch_size=8, num_workers=2, **options):
        if source == "cifar":
            dataset, batch_size = cifar(SHIFT), 3 * batch_size
        elif source == "foreign":
            dataset = TensorDataset(torch.arange(64 * 3 * 400.0).view(64, 3, 20, 20), torch.arange(64))
        else:
            dataset, options["decode"] = dt.ImageFolder(folder, crop(size)), source
        options |= {"num_workers": num_workers, "device": device, "seed": 1}
        loaders.append(dt.DataLoader(dataset, batch_size, shuffle=True, **options))
        return loaders[-1]

    yield make
    for loader in loaders:
        loader.close()


def joined(batches):
    return [torch.cat(column).cpu() for column in zip(*batches, strict=True)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", ["host", "device", "cifar", "foreign"])
def test_batches_are_those_of_the_cpu(device, make, source, workers):
    batches = list(make(source, device, num_workers=workers, memory_format=torch.channels_last))
    for images, labels in batches:
        assert images.device == labels.device == device and images.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(joined(batches), joined(make(source, None, num_workers=0)))


@pytest.mark.parametrize("late", ["copy", "consumer"])
@pytest.mark.parametrize("source", ["host", "device", "cifar", "foreign"])
def test_a_late_stream_changes_nothing(device, make, monkeypatch, source, late):
    monkeypatch.setattr(packing, "WORKSPACE_WORDS", 1 << 18)  # So that one group's memory goes to the next.
    expected, pinned, seen = joined(make(source, device)), Transfer._pinned, []
    if late == "copy":
        monkeypatch.setattr(Transfer, "_pinned", lambda *arguments: delay(device, 10) or pinned(*arguments))
    with new_stream(device):
        for images, labels in make(source, device):
            delay(device, 20 * (late == "consumer"))
            seen.append((images.clone(), labels.clone()))
            churn(images)
        torch.testing.assert_close(joined(seen), expected, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["host", "device", "cifar"])
def test_a_step_has_no_host_sync(device, make, source):
    loader = make(source, device)
    list(loader)  # The first batch uploads a resident data set.
    with no_host_sync(device):
        ids = [info.ids for _, info in loader.with_info()]
    assert sorted(torch.cat(ids).tolist()) == list(range(loader.epoch_size()))


def test_device_decoding_never_waits_for_the_callers_stream(cuda, make):
    loader = make("device", cuda, num_workers=0)
    with new_stream(cuda):
        list(loader)  # Loading kernels and growing the allocators may wait for the whole device.
        loader.set_epoch(0)
        delay(cuda, 2000)
        next(iter(loader))
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_cifar_is_resident_so_that_no_picture_is_sent_with_a_batch(cuda, make, monkeypatch):
    sizes, pinned = [], Transfer._pinned
    monkeypatch.setattr(Transfer, "_pinned", lambda self, tensor: sizes.append(tensor.nbytes) or pinned(self, tensor))
    loader = make("cifar", cuda)
    assert len(joined(loader)[0]) == loader.epoch_size()
    assert max(sizes) == 8 * loader.epoch_size()  # The labels, which are all in one load.


def test_a_forked_worker_survives_a_loader_that_is_garbage(cuda, cifar):
    gc.disable()
    try:
        cycle = [dt.DataLoader(cifar(SHIFT), 8, num_workers=0, device=cuda)]
        cycle += [list(cycle[0]), cycle]
        del cycle
        collecting = torch.utils.data.DataLoader(range(2), 2, num_workers=1, worker_init_fn=lambda _: gc.collect())
        assert [batch.tolist() for batch in collecting] == [[0, 1]]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "form", [torch.clone, torch.t, torch.conj, lambda values: values[::2], torch.Tensor.pin_memory]
)
def test_large_tensors_of_any_layout_arrive(cuda, form):
    values, transfer = form(torch.randn(400, 300, dtype=torch.complex64)), Transfer(cuda, pin=False)
    assert torch.equal(transfer.receive(transfer.send(values)).cpu(), values)


def test_tabular_and_ragged_records_arrive(device, tmp_path):
    payloads = (example(dense=[number / 2] * 3, ids=list(range(number % 4 + 1))) for number in range(300))
    features = {"dense": dt.Float32("dense", 3), "ids": dt.Int64("ids", (None,))}
    dataset = dt.TFRecordDataset(write_records(tmp_path / "a.tfrecord", payloads), features=features)
    ours, expected = (list(dt.DataLoader(dataset, 32, True, seed=1, device=place)) for place in (device, None))
    assert {batch["ids"].values.device for batch in ours} == {device}
    torch.testing.assert_close(ours, expected, check_device=False)


def test_batch_transform_is_reproducible_and_leaves_the_generators_alone(device, make):
    def noisy_mixup(batch):
        images, labels = v2.MixUp(num_classes=10)(*batch)
        return images + torch.randn_like(images), labels

    state = torch.get_rng_state if device.type == "cpu" else lambda: torch.cuda.get_rng_state(device)
    before = state()
    first, second = (joined(make("cifar", device, batch_transform=noisy_mixup)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state(), before)


def streams_with_memory():
    return {segment["stream"] for segment in torch.cuda.memory_snapshot()}


@pytest.mark.parametrize("source", ["host", "device", "cifar"])
def test_forty_epochs_use_one_stream_and_kept_batches_never_change(device, make, source):
    on_cuda = device.type == "cuda"
    if on_cuda:
        gc.collect()
        torch.cuda.empty_cache()
        known = streams_with_memory() | {torch.cuda.current_stream().cuda_stream}
    loader = make(source, device, size=224 if on_cuda else 8, batch_size=32)
    kept, reserved = list(loader), []
    expected = joined(kept)
    for _ in range(40):
        for _ in loader:
            delay(device, 5)
        reserved.append(torch.cuda.memory_reserved() if on_cuda else 0)
    torch.testing.assert_close(joined(kept), expected, rtol=0, atol=0)
    if on_cuda:
        assert len(streams_with_memory() - known) <= 1
        assert reserved[-1] <= reserved[19] + SEGMENT, reserved


def test_dropped_loaders_leave_no_memory_behind(cuda, folder):
    reserved = []
    for _ in range(12):
        with dt.DataLoader(dt.ImageFolder(folder, crop(224)), 32, num_workers=0, device=cuda) as loader:
            next(iter(loader))
        del loader
        gc.collect()
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2], reserved
