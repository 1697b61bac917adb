import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dali_torch.errors import DataError
from dali_torch.storage import paths, stores
from dali_torch.storage.paths import Finder
from dali_torch.storage.store import Page, Stamp

ODD = ["a b", "a+b", "a%20b", "a?b", "a#b", "a&b=c", "é", "x@2", "[ab]", "a*"]
SHARDS = [f"train-{number:05d}-of-00003.rec" for number in range(3)]


class Tree:
    def __init__(self, root, put):
        self.root, self._put = root, put

    def add(self, *names):
        for name in names:
            self._put(name, name.encode())

    def find(self, path, **options):
        path = self.root + path if isinstance(path, str) else [self.root + entry for entry in path]
        files = Finder().find(path, **options)
        names = [file.uri.removeprefix(self.root) for file in files]
        assert [file.read().decode() for file in files] == names
        return names


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def tree(request, tmp_path):
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return Tree(bucket.uri(), bucket.put)

    def put(name, data):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)

    return Tree(f"{tmp_path}/", put)


@pytest.fixture
def small_pages(monkeypatch):
    """Listings come in pages of two."""
    from dali_torch.storage.s3 import client as s3_client

    def limit(params, **_):
        params["MaxKeys"] = 2

    def make(make=s3_client.Client, **options):
        client = make(**options)
        client.api.meta.events.register("provide-client-params.s3.ListObjectsV2", limit)
        return client

    monkeypatch.setattr(s3_client, "Client", make)


def test_files_folders_globs_and_lists(tree):
    tree.add("d/b", "d/a", "d/B", "d/.hidden", "d/sub/a", "d2/a", "top")
    assert tree.find("d") == tree.find("d/") == tree.find("d/*") == ["d/B", "d/a", "d/b"]
    assert tree.find("") == ["top"]
    assert tree.find("d/.hidden") == tree.find("d/.h*") == ["d/.hidden"]
    assert tree.find("d/[ab]") == ["d/a", "d/b"]
    assert tree.find("*/a") == ["d/a", "d2/a"]
    assert tree.find("d?/?") == ["d2/a"]
    assert tree.find("*/sub/*") == ["d/sub/a"]
    assert tree.find("**/a") == ["d/a", "d/sub/a", "d2/a"]
    assert tree.find(["top", "d2", "d/[ab]", "top"]) == ["top", "d2/a", "d/a", "d/b", "top"]


def test_odd_names_open_as_themselves(tree):
    tree.add(*ODD, "a", "[v1]/a", "v/a", "set@2/a")
    assert tree.find(ODD) == ODD
    assert [tree.find(name) for name in ODD[:3]] == [[name] for name in ODD[:3]]
    assert tree.find("[v1]") == tree.find("[v1]/a") == tree.find("[v1]/*") == ["[v1]/a"]
    assert tree.find("set@2") == ["set@2/a"]


def test_shard_patterns(tree):
    tree.add(*SHARDS, "val-00000-of-00001", "cut-00001-of-00003")
    assert tree.find("train@3.rec") == SHARDS
    assert tree.find("val@1") == ["val-00000-of-00001"]
    with pytest.raises(FileNotFoundError, match=r"cut@3: .*: cut-00000-of-00003, cut-00002-of-00003\."):
        tree.find("cut@3")
    with pytest.raises(FileNotFoundError, match="and more"):
        tree.find("backup@20240101")


def test_keep_applies_only_to_matches(tree):
    tree.add("a", "a.idx", "b-00000-of-00001.idx")
    options = {"keep": lambda name: not name.endswith(".idx")}
    assert tree.find("", **options) == tree.find("a*", **options) == ["a"]
    assert tree.find(["a.idx", "b@1.idx"], **options) == ["a.idx", "b-00000-of-00001.idx"]
    with pytest.raises(FileNotFoundError, match=r"another kind, such as a\.idx"):
        tree.find("a.*", **options)


def test_nothing_found(tree):
    tree.add("d/sub/a")
    for path in ("e", "d", "d/x*", "e/*/a", "d/sub/a/b", "a@0"):
        with pytest.raises(DataError) as caught:
            tree.find(path)
        assert isinstance(caught.value, FileNotFoundError)
        assert caught.value.file == tree.root + path
    assert [Finder().get(tree.root + name) for name in ("e", "d", "d/", "d/sub/*")] == [None] * 4


def test_home_and_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert [file.uri for file in Finder().find(["~/a", Path("a"), ".", "*"])] == [str(tmp_path / "a")] * 4


