import errno
import fcntl
import itertools
import multiprocessing
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torchvision

from dali_torch.cache.root import cache_root
from dali_torch.errors import DataError
from dali_torch.sources.cifar import files as cifar_files
from dali_torch.sources.cifar.files import fetch_cifar, load_cifar
from tests import cifar
from tests.cifar import Server, random_split, trust, write_archive

# torchvision unpickles with NumPy's own constructors, some versions of which warn about Python 2's arguments.
pytestmark = pytest.mark.filterwarnings("ignore:.*align should be passed", "ignore:.*fork.*:DeprecationWarning")

FOLDER, ARCHIVE = "cifar-10-batches-py", "cifar-10-python.tar.gz"
TRAIN, TEST = random_split("CIFAR10", 50, seed=1), random_split("CIFAR10", 20, seed=2)
OTHER = random_split("CIFAR10", 10, seed=3)


@pytest.fixture(autouse=True)
def server(isolated, tmp_path_factory, monkeypatch):
    """The mirror of both data sets. It serves a CIFAR-10 look-alike, whose md5s torchvision is given."""
    archive = write_archive(tmp_path_factory.mktemp("served"), "CIFAR10", TRAIN, TEST)
    trust(monkeypatch.setattr, archive)
    monkeypatch.setattr(cifar_files, "_spare_splits", {})
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("DALI_TORCH_DOWNLOAD_RETRIES", "0")
    with Server(archive.read_bytes()) as server:
        monkeypatch.setenv("CIFAR10_MIRROR", server.url)
        monkeypatch.setenv("CIFAR100_MIRROR", server.url)
        yield server


@pytest.fixture
def make_read_only(monkeypatch):
    folders = []

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    def make(folder):
        folders.append(folder)
        folder.chmod(0o555)
        if os.access(folder, os.W_OK):  # Modes do not bind the superuser.
            monkeypatch.setattr(cifar_files, "save", refuse)
            monkeypatch.setattr(cifar_files.tempfile, "TemporaryFile", refuse)

    yield make
    for folder in folders:
        folder.chmod(0o755)


def load(root, train=True, download=None, verify=True):
    return load_cifar("CIFAR10", root, train, download, verify)


def holds(found, split):
    return np.array_equal(found.data, split[0]) and found.targets == split[1]


