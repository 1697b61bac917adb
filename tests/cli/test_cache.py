"""cache and fetch."""

import gzip

import pytest
import torchvision

import dali_torch as dt
from dali_torch.cache.blocks import BlockCache
from dali_torch.cache.root import cache_root
from dali_torch.storage.paths import Finder
from tests import cifar
from tests.cli.conftest import picture
from tests.records import example, frame


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    archives = [cifar.write_archive(tmp_path / "served", name) for name in ("CIFAR10", "CIFAR100")]
    with cifar.Server(archives[0].read_bytes()) as ten, cifar.Server(archives[1].read_bytes()) as hundred:
        for archive in archives:
            cifar.trust(monkeypatch.setattr, archive)
        monkeypatch.setenv("CIFAR10_MIRROR", ten.url)
        monkeypatch.setenv("CIFAR100_MIRROR", hundred.url)
        yield


def test_fetch_fills_a_folder_that_torchvision_reads(mirrors, tmp_path, cli):
    cli("fetch", "cifar100", tmp_path / "offline")
    assert len(torchvision.datasets.CIFAR100(tmp_path / "offline", train=False)) == 20
    cli("fetch", "cifar10")
    assert len(dt.CIFAR10(download=False)) == 50


def test_fetch_obeys_offline(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("CIFAR10_OFFLINE", "1")
    assert "CIFAR10_OFFLINE" in cli("fetch", "cifar10", tmp_path, code=1)


def test_clear_removes_all_that_we_wrote_and_nothing_else(mirrors, tmp_path, cli):
    root = cache_root()
    (tmp_path / "a").write_bytes(gzip.compress(frame(example(photo=picture(0)))))
    cli("index", tmp_path / "a", "--seek")
    cli("fetch", "cifar10")
    cli("fetch", "cifar100")
    BlockCache(root, 10**6).read_into(Finder().get(tmp_path / "a"), 0, memoryview(bytearray(9)))
    (root / "inflated" / f".{'0' * 32}.part").write_bytes(b"killed")
    ours = files_in(root)
    theirs = {root / "notes.txt", root / "indexes" / "train.index", root / "cifar" / "mine", root / "seek-v9" / "index"}
    (tmp_path / "linked").mkdir()
    (root / "seek-v9").symlink_to(tmp_path / "linked")
    for path in theirs:
        path.write_text("theirs")

    facts = cli("cache", "--json")
    assert facts["files"] == len(ours)
    assert all(kind["files"] for kind in facts["kinds"].values())
    assert cli("cache", "partial", "--clear", "--json")["bytes"] == len(b"killed")
    assert cli("cache", "--cache-dir", root, "--clear", "--json")["files"] == 2
    assert f"Deleted {len(ours) - 3} files" in cli("cache", "--clear")
    assert not any(path.exists() for path in ours)
    assert all(path.exists() for path in theirs)


def test_cache_explains_an_unknown_kind_and_accepts_no_folder(tmp_path, cli, monkeypatch):
    assert "--clear" in cli("cache", "clear", code=2)
    monkeypatch.setenv("DALI_TORCH_CACHE", str(tmp_path / "absent"))
    assert cli("cache", "--clear", "--json")["files"] == 0
