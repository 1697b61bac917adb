"""ImageFolder and ImageList in other people's code, and on S3."""

import copy
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from torch.utils import data as td
from torchvision import transforms as T

import dali_torch as dt
from tests.sources import assert_same, jpeg, labels

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
CROP = T.Compose([T.CenterCrop(16), T.ToTensor()])
NAMES = ["b/2.jpg", "b/10.JPEG", "a/deep/x.jpg", "a/deep-er/x.jpg", "a/y.jpg", "a [1]/z.jpg", "9/z.jpg", "9/z.txt"]


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(NAMES):
        (tmp_path / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pictures" / name).write_bytes(jpeg(number))
    return tmp_path / "pictures"


def as_folder(root, **options):
    return dt.ImageFolder(root, CROP, **options)


def as_list(root, **options):
    theirs = torchvision.datasets.ImageFolder(root)
    return dt.ImageList([path for path, _ in theirs.samples], theirs.targets, CROP, **options)


def adopted(root, **options):
    return dt.from_dataset(torchvision.datasets.ImageFolder(root, CROP), **options)


USES = {
    "shuffle": lambda data: td.DataLoader(data, 3, True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda data: td.DataLoader(data, 3, num_workers=2),
    "sampler": lambda data: td.DataLoader(data, 2, sampler=td.DistributedSampler(data, 2, 1)),
    "concatenation": lambda data: td.DataLoader(data + data, 4),
    "subset": lambda data: td.DataLoader(td.Subset(data, [5, 1, -1]), 2),
    "collate_fn": lambda data: td.DataLoader(data, 3, collate_fn=list),
    "unbatched": lambda data: td.DataLoader(data, None),
    "iteration": list,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", [as_folder, as_list, adopted])
def test_they_work_where_torchvisions_folder_does(root, make, use, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    ours, theirs = (USES[use](data) for data in (make(root), torchvision.datasets.ImageFolder(root, CROP)))
    assert len(ours) == len(theirs)
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.parametrize("make", [as_folder, as_list, adopted])
@pytest.mark.parametrize("clone", [lambda data: data, copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_with_shuffle_they_shard_themselves_in_torchs_loader(root, make, clone):
    ranks = [clone(make(root, shuffle=True, rank=rank, world_size=2)) for rank in range(2)]
    assert all(isinstance(data, td.IterableDataset) and isinstance(data, type(make(root))) for data in ranks)
    drawn = [label for data in ranks for label in labels(td.DataLoader(data, 2, num_workers=1))]
    assert sorted(drawn) == torchvision.datasets.ImageFolder(root).targets


def test_indexing_draws_what_torchvision_draws(root):
    augment, results = T.Compose([T.RandomResizedCrop(12), T.ColorJitter(0.5), T.ToTensor()]), []
    for module in (dt, torchvision.datasets):
        torch.manual_seed(0)
        data = module.ImageFolder(root, augment)
        results.append([data[1], data[1], torch.rand(1)])
    assert_same(*results)


@pytest.mark.parametrize("loader", [td.DataLoader, dt.DataLoader])
def test_a_collate_fn_gets_pil_images(root, loader):
    (batch,) = loader(dt.ImageFolder(root, T.CenterCrop(8)), 7, collate_fn=list)
    expected = list(torchvision.datasets.ImageFolder(root, T.CenterCrop(8)))
    assert [(image.tobytes(), label) for image, label in batch] == [(each.tobytes(), n) for each, n in expected]
    assert isinstance(batch[0][0], PIL.Image.Image)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "targets",
    [[3, 1], [0.5, 1.5], np.eye(2, dtype=np.float32), torch.eye(2), np.array([True, False]), [{"n": 1}, {"n": 2}]],
    ids=repr,
)
def test_targets_are_collated_as_by_torch(root, targets, workers):
    data = dt.ImageList(["a/y.jpg\r\n", "9/z.jpg"], targets, CROP, root=root)
    ((images, batch),) = dt.DataLoader(data, 2, num_workers=workers)
    assert_same(batch, td.default_collate(list(targets)))
    torch.testing.assert_close(images[0], CROP(PIL.Image.open(root / "a/y.jpg")))


def test_a_glob_or_flat_folder_gives_paths_as_targets(root):
    for paths, names in ((root / "9", ["9/z.jpg"]), (f"{root}/b/*", ["b/10.JPEG", "b/2.jpg"])):
        ((_, found),) = dt.DataLoader(dt.ImageList(paths, transform=CROP), 4)
        assert found == [str(root / name) for name in names]


def test_targets_changed_in_place_reach_the_next_pass(root):
    data = dt.ImageList(f"{root}/b/*", targets := np.zeros((2, 3)), CROP)
    with dt.DataLoader(data, 2, num_workers=1) as loader:
        assert next(iter(loader))[1].sum() == 0
        targets += 1
        assert next(iter(loader))[1].sum() == 6


def test_mistakes_in_a_list_are_named(root):
    with pytest.raises(ValueError, match="2 paths but 1 targets"):
        dt.ImageList(["a", "b"], [0])
    with pytest.raises(ValueError, match="Row 1 of paths is nan"):
        dt.ImageList(["a", float("nan")])
    with pytest.raises(TypeError, match="by position"):
        dt.ImageList(["a"], {"a": 0})
    with pytest.raises(dt.DataError, match=r"absent\.jpg: it cannot be read"):
        list(dt.DataLoader(dt.ImageList(["absent.jpg"], root=root)))


@pytest.mark.s3
@pytest.mark.parametrize("workers", [0, 2])
def test_a_remote_folder_is_as_its_local_copy(root, bucket, workers):
    for name in NAMES:
        uri = bucket.put(f"set/{name}", (root / name).read_bytes()).removesuffix(name)
    local, remote = as_folder(root), as_folder(uri)
    listed = dt.ImageList([path.removeprefix(f"{root}/") for path, _ in local.samples], local.targets, CROP, root=uri)
    assert (remote.classes, remote.targets, remote.fingerprint()) == (local.classes, local.targets, local.fingerprint())
    for data in (remote, listed):
        assert_same(*(list(dt.DataLoader(each, 3, num_workers=workers)) for each in (data, local)))
        assert_same(*(list(td.DataLoader(each, 3, num_workers=workers)) for each in (data, local)))
        assert_same(data[2], local[2])
        ranks = [dt.DataLoader(data, 2, True, num_workers=workers, rank=rank, world_size=2) for rank in range(2)]
        assert sorted(n for loader in ranks for _, info in loader.with_info() for n in info.ids.tolist()) == [*range(7)]
    with pytest.raises(dt.DataError, match=r"absent\.jpg: it is missing"):
        list(dt.DataLoader(dt.ImageList(["9/z.jpg", "absent.jpg"], root=uri), num_workers=workers))
    bucket.put("set/9/z.jpg", jpeg(99))
    with pytest.raises(dt.DataError, match="replaced"):
        list(dt.DataLoader(remote, num_workers=workers))