def snapshot(folder):
    """Each file's contents, locks aside."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def torchvision_accepts(root):
    return all(holds(torchvision.datasets.CIFAR10(root, train), s) for train, s in ((True, TRAIN), (False, TEST)))


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("form", ["parent", "unpacked", "renamed folder", "archive", "renamed archive", "archive only"])
def test_every_layout_gives_what_torchvision_reads(tmp_path, monkeypatch, server, name, binary, form):
    trust(monkeypatch.setattr, write_archive(tmp_path / "oracle", name, unpack=True))
    root = tmp_path / "ours"
    source = archive = write_archive(root, name, binary=binary, unpack="archive" not in form)
    if "archive" not in form:
        archive.unlink()
        (source,) = root.iterdir()
    if "renamed" in form:
        source = source.rename(root / "renamed")
    monkeypatch.setenv(f"{name}_DATASET_PATH", str(root if form in ("parent", "archive only") else source))
    before = sorted(root.rglob("*"))
    for train in (True, False):
        oracle = getattr(torchvision.datasets, name)(tmp_path / "oracle", train)
        found = load_cifar(name, tmp_path / "unused", train, download=True, verify=True)
        assert holds(found, (oracle.data, oracle.targets)) and found.classes == oracle.classes
        assert found.data.dtype == np.uint8 and found.data.flags.c_contiguous and found.data.flags.writeable
        assert found.source == str(source)
    assert sorted(root.rglob("*")) == before and not (tmp_path / "unused").exists() and not server.requests


@pytest.mark.parametrize(
    ("path", "store", "offline", "download"),
    list(itertools.product([False, True], ["", "0", "1"], ["", "1"], [None, False, True])),
)
def test_missing_data_under_every_setting(tmp_path, monkeypatch, server, path, store, offline, download):
    place = tmp_path / ("path" if path else "root")
    monkeypatch.setenv("CIFAR10_DATASET_PATH", str(place) if path else "")
    monkeypatch.setenv("STORE_CIFAR10", store)
    monkeypatch.setenv("CIFAR10_OFFLINE", offline)
    fetched = not offline and (store == "1" or (not path and download is not False))
    if fetched:
        assert holds(load(tmp_path / "root", True, download), TRAIN)
        assert holds(load(tmp_path / "root", False, download), TEST)
    else:
        with pytest.raises(RuntimeError, match="STORE_CIFAR10=1") as caught:
            load(tmp_path / "root", True, download)
        assert isinstance(caught.value, DataError)
        assert str(place / FOLDER) in str(caught.value) and str(place / ARCHIVE) in str(caught.value)
    assert server.requests == [(f"/{ARCHIVE}", None)] * fetched
    kept = fetched and store != "0"
    assert list(tmp_path.iterdir()) == [place] * kept and not list(cache_root().iterdir())
    assert not kept or torchvision_accepts(place)


def test_without_a_root_the_cache_is_used_and_repairs_itself(server):
    folder = Path(load(None).source)
    assert cache_root() in folder.parents
    (folder / "data_batch_2").write_bytes(b"")
    assert holds(load(None), TRAIN) and torchvision_accepts(folder.parent) and len(server.requests) == 1


@pytest.mark.parametrize("leaf", [FOLDER, ARCHIVE, "mine.tgz"])
def test_a_missing_unpacked_folder_or_archive_is_filled_where_it_is_named(tmp_path, server, leaf):
    assert holds(load(tmp_path / leaf), TRAIN) and holds(load(tmp_path / leaf, train=False), TEST)
    assert {Path(path).parts[0] for path in snapshot(tmp_path)} == {leaf} and len(server.requests) == 1


@pytest.mark.parametrize("download", [None, False, True])
def test_an_archive_is_unpacked_only_when_asked(tmp_path, server, download):
    write_archive(tmp_path, "CIFAR10", TRAIN, TEST)
    assert holds(load(tmp_path, download=download), TRAIN) and not server.requests
    assert torchvision_accepts(tmp_path) if download else os.listdir(tmp_path) == [ARCHIVE]


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("contents", ["nothing", "archive", "unpacked"])
def test_offline_opens_no_socket(tmp_path, monkeypatch, make_read_only, contents, read_only):
    if contents != "nothing":
        write_archive(tmp_path, "CIFAR10", TRAIN, TEST, unpack=contents == "unpacked")
    if read_only:
        make_read_only(tmp_path)
    before = snapshot(tmp_path)
    monkeypatch.setenv("CIFAR10_OFFLINE", "1")
    monkeypatch.setenv("STORE_CIFAR10", "1")
    with monkeypatch.context() as patch:
        for opener in ("socket", "getaddrinfo"):
            patch.setattr(socket, opener, lambda *arguments, **options: pytest.fail("the network was used"))
        if contents == "nothing":
            for call in (lambda: load(tmp_path, download=True), lambda: fetch_cifar("CIFAR10", tmp_path)):
                with pytest.raises(DataError, match=str(tmp_path)):
                    call()
        else:
            assert holds(load(tmp_path, download=True), TRAIN)
    assert not read_only or snapshot(tmp_path) == before


def test_a_read_only_folder_fails_before_the_download(tmp_path, server, make_read_only):
    make_read_only(tmp_path)
    with pytest.raises(DataError, match=r"cannot be written.*STORE_CIFAR10=0"):
        load(tmp_path)
    assert not server.requests


@pytest.mark.parametrize("fault", ["read-only", "over quota"])
def test_a_cache_that_cannot_be_written_costs_one_download(server, make_read_only, monkeypatch, fault):
    def over_quota(path, content):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    make_read_only(cache_root()) if fault == "read-only" else monkeypatch.setattr(cifar_files, "save", over_quota)
    with pytest.warns(UserWarning, match="cannot be written.*read in memory"):
        assert holds(load(None), TRAIN) and holds(load(None, train=False), TEST)
    assert len(server.requests) == 1
    monkeypatch.setenv("STORE_CIFAR10", "1")
    with pytest.raises(DataError, match="cannot be written"):
        load(None)


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert holds(load(tmp_path), TRAIN) and torchvision_accepts(tmp_path)


@pytest.mark.parametrize("damaged", [f"{FOLDER}/data_batch_3", f"{FOLDER}/batches.meta", ARCHIVE])
@pytest.mark.parametrize("verify", [True, False])
def test_damaged_files_are_replaced_only_when_asked(tmp_path, server, damaged, verify):
    archive = write_archive(tmp_path, "CIFAR10", TRAIN, TEST, unpack=damaged != ARCHIVE)
    if damaged != ARCHIVE:
        archive.unlink()
    os.truncate(tmp_path / damaged, 50)
    for download in (False, None):
        with pytest.raises(RuntimeError, match=f"^{tmp_path / damaged}: "):
            load(tmp_path, download=download, verify=verify)
    assert not server.requests
    assert holds(load(tmp_path, download=True, verify=verify), TRAIN) and torchvision_accepts(tmp_path)


def test_a_sound_archive_stands_in_for_a_damaged_folder(tmp_path):
    write_archive(tmp_path, "CIFAR10", TRAIN, TEST, unpack=True)
    os.truncate(tmp_path / FOLDER / "data_batch_1", 50)
    with pytest.warns(UserWarning, match="data_batch_1: its md5"):
        assert holds(load(tmp_path, download=False), TRAIN)


def test_an_incomplete_folder_is_completed(tmp_path):
    write_archive(tmp_path, "CIFAR10", TRAIN, TEST, unpack=True).unlink()
    (tmp_path / FOLDER / "data_batch_4").unlink()
    assert holds(load(tmp_path, train=False, download=False), TEST)
    assert holds(load(tmp_path), TRAIN) and torchvision_accepts(tmp_path)


@pytest.mark.parametrize("unpack", [False, True])
def test_other_data_needs_verify_off(tmp_path, server, unpack):
    write_archive(tmp_path, "CIFAR10", OTHER, OTHER, unpack=unpack)
    with pytest.raises(DataError, match=r"data_batch_1: its md5 is .*verify=False"):
        load(tmp_path)
    assert holds(load(tmp_path, download=True, verify=False), OTHER) and not server.requests


def test_unverified_data_is_not_overwritten_when_the_other_split_is_fetched(tmp_path):
    write_archive(tmp_path, "CIFAR10", OTHER, OTHER, unpack=True).unlink()
    (tmp_path / FOLDER / "test_batch").unlink()
    assert holds(load(tmp_path, train=False, download=True, verify=False), TEST)
    assert holds(load(tmp_path, verify=False), OTHER)


def test_a_file_that_is_something_else_is_never_replaced(tmp_path, server):
    archive = write_archive(tmp_path, "CIFAR100")
    before = snapshot(tmp_path)
    with pytest.raises(DataError, match="does not hold data_batch_1"):
        load(archive, download=True)
    assert snapshot(tmp_path) == before and not server.requests


@pytest.mark.parametrize("fault", [503, "cut", "corrupt", "stall"])
def test_a_failed_download_keeps_nothing_and_names_the_mirror_setting(tmp_path, monkeypatch, server, fault):
    monkeypatch.setenv("DALI_TORCH_DOWNLOAD_TIMEOUT", "0.2")
    server.faults.append(fault)
    with pytest.raises(DataError, match=f"^{server.url}/{ARCHIVE}: .*CIFAR10_MIRROR"):
        load(tmp_path)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("extra", "message"), [({"../escaped": b"x"}, "outside"), ({f"{FOLDER}/test_batch": b"x"}, "not a pickle")]
)
def test_a_bad_unverified_download_keeps_nothing(tmp_path, server, extra, message):
    server.content = cifar.pack(cifar.cifar_files("CIFAR10") | extra)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "root", verify=False)
    assert not snapshot(tmp_path)


def test_fetch_fills_the_folder_it_is_given(tmp_path, monkeypatch, server):
    archive = write_archive(tmp_path / "served", "CIFAR100")
    trust(monkeypatch.setattr, archive)
    server.content = archive.read_bytes()
    monkeypatch.setenv("CIFAR100_DATASET_PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("STORE_CIFAR100", "0")
    for _ in range(2):
        assert fetch_cifar("CIFAR100", tmp_path / "root") == tmp_path / "root"
    assert len(torchvision.datasets.CIFAR100(tmp_path / "root")) == 50
    assert server.requests == [("/cifar-100-python.tar.gz", None)]


@pytest.fixture
def start():
    """Starts a process that loads the training split from a root, and exits with 0 if it is right."""
    processes = []

    def run(root, barrier):
        if barrier:
            barrier.wait()
        assert holds(load(root), TRAIN)

    def start(root, barrier=None):
        processes.append(multiprocessing.get_context("fork").Process(target=run, args=(root, barrier)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize("folders", [1, 4])
def test_processes_download_once_a_folder_and_show_only_whole_files(tmp_path, monkeypatch, server, start, folders):
    monkeypatch.setenv("LOCAL_RANK", "0")
    whole = {Path(path).name: content for path, content in cifar.cifar_files("CIFAR10", TRAIN, TEST).items()}
    whole[ARCHIVE] = server.content
    server.faults.append("stall")
    roots = [tmp_path / str(number % folders) for number in range(4)]
    barrier = multiprocessing.get_context("fork").Barrier(4)
    processes = [start(root, barrier) for root in roots]
    assert server.stalled.wait(60)
    while any(process.is_alive() for process in processes):
        for path in tmp_path.rglob("[!.]*"):
            assert path.is_dir() or path.read_bytes() == whole[path.name]
        server.release.set()
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(server.requests) == folders and all(map(torchvision_accepts, roots))


def test_a_process_killed_in_mid_download_leaves_no_file_and_no_lock(tmp_path, server, start):
    server.faults.append("stall")
    victim = start(tmp_path)
    assert server.stalled.wait(60)
    assert not snapshot(tmp_path)
    successor = start(tmp_path)
    victim.kill()
    successor.join(60)
    assert successor.exitcode == 0 and len(server.requests) == 2 and torchvision_accepts(tmp_path)
    shutil.rmtree(tmp_path / FOLDER)
    assert snapshot(tmp_path) == {ARCHIVE: server.content}
