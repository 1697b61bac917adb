import pytest

from dali_torch.errors import DataError
from dali_torch.sources.tfrecord.pairing import find_data, index_finder
from dali_torch.storage.paths import Finder


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """Make empty files, and give the (data, index) pairs among them as relative paths."""
    monkeypatch.chdir(tmp_path)

    def pairs(names, path, index_path=None):
        for name in names.split():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        finder = Finder()
        files = find_data(finder, path)
        indexes = map(index_finder(finder, files, index_path), range(len(files)))
        return [
            tuple(f and f.uri.removeprefix(f"{tmp_path}/") for f in pair) for pair in zip(files, indexes, strict=True)
        ]

    return pairs


@pytest.mark.parametrize("path", ["d", "d/*"])
def test_side_files_are_skipped_and_doubtful_ones_are_not(pairs, path):
    names = "d/a d/b.bin d/readme-00001 d/c.part d/README d/README.md d/_SUCCESS d/features.json d/x.idx d/MD5SUMS"
    assert [data for data, _ in pairs(names, path)] == ["d/a", "d/b.bin", "d/c.part", "d/readme-00001"]


def test_a_file_that_is_named_is_never_skipped(pairs):
    assert pairs("a.txt", "a.txt") == [("a.txt", None)]


def test_indexes_beside_the_data(pairs):
    found = pairs("a a.idx b.tfrecord b.tfindex c.tfrecord-00000-of-00001 c.idx", "*")
    assert found == [("a", "a.idx"), ("b.tfrecord", "b.tfindex"), ("c.tfrecord-00000-of-00001", None)]


@pytest.mark.parametrize("index_path", ["i", "i/*.idx", "i/{name}.idx", ["i/b.tfrecord.idx", "i/a.idx"]])
def test_every_form_of_index_path(pairs, index_path):
    names = "d/a.tfrecord d/b.tfrecord i/a.idx i/b.tfrecord.idx i/0-spare.idx i/README"
    found = pairs(names, ["d/b.tfrecord", "d/a.tfrecord"], index_path)
    assert found == [("d/b.tfrecord", "i/b.tfrecord.idx"), ("d/a.tfrecord", "i/a.idx")]


def test_indexes_in_the_datas_folder_or_with_the_datas_names(pairs):
    assert pairs("d/a d/a.index", "d", "d") == [("d/a", "d/a.index")]
    assert pairs("i/a i/b", "d", "i") == [("d/a", "i/a")]


def test_order_decides_where_names_cannot(pairs):
    assert pairs("d/a d/b i/0.idx i/1.idx", "d", "i") == [("d/a", "i/0.idx"), ("d/b", "i/1.idx")]
    assert pairs("p/x q/x p/x.idx q/x.idx", "*/x", "*/x.idx") == [("p/x", "p/x.idx"), ("q/x", "q/x.idx")]
    assert pairs("", "d/b", "i/0.idx") == [("d/b", "i/0.idx")]


@pytest.mark.parametrize(
    "index_path, message",
    [
        ("i", "d/b: .* no index for it"),
        ("i/{name}.idx", "d/b: its index .*i/b.idx"),
        (["i/a.idx"], "2 data files.* 1 indexes"),
    ],
)
def test_a_missing_index(pairs, index_path, message):
    with pytest.raises(DataError, match=message):
        pairs("d/a d/b i/a.idx i/c.idx", "d", index_path)
