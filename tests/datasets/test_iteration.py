"""Our datasets in torch's and torchdata's loaders."""

import io
from itertools import islice, product

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import dali_torch as dt
from tests.numbered import flat, ids, numbered, write_numbered
from tests.records import example, write_records

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "data.tfrecord", 25)


def one_by_one(samples):
    return default_collate(samples)


def our_epochs(data, count, **options):
    loader = dt.DataLoader(data, num_workers=0, **options)
    return [ids(loader) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("collate_fn", [None, one_by_one])
def test_batches_are_those_of_our_loader(path, workers, collate_fn):
    for rank, drop_last in product(range(2), [False, True]):
        data = numbered(path, shuffle=True, rank=rank, world_size=2)
        loader = DataLoader(data, 4, num_workers=workers, collate_fn=collate_fn, drop_last=drop_last)
        steps = ids(loader)
        assert [steps] == our_epochs(data, 1, batch_size=4, drop_last=drop_last)
        assert len(steps) == len(loader) == 4 - drop_last
        assert len(data) == 25


@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_each_epoch_has_a_new_reproducible_order(path, method, persistent):
    data = numbered(path, shuffle=True, seed=5)
    loader = DataLoader(data, 4, num_workers=2, persistent_workers=persistent, multiprocessing_context=method)
    epochs = [ids(loader) for _ in range(3)]
    assert epochs == our_epochs(data, 3, batch_size=4)
    assert epochs[0] != epochs[1]
    data.set_epoch(1)
    assert [ids(loader), ids(loader)] == epochs[1:]


def test_workers_agree_on_a_drawn_seed(path):
    assert sorted(flat(ids(DataLoader(numbered(path, shuffle=True), 4, num_workers=2)))) == list(range(25))


def test_a_worker_that_dies_at_its_start_leaves_the_next_epoch_whole(path):
    def fail(worker):
        if worker == 1:
            raise OSError("no start")

    data = numbered(path, shuffle=True, seed=2)
    with pytest.raises(OSError, match="no start"):
        ids(DataLoader(data, 4, num_workers=2, worker_init_fn=fail))
    assert sorted(flat(ids(DataLoader(data, 4, num_workers=2)))) == list(range(25))


def test_epochs_advance_when_torch_is_seeded_alike(path):
    data, epochs = numbered(path, shuffle=True, seed=2), []
    for _ in range(3):
        epochs.append(ids(DataLoader(data, 4, num_workers=2, generator=torch.Generator().manual_seed(0))))
    assert epochs == our_epochs(data, 3, batch_size=4)


def test_unbatched_and_wrapped(path):
    class Doubled(IterableDataset):
        def __iter__(self):
            return ({"id": sample["id"] * 2} for sample in numbered(path))

    assert ids(DataLoader(numbered(path), None, num_workers=2)) == ids(numbered(path)) == list(range(25))
    assert flat(ids(DataLoader(Doubled(), 4, num_workers=2))) == list(range(0, 50, 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_whole_batches_equal_stacked_samples(tmp_path, workers):
    from torchvision import transforms

    def picture(number):
        pixels, file = np.random.default_rng(number).integers(0, 256, (50, 60, 3), np.uint8), io.BytesIO()
        PIL.Image.fromarray(pixels).save(file, "JPEG")
        return file.getvalue()

    path = write_records(tmp_path / "a.tfrecord", (example(image=picture(n), id=n, name=f"n{n}") for n in range(11)))
    steps = [transforms.RandomResizedCrop(128), transforms.ToTensor(), transforms.RandomErasing()]
    features = (dt.Image("image", transforms.Compose(steps)), dt.Int64("id"), dt.Bytes("name"))
    whole, stacked = (
        list(DataLoader(dt.TFRecordDataset(path, features=features, seed=1), 4, num_workers=workers, collate_fn=fn))
        for fn in (None, one_by_one)
    )
    assert [(type(batch), batch[2]) for batch in whole] == [(type(batch), batch[2]) for batch in stacked]
    torch.testing.assert_close([batch[:2] for batch in whole], [batch[:2] for batch in stacked], rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_ragged_batches(path, workers):
    data = dt.TFRecordDataset(path, features={"boxes": dt.Int64("boxes", (None,)), "name": dt.Bytes("name")})
    batch = list(DataLoader(data, 3, num_workers=workers))[1]
    assert batch["boxes"].to_padded().tolist() == [[3, 0, 0], [4, 4, 0], [5, 5, 5]]
    assert batch["name"] == [b"n3", b"n4", b"n5"]
    assert batch["boxes"].values.add_(1)[0] == 4


class Negated(dt.TFRecordDataset):
    def __getitem__(self, index):
        return {"id": -super().__getitem__(index)["id"]}


@pytest.mark.parametrize("make", [DataLoader, dt.DataLoader])
def test_a_subclass_makes_the_samples(path, make):
    shares = [Negated(path, features={"id": dt.Int64("id")}, shuffle=True, rank=n, world_size=2) for n in range(2)]
    assert sorted(flat(flat(ids(make(data, 4, num_workers=1)) for data in shares))) == list(range(-24, 1))


@pytest.mark.parametrize(("workers", "collate_fn"), [(0, None), (0, one_by_one), (2, None)])
def test_stateful_loader_resumes(path, workers, collate_fn):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make(batch_size=4):
        data = numbered(path, shuffle=True, rank=0, world_size=2)
        return stateful.StatefulDataLoader(data, batch_size, num_workers=workers, collate_fn=collate_fn)

    expected = our_epochs(make().dataset, 3, batch_size=4)
    for taken in (4, 3, 1):
        loader, resumed = make(), make()
        assert ids(loader) == expected[0]
        before = ids(islice(loader, taken))
        resumed.load_state_dict(loader.state_dict())
        assert [before + ids(resumed), ids(resumed)] == expected[1:]
    changed = make(batch_size=5)
    changed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="another batch_size"):
        ids(changed)


@pytest.mark.s3
@pytest.mark.parametrize("workers", [0, 2])
def test_s3(path, bucket, workers):
    uri = bucket.put("data.tfrecord", path.read_bytes())
    ranks = [DataLoader(numbered(uri, shuffle=True, rank=n, world_size=2), 4, num_workers=workers) for n in range(2)]
    epochs = [[ids(loader) for loader in ranks] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for shares in epochs:
        assert list(map(len, shares)) == [4, 4]
        assert sorted(flat(flat(shares))) == list(range(25))