def test_links(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "b").symlink_to("a")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    assert [file.name for file in Finder().find(tmp_path / "**")] == ["a", "b"]
    (tmp_path / "c").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"/c: .*link to nothing"):
        Finder().find(tmp_path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ("ftp://127.0.0.1/a", "ftp:// paths are not supported"),
        ("https://me:hunter2@127.0.0.1/a", "cannot hold a password"),
        ("az://me:hunter2@container/a", "no account or credentials"),
        ("a-{0..99999999999}.tar", "more than 1,000,000 names"),
        ("s3://", "no bucket"),
        ("s3://id:hunter2@bucket/a", "cannot hold credentials"),
        ("s3://id:hunter2/x@bucket/a", "cannot hold credentials"),
    ],
)
def test_bad_paths(path, message):
    with pytest.raises(DataError, match=message) as caught:
        Finder().find(path)
    assert "hunter2" not in repr(caught.value)


def test_a_new_store_needs_only_its_line(monkeypatch):
    class Letters:
        """Each file holds its own name. The listing is unsorted, in two pages."""

        def canonical(self, uri):
            return uri

        def list(self, folder, stem):
            yield Page({"b": Stamp(1, "v")}, [], last=False)
            yield Page({"c": Stamp(1, "v"), "a": Stamp(1, "v")}, [], last=True)

        def read_into(self, uri, stamp, offset, view):
            view[:] = uri[-1].encode()

    monkeypatch.setitem(stores._REMOTE, "abc", Letters())
    files = Finder().find("ABC://host/*")
    assert [file.read() for file in files] == [b"a", b"b", b"c"] and files[0].remote


@pytest.mark.s3
class TestS3:
    def test_spellings_and_markers(self, bucket):
        bucket.put("d/", b"")
        bucket.put("d/sub/", b"")
        uri = bucket.put("d/a", b"a")
        for path in (bucket.uri("d"), uri.replace("s3", "S3", 1), Path(uri)):
            assert [file.uri for file in Finder().find(path)] == [uri]

    @pytest.mark.parametrize("path", ["d", "d/", "d/train-*", "d/train@3.rec", [f"d/{name}" for name in SHARDS]])
    def test_one_listing_finds_shards_and_indexes(self, bucket, proxy, path):
        for name in SHARDS:
            bucket.put(f"d/{name}", b"data")
            bucket.put(f"d/{name}.idx", b"0 4\n")
        finder = Finder()
        path = bucket.uri(path) if isinstance(path, str) else map(bucket.uri, path)
        files = finder.find(path, keep=lambda name: name.endswith(".rec"))
        assert [finder.get(f"{file.uri}.idx").size for file in files] == [4, 4, 4]
        assert [finder.get(f"{file.uri}.tfindex") for file in files] == [None] * 3
        assert proxy.count("LIST") == 1
        assert proxy.count() <= 2

    def test_threads_share_a_listing(self, bucket, proxy):
        uris = [bucket.put(f"idx/{number}", b"") for number in range(12)]
        with ThreadPoolExecutor(8) as pool:
            assert [file.uri for file in pool.map(Finder().get, uris)] == uris
        assert (proxy.count("LIST"), proxy.count("HEAD")) == (1, 1)

    def test_listing_and_head_agree(self, bucket):
        uri = bucket.put("a", b"abc")
        assert Finder().find(bucket.uri()) == [Finder().get(uri)]

    def test_pages(self, bucket, proxy, small_pages):
        uris = [bucket.put(f"d/{number}", b"") for number in range(5)]
        assert [file.uri for file in Finder().find(bucket.uri("d/"))] == uris
        assert proxy.count("LIST") == 3

    def test_exact_names_do_not_list_a_huge_folder(self, bucket, proxy, small_pages, monkeypatch):
        monkeypatch.setattr(paths, "_LOOKUP_PAGES", 1)
        uris = [bucket.put(f"d/{number}", b"") for number in range(5)]
        assert [file.uri for file in Finder().find(uris)] == uris
        assert proxy.count("LIST") == 1

    def test_without_list_permission(self, bucket, proxy):
        uris = [bucket.put(name, b"") for name in SHARDS]
        proxy.inject("denied", None, method="LIST")
        proxy.inject("denied", None, method="HEAD", match="missing")
        proxy.inject("denied", None, method="HEAD", match="@")
        finder = Finder()
        assert [file.uri for file in finder.find([*uris, bucket.uri("train@3.rec")])] == uris * 2
        assert finder.get(bucket.uri("missing")) is None
        with pytest.raises(DataError, match=r"missing: .*403.*missing key.*s3:GetObject"):
            finder.find(bucket.uri("missing"))
        with pytest.raises(DataError, match=r"403.*s3:ListBucket"):
            finder.find(bucket.uri("train-*"))

    def test_bad_credentials_are_not_a_missing_file(self, bucket, proxy):
        proxy.inject("bad-key", None, method=None)
        with pytest.raises(DataError, match="credentials are wrong"):
            Finder().get(bucket.uri("a"))
