"""preview and bench."""

import PIL.Image
import pytest
import torch

from dali_torch.batch.deferred import Target
from dali_torch.cli.bench import advice_for, slowest_stage
from dali_torch.config import build_loader, load_config
from tests.records import example, write_records

CONFIG = """
data:
  train:
    source: {type: folder, root: '%s'}
    transforms:
      - RandomResizedCrop: {size: 16}
      - ToImage
      - ToDtype: {dtype: float32, scale: true}
      - Normalize: {mean: [0.5, 0.4, 0.3], std: [0.2, 0.2, 0.2]}
    loader: {batch_size: 4, num_workers: 0}
"""
COLOURS = {"0 blue": (10, 20, 200), "1 red": (220, 30, 40)}


@pytest.fixture
def config(tmp_path):
    for label, colour in COLOURS.items():
        (folder := tmp_path / "colours" / label[2:]).mkdir(parents=True)
        for number in range(4):
            PIL.Image.new("RGB", (30 + number, 20), colour).save(folder / f"{number}.png")
    (tmp_path / "config.yaml").write_text(CONFIG % (tmp_path / "colours"))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("overrides", [[], ["data.train.transforms=[]"]])
def test_preview_shows_each_sample_in_its_own_colours_over_its_label(overrides, config, tmp_path, cli):
    facts = cli("preview", config, *overrides, "--count", 4, "--out", tmp_path / "grid.png", "--json")
    assert len({sample["id"] for sample in facts["samples"]}) == 4
    with PIL.Image.open(tmp_path / "grid.png") as grid:
        width, height = grid.width // 2, grid.height // 2
        for number, sample in enumerate(facts["samples"]):
            left, top = number % 2 * width, number // 2 * height
            assert grid.getpixel((left + width // 2, top + height // 2)) == COLOURS[sample["label"]]
            assert (
                grid.crop((left, top + height - 16, left + width, top + height - 4)).convert("L").getextrema()[0] < 99
            )


def test_mistakes_in_a_config_are_explained(config, tmp_path, cli):
    assert "'batchsize'" in cli("bench", config, "data.train.loader.batchsize=1", code=2)
    assert "'val'" in cli("preview", config, "--data", "val", code=2)
    assert ".png" in cli("preview", config, "--out", tmp_path / "grid", code=2)
    assert "no batch" in cli("bench", config, "data.train.loader={batch_size: 9, drop_last: true}", code=2)
    assert "Normalize" in cli("bench", config, "data.train.transforms=[{Normalize: {mean: [0], std: [1]}}]", code=2)
    records = write_records(tmp_path / "a", [example(x=1)])
    config.write_text(f"data: {{train: {{source: {{type: tfrecord, path: '{records}'}}}}}}")
    assert "no pictures" in cli("preview", config, "--out", tmp_path / "grid.png", code=2)


def test_bench_counts_what_follows_the_first_batch(config, cli):
    facts = cli("bench", config, "--seconds", 0, "--json")
    assert (facts["samples"], facts["epochs"]) == (4, 0.5)
    assert facts["samples_per_second"] == pytest.approx(4 / facts["seconds"])
    assert facts["slowest"] in facts["stage_seconds"]
    assert "samples a second" in cli("bench", config, "data.train.loader.batch_size=8", "--seconds", 0)


@pytest.mark.parametrize(
    ("seconds", "remote", "expected"),
    [
        ({"wait": 9, "deliver": 1, "read": 2, "decode": 16}, True, "decode"),
        ({"wait": 1, "deliver": 9, "read": 2, "decode": 16}, False, "deliver"),
        ({"wait": 9, "deliver": 1, "read": 1, "decode": 2}, True, "fetch"),
        ({"wait": 9, "deliver": 1, "read": 8, "decode": 1}, False, "read"),
    ],
)
def test_slowest_stage(seconds, remote, expected):
    assert slowest_stage(seconds, remote) == expected


@pytest.mark.parametrize(
    ("device", "decode", "slowest", "said"),
    [
        ("cpu", "auto", "decode", ["loader.device"]),
        ("meta", "host", "decode", ["off the GPU"]),
        ("meta", "host", "deliver", []),
        ("meta", "device", "decode", []),
        ("meta", "device", "deliver", ["decode=host"]),
    ],
)
def test_advice_follows_where_pictures_are_decoded(config, monkeypatch, device, decode, slowest, said):
    monkeypatch.setattr(Target, "decodes", property(lambda target: decode == target.decode == "device"))
    plan = repr(build_loader(load_config(config), "train", device=device, decode=decode))
    advice = " ".join(advice_for(slowest, plan, torch.device(device), remote=False))
    assert [words for words in ("loader.device", "off the GPU", "decode=host") if words in advice] == said
