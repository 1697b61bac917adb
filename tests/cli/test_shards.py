"""The commands and configs on tar shards, Parquet and the stores other than S3."""

import gzip
import subprocess
import sys

import pytest

import dali_torch as dt
from dali_torch.config import build_loader, load_config
from tests.shards.data import opened, tar_bytes, write, write_parquet
from tests.sources import flip_bit, jpeg, labels
from tests.tfds.recorded import PETS, ROBOT

KINDS = {"tar": ("webdataset", "jpg", "cls"), "parquet": ("parquet", "image", "label")}
TEXTS = {"tar": "txt", "parquet": "image.path"}


@pytest.fixture(params=KINDS)
def kind(request):
    pytest.importorskip("pyarrow")
    return request.param


def problems(facts):
    return [(each["file"].rpartition("/")[2], each["record"]) for each in facts["problems"]]


def test_inspect_prints_features_that_work(cli, kind, cloud):
    write(kind, cloud.folder, 12)
    facts = cli("inspect", cloud.uri("gs"), "--json")
    assert (facts["files"], facts["records"]) == (2, 12) and facts["code"] in cli("inspect", cloud.folder)
    script = {"dt": dt}
    exec(facts["code"], script)
    (batch,) = dt.DataLoader(getattr(dt, facts["dataset"])(cloud.folder, script["features"]), 12, num_workers=0)
    assert batch[KINDS[kind][2]].tolist() == list(range(12))
    assert batch["jpg" if kind == "tar" else "image.bytes"].shape == (12, 3, 40, 48)


def test_the_format_is_told_by_content_and_a_hubs_folder_by_its_splits(cli, tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "set" / "data").mkdir(parents=True)
    (tmp_path / "shard").write_bytes(gzip.compress(tar_bytes({"0.txt": b"a"})))
    for name, count in (("table", 1), ("set/data/train-0.parquet", 3), ("set/data/test-0.parquet", 2)):
        write_parquet(tmp_path / name, range(count))
    found = [cli("inspect", tmp_path / name, "--json")["dataset"] for name in ("shard", "table")]
    assert found == ["WebDataset", "ParquetDataset"]
    assert cli("verify", tmp_path / "set", "--split", "test", "--json")["pictures"] == 2
    assert "choose one of its splits with --split" in cli("inspect", tmp_path / "set", code=2)
    assert "needs no other" in cli("index", tmp_path / "table", code=2)


def test_a_file_that_is_named_on_its_own_is_never_passed_over(cli, tmp_path):
    for name in ("a.tar", "shard"):
        (tmp_path / name).write_bytes(tar_bytes({"0.txt": b"a"}))
    (tmp_path / "b.parquet").write_bytes(b"PAR1")
    assert cli("verify", tmp_path, "--json")["files"] == 1
    facts = cli("verify", *sorted(tmp_path.iterdir()), "--json", code=1)
    assert (facts["records"], problems(facts)) == (2, [("b.parquet", None)])


def test_a_web_server_that_answers_every_name_with_a_page(cli, cloud, tmp_path):
    pattern, cloud.page = write("tar", cloud.folder, 12), tmp_path / "page"
    cloud.page.write_text("<!DOCTYPE html><title>Sign in</title>")
    assert cli("inspect", cloud.uri("http", pattern), "--json")["records"] == 12


def test_verify_lists_every_problem(cli, kind, tmp_path):
    write(kind, tmp_path, 20, bad=[2, 9, 10])
    (tmp_path / f"part-2.{kind}").write_bytes((tmp_path / f"part-1.{kind}").read_bytes()[:3000])
    facts = cli("verify", tmp_path, "--json", code=1)
    assert problems(facts)[:3] == [(f"part-0.{kind}", 2), (f"part-1.{kind}", 2), (f"part-1.{kind}", 3)]
    assert "cut short" in facts["problems"][3]["cause"] and (facts["records"], facts["pictures"]) == (20, 17)


def test_verify_finds_a_sample_without_its_picture_and_a_damaged_header(cli, tmp_path):
    members = {f"{n}.{end}": jpeg(n) for n in range(6) for end in ("jpg", "bin") if (n, end) != (1, "jpg")}
    (path := tmp_path / "a.tar").write_bytes(tar_bytes(members))
    cli("index", path)
    flip_bit(path, path.read_bytes().index(b"3.bin"))
    assert problems(cli("verify", path, "--json", code=1)) == [("a.tar", 1), ("a.tar", 3)]


def test_index_writes_what_a_remote_dataset_starts_from(cli, cloud, tmp_path):
    pattern = write("tar", cloud.folder, 40)
    assert "can only be read" in cli("index", cloud.uri("http", pattern), code=2)
    assert cli("index", cloud.uri("http", pattern), "--out", cloud.folder, "--json")["records"] == 40
    before = cloud.sent
    dataset = opened(cloud.uri("http", f"{pattern}?download=true"))
    assert cloud.sent - before < 4000 and labels(dt.DataLoader(dataset, 8, num_workers=0)) == list(range(40))
    assert cli("index", cloud.folder, "--seek", "--json")["problems"] == []


def test_indexing_tars_does_not_import_torch(tmp_path):
    write("tar", tmp_path, 9)
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); "
    script += "from dali_torch.cli.main import main; main()"
    assert subprocess.check_output([sys.executable, "-c", script, "index", tmp_path]).split()[-1] == b"False"


def test_configs_preview_and_bench(cli, kind, cloud, tmp_path):
    source, picture, label = KINDS[kind]
    config = tmp_path / "job.yaml"
    config.write_text(f"""
data:
  train:
    source:
      type: {source}
      path: "{cloud.uri("hf", write(kind, cloud.folder, 12))}"
      features:
        - {{type: Image, key: {picture}}}
        - {{type: Int64, key: {label}}}
        - {{type: Text, key: {TEXTS[kind]}}}
    transforms: [{{CenterCrop: {{size: 16}}}}]
    loader: {{batch_size: 4, num_workers: 0}}
""")
    batches = list(build_loader(load_config(config), "train"))
    assert labels(batches) == list(range(12)) and batches[0][0].shape == (4, 3, 16, 16)
    shown = cli("preview", config, "--out", tmp_path / "a.png", "--count", 3, "--json")["samples"]
    assert all(each["label"].startswith(f"{each['id']} ") for each in shown) and len(shown) == 3
    assert cli("bench", config, "--seconds", 0.1, "--json")["samples"] > 0


@pytest.mark.parametrize(
    ("source", "folder", "extra"), [("tfds", PETS, "keys: [image]"), ("rlds", ROBOT, "keys: [observation/image]")]
)
def test_configs_of_tfds_folders(cli, tmp_path, source, folder, extra):
    section = (
        f"source: {{type: {source}, path: {folder}, split: train, {extra}}}, transforms: [{{CenterCrop: {{size: 8}}}}]"
    )
    (config := tmp_path / "job.yaml").write_text(f"data: {{train: {{{section}}}}}")
    batch = next(iter(build_loader(load_config(config), "train", batch_size=2, num_workers=0)))
    assert batch.get("observation", batch)["image"].shape[-3:] == (3, 8, 8)
    assert "dt.TFDS" in cli("inspect", folder, "--split", "train")
    assert len(cli("preview", config, "--out", tmp_path / "a.png", "--count", 2, "--json")["samples"]) == 2
