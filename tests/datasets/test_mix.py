from collections import Counter

import pytest
import torch
from torch.utils.data import Subset
from torchvision import transforms as T

import dali_torch as dt
from tests.records import example, write_records
from tests.sources import AUGMENT, assert_same, cifar, image_folder, labels, numbers, picture_files, pictures


def test_without_weights_it_concatenates(tmp_path):
    mix = numbers(tmp_path, 5) + numbers(tmp_path, 0, 50) + numbers(tmp_path, 3, 100)
    expected = [0, 1, 2, 3, 4, 100, 101, 102]
    assert labels(dt.DataLoader(mix, 3)) == [mix[index] for index in range(len(mix))] == expected
    assert sorted(labels(dt.DataLoader(mix, 3, True))) == expected


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("weights", "world"), [([1, 1], 2), ([3, 1], 4)])
def test_every_rank_sees_every_source_by_weight(tmp_path, shuffle, weights, world):
    mix = dt.Mix([numbers(tmp_path, 900), numbers(tmp_path, 30, 1000)], weights, 800)
    ranks = [torch.tensor(labels(dt.DataLoader(mix, 16, shuffle, rank=r, world_size=world))) for r in range(world)]
    share = weights[1] / sum(weights)
    assert (torch.cat(ranks) >= 1000).sum() == 800 * share
    assert all(abs((rank >= 1000).float().mean() - share) < 0.1 for rank in ranks)


@pytest.mark.parametrize("shuffle", [False, True])
def test_over_epochs_a_sources_samples_come_equally_often(tmp_path, shuffle):
    loader = dt.DataLoader(dt.Mix([numbers(tmp_path, 30), numbers(tmp_path, 6, 100)], [1, 1], 20), 8, shuffle)
    counts = Counter(label for _ in range(3) for label in labels(loader))
    assert counts == dict.fromkeys(range(30), 1) | dict.fromkeys(range(100, 106), 5)


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_of_different_kinds_of_source_stay_with_their_labels(tmp_path, workers):
    fixed = T.Compose([T.CenterCrop(16), T.PILToTensor()])
    parts = [cifar(tmp_path, 9, fixed), image_folder(tmp_path, 8, fixed), pictures(tmp_path, 10, transform=fixed)]
    expected = [part[index] for part in parts for index in range(len(part))]
    for (images, targets), info in dt.DataLoader(dt.Mix(parts), 20, True, num_workers=workers).with_info():
        assert targets.tolist() == [expected[sample][1] for sample in info.ids]
        assert images.equal(torch.stack([expected[sample][0] for sample in info.ids]))
    on_device = dt.DataLoader(dt.Mix(parts), 20, True, num_workers=workers, device="meta")
    assert [tuple(images.shape) for images, _ in on_device] == [(20, 3, 16, 16), (7, 3, 16, 16)]


@pytest.mark.parametrize("layout", [None, torch.channels_last])
@pytest.mark.parametrize("alike", [True, False], ids=["joined as bytes", "joined as pixels"])
def test_a_nested_mix_gives_what_one_dataset_of_its_files_gives(tmp_path, layout, alike):
    def features(crop):
        return dt.Image("image", AUGMENT), dt.Image("image", crop), dt.Int64("id")

    crop = T.CenterCrop((8, 12))
    same_pixels = crop if alike else T.Compose([T.CenterCrop((10, 14)), crop])
    files = [picture_files(tmp_path, 8, first) for first in (0, 8, 16)]
    parts = [
        dt.TFRecordDataset(paths, features=features(each))
        for paths, each in zip(files, [crop, crop, same_pixels], strict=True)
    ]
    whole = dt.TFRecordDataset([path for paths in files for path in paths], features=features(crop))
    options = {"batch_sampler": [[16 + n, n, 8 + n, 1 + n] for n in range(3)], "seed": 0, "memory_format": layout}
    assert_same(*(list(dt.DataLoader(data, **options)) for data in (parts[0] + parts[1] + parts[2], whole)))


def test_samples_that_are_not_stacked_may_differ_between_sources(tmp_path):
    parts = [
        pictures(tmp_path, 8, transform=T.CenterCrop(16)),
        pictures(tmp_path, 8, 100, transform=T.CenterCrop(9)),
        pictures(tmp_path, 8, 200, transform=lambda image: image),
        cifar(tmp_path, 5, T.Compose([T.CenterCrop(16), T.PILToTensor()])),
    ]
    mix, expected = dt.Mix(parts), [sample for part in parts for sample in part]
    assert_same(list(mix), expected)
    ((batch, info),) = dt.DataLoader(mix, len(mix), True, num_workers=0, collate_fn=list).with_info()
    assert_same(batch, [expected[sample] for sample in info.ids])


def test_ragged_rows_and_strings_are_merged(tmp_path):
    features = {"id": dt.Int64("id"), "list": dt.Int64("list", (None,)), "name": dt.Bytes("name")}
    records = [example(id=n, list=[n] * (n % 3) or None, name=str(n)) for n in range(20)]
    parts = [dt.TFRecordDataset(write_records(tmp_path / str(n), records[n::2]), features=features) for n in range(2)]
    for batch in dt.DataLoader(dt.Mix(parts), 7, True):
        ids = batch["id"].tolist()
        assert batch["list"].to_padded(-1, 2).tolist() == [[n] * (n % 3) + [-1] * (2 - n % 3) for n in ids]
        assert batch["name"] == [b"%d" % n for n in ids]


def test_mistakes_are_named(tmp_path):
    first, second = numbers(tmp_path, 4), pictures(tmp_path, 4)
    for weights in ([1], [1, -1], [0, 0], [1, float("nan")], [1, 1e-9]):
        with pytest.raises(ValueError, match="weight"):
            dt.Mix([first, first], weights)
    with pytest.raises(TypeError, match="dali_torch datasets"):
        dt.Mix([first, range(3)])
    with pytest.raises(dt.DataError, match=r"record 0: it gives a sequence of 2, but .* one value"):
        list(dt.DataLoader(dt.Mix([first, second]), 8))


def test_a_source_that_changes_its_size_is_refused(tmp_path):
    part = Subset(numbers(tmp_path, 9), [1, 2, 3])
    loader = dt.DataLoader(dt.Mix([part, numbers(tmp_path, 2, 100)]), 2)
    assert labels(loader) == [1, 2, 3, 100, 101]
    part.indices = [1]
    with pytest.raises(ValueError, match="Make the Mix again"):
        list(loader)
