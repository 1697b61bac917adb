"""Tar shards that webdataset, tarfile and GNU tar wrote. webdataset and DALI's wds2idx are the oracles."""

import gzip
import io
import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import dali_torch as dt
from dali_torch.formats.webdataset.index import format_index
from dali_torch.sources.webdataset import listing
from dali_torch.sources.webdataset.listing import members_in
from dali_torch.sources.webdataset.shards import open_shards
from dali_torch.storage.paths import Finder
from tests.s3 import free_port
from tests.shards.data import opened, tar_bytes, write_tar
from tests.sources import flip_bit, jpeg, labels

wds = pytest.importorskip("webdataset")
LONG = "a folder.with dots/" + "long " * 12 + "/" + "x" * 70
MEMBERS = {
    "README": b"no ending",
    "__meta__/a.json": b"{}",
    "a.JPG": b"upper case",
    "a.cls": b"1",
    "a.seg.png": b"two dots",
    f"{LONG}.cls": b"2",
    f"{LONG}.txt": b"x" * 513,
    "b.v1/é 512 3.cls": b"",
    "z.txt": b"lacks the others" * 100,
}


def oracle(path):
    samples = wds.WebDataset(str(path), shardshuffle=False, empty_check=False)
    return [{key: value for key, value in each.items() if key not in ("__url__", "__local_path__")} for each in samples]


def read(path, **options):
    endings = {ending for sample in oracle(path) for ending in sample} - {"__key__"}
    features = {"__key__": dt.Text("__key__"), **{ending: dt.Bytes(ending, (None,)) for ending in endings}}
    return [
        {key: value if key == "__key__" else value[0] for key, value in sample.items() if value}
        for sample in dt.WebDataset(path, features, **options)
    ]


def gnu_tar(tmp_path, form, *options):
    for name, content in MEMBERS.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(content)
    (tmp_path / "files" / "link.cls").symlink_to("a.cls")
    command = ["tar", f"--format={form}", "--sort=name", *options, "-cf", tmp_path / "a.tar", "-C", tmp_path / "files"]
    subprocess.run([*command, "."], check=True)
    return tmp_path / "a.tar"


def saved(tmp_path, content, name="a.tar"):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


def write_index(path):
    Path(f"{path}.idx").write_bytes(format_index(members_in(Finder().get(path))))
    return Path(f"{path}.idx")


@pytest.mark.parametrize("form", ["ustar", "gnu", "pax", "tarfile-0", "tarfile-1", "tarfile-2"])
def test_each_kind_of_header_gives_webdatasets_samples_with_and_without_an_index(tmp_path, form):
    path = saved(tmp_path, tar_bytes(MEMBERS, int(form[-1]))) if "-" in form else gnu_tar(tmp_path, form)
    expected, bounds = oracle(path), open_shards(path)[0].offsets
    assert len(expected) >= 4 and read(path) == expected
    write_index(path)
    assert read(path) == expected and open_shards(path)[0].offsets.tolist() == bounds.tolist()
    path.write_bytes(gzip.compress(path.read_bytes()))  # The index no longer applies.
    assert read(path) == expected


@pytest.mark.parametrize("form", ["ustar", "gnu", "pax"])
def test_wds2idx_indexes_are_read_and_written(tmp_path, form):
    if not (python := os.environ.get("DALI_TORCH_TEST_DALI_PYTHON")):
        pytest.skip("DALI_TORCH_TEST_DALI_PYTHON is not set")
    path, plain = gnu_tar(tmp_path, form), tmp_path / "plain.tar"
    write_tar(plain, range(9))
    for each in (path, plain):
        subprocess.run([python, Path(python).with_name("wds2idx"), each, each.with_suffix(".idx")], check=True)
    assert read(path) == oracle(path) and read(plain, index_path=tmp_path / "{name}.idx") == oracle(plain)
    assert write_index(plain).read_bytes() == plain.with_suffix(".idx").read_bytes()


def test_webdatasets_own_shards_and_decoders(tmp_path):
    with wds.ShardWriter(str(tmp_path / "train-%02d.tar"), maxcount=4, verbose=0) as writer:
        for n in range(10):
            array, note = np.arange(6.0).reshape(2, 3) + n, {"n": [n]}
            writer.write({"__key__": f"k{n}", "jpg": jpeg(n), "cls": n, "txt": f"é{n}", "json": note, "npy": array})
    (tmp_path / "train-00.parquet").write_bytes(b"PAR1")  # As img2dataset leaves beside its shards.
    pattern = str(tmp_path / "train-{00..02}.tar")
    expected = list(wds.WebDataset(pattern, shardshuffle=False).decode("rgb8"))
    for dataset in (dt.WebDataset(pattern), dt.WebDataset(tmp_path)):
        (batch,) = dt.DataLoader(dataset, 10, num_workers=0)
        assert set(batch) == {"__key__", "jpg", "cls", "txt", "json", "npy"}
        batch["jpg"] = batch["jpg"].permute(0, 2, 3, 1)
        for key, column in batch.items():
            np.testing.assert_equal(column.numpy() if torch.is_tensor(column) else column, [x[key] for x in expected])


def test_numbers_alternatives_and_absent_members(tmp_path):
    members = {"0.png": b"p", "0.cls": b"\xef\xbb\xbf7\r\n", "0.box": b"[[1, 2.5], [3, 4]]", "0.bin": b"\1\0\2\0"}
    members |= {"1.png": b"q", "1.jpg": b"j", "._1.cls": b"macOS", "1.bin": b"\3\0\4\0", "d/._1.x": b"", "1.pyd": b"!"}
    features = (
        dt.Bytes("jpg;png"),
        dt.Int64("cls", default=-1, offset=1),
        dt.Float32("box", (None, 2)),
        dt.Raw(".bin", "int16", (2,)),
        dt.Text("PYD", default="none"),
    )
    (batch,) = dt.DataLoader(dt.WebDataset(saved(tmp_path, tar_bytes(members)), features), 2, num_workers=0)
    assert batch[0] == [b"p", b"j"] and batch[1].tolist() == [8, -1] and batch[4] == ["none", "!"]
    assert batch[2].values.tolist() == [[1, 2.5], [3, 4]] and batch[2].lengths.tolist() == [2, 0]
    assert batch[3].tolist() == [[1, 2], [3, 4]]


def test_inference_allows_for_what_some_samples_lack(tmp_path):
    members = {"0.jpg": jpeg(0), "0.cls": b"1", "0.pyd": b"\x80\4.", "0.id": b"n01", "1.png": jpeg(1), "1.id": b"n02"}
    assert dt.WebDataset(saved(tmp_path, tar_bytes(members))).features == {
        "__key__": dt.Text("__key__"),
        "jpg": dt.Image("jpg;png"),
        "cls": dt.Int64("cls", (None,)),
        "id": dt.Text("id"),
        "pyd": dt.Bytes("pyd", (None,)),
    }


def test_inference_warns_of_members_that_lie_apart_and_takes_what_does_not_parse_as_bytes(tmp_path):
    with pytest.warns(UserWarning, match="may lie apart.*--sort=name"):
        dt.WebDataset(saved(tmp_path, tar_bytes({f"{key}.{end}": b"1" for end in ("cls", "txt") for key in "ab"})))
    np.save(words := io.BytesIO(), np.array(["word"]))
    assert dt.WebDataset(saved(tmp_path, tar_bytes({"0.npy": words.getvalue()}))).features["npy"] == dt.Bytes("npy")


def test_a_picture_and_its_mask_share_a_draw(tmp_path):
    png = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 200, (20, 30), np.uint8)).save(png, "PNG")
    members = {f"{n}.{ending}": png.getvalue() for n in range(4) for ending in ("png", "seg.png")}
    features = {"image": dt.Image("png"), "mask": dt.Mask("seg.png")}
    dataset = dt.WebDataset(saved(tmp_path, tar_bytes(members)), features, transforms=v2.RandomCrop(8))
    (batch,) = dt.DataLoader(dataset, 4, num_workers=0)
    assert torch.equal(batch["image"][:, 0].long(), batch["mask"].long()) and batch["mask"].shape == (4, 8, 8)


@pytest.mark.parametrize(
    ("members", "feature", "message"),
    [
        ({"0.jpg": b"", "1.png": b""}, dt.Image("jpg"), r"record 1: it has no member that ends in 'jpg'.*\['png'\]"),
        ({"0.cls": b"1", "1.cls": b"cat"}, dt.Int64("cls"), r"record 1: 'cls' begins b'cat', and is not 64-bit"),
        ({"0.cls": b"9" * 20}, dt.Int64("cls"), r"record 0: .*not 64-bit"),
        ({"0.cls": b"1 2"}, dt.Int64("cls"), r"holds 2 values, but shape=\(\) needs 1"),
        ([("0.cls", b"1"), ("0.CLS", b"2")], dt.Int64("cls"), "record 0: two of its members have the same name"),
        ({"0.cls": b"1"}, dt.Int64("cl", default=0), r"no sample has a member that ends in 'cl'.*Did you mean 'cls'"),
        ({"d/a.cls": b"1", "d/b.cls": b"7.0"}, dt.Int64("cls"), r"record 1: .*Float32.*Its __key__ is 'd/b'"),
        ({"0.box": b"[[1, 2], [3, 4]]"}, dt.Float32("box", (None, 4)), "has a row of 2 numbers"),
        ({"0.box": b"0 1 2 3 4\n" * 4}, dt.Float32("box", (None, 4)), "has a row of 5 numbers"),
        ({"0.json": b"{}"}, dt.Int64("json.label"), r"read dt.Json\('json'\)"),
        ({"x" * 5000 + ".cls": b""}, None, "name is over 4,096 bytes"),
    ],
)
def test_samples_that_do_not_fit(tmp_path, members, feature, message):
    with pytest.raises(dt.DataError, match=message):
        list(dt.DataLoader(dt.WebDataset(saved(tmp_path, tar_bytes(members)), feature), 2, num_workers=0))


@pytest.mark.parametrize("form", ["plain", "indexed", "gzip"])
def test_a_shard_that_is_cut_anywhere_is_an_error(tmp_path, form):
    content = tar_bytes({f"{n}.{'x' * 120 * n}": b"y" * 512 for n in range(3)})
    end = len(content.rstrip(b"\0"))
    if form == "indexed":
        write_index(saved(tmp_path, content))
    content = gzip.compress(content) if form == "gzip" else content
    for size in range(0, len(content), 13) if form == "gzip" else range(0, end + 512, 256):
        with pytest.raises(dt.DataError, match=r"a\.tar.*(cut short|damaged)"):
            open_shards(saved(tmp_path, content[:size]))


def test_files_that_other_tools_would_read_in_part(tmp_path):
    one = tar_bytes({"0.cls": b"0", "1.cls": b"1", "2.cls": b"2"})
    for content, message in [
        (one + one, "record 2: data follows the end marker"),
        (one[:1024] + bytes(1024) + one[2048:], "record 0: data follows the end marker at byte 1,024"),
        (one[:1024] + bytes(5 << 20), "only zeros from byte 1,024"),
        (one[:2048] + b"?" + one[2049:], "record 1: at byte 2,048, a tar header is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        with pytest.raises(dt.DataError, match=message):
            dt.WebDataset(saved(tmp_path, content))
    with (tmp_path / "holes.bin").open("wb") as file:
        file.truncate(1 << 20)
    for form in ("gnu", "pax"):
        subprocess.run(["tar", f"--format={form}", "-Scf", "a.tar", "holes.bin"], cwd=tmp_path, check=True)
        with pytest.raises(dt.DataError, match="sparse"):
            dt.WebDataset(tmp_path / "a.tar")
    assert len(dt.WebDataset([saved(tmp_path, tar_bytes({}), "empty.tar"), saved(tmp_path, one)])) == 3


def test_sizes_beyond_octal(tmp_path):
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        member = tarfile.TarInfo("0.mp4")
        member.size = 9 << 30
        with (tmp_path / "a.tar").open("wb") as file:
            file.seek(start := file.write(member.tobuf(form)) + member.size)
            file.write(tar_bytes({"1.mp4": b""}))
        assert open_shards(tmp_path / "a.tar")[0].offsets.tolist() == [0, start, start + 10240]


def test_indexes_as_users_save_them_and_wrong_ones(tmp_path):
    path = tmp_path / "a.tar"
    write_tar(path, range(5))
    index, bounds = write_index(path), open_shards(path)[0].offsets.tolist()
    text = index.read_text()
    lines = text.splitlines()
    unnamed = "v1.1 5\n" + "\n".join(" ".join(w for w in line.split() if "." not in w) for line in lines[1:])
    for variant in (text.replace("\n", "\r\n\r\n").encode("utf-8-sig"), text.encode("utf-16"), unnamed.encode()):
        index.write_bytes(variant)
        assert open_shards(path)[0].offsets.tolist() == bounds
    for wrong, message in [
        (lines[:-1], "lists 4 samples, but its first line says 5"),
        (["v1.2 4", *lines[1:-1]], "record 3: the index .* has it as the last"),
        ([lines[0], lines[2], lines[1], *lines[3:]], "record 1: its line has no ending"),
        (["0 1234"], "does not begin as an index of wds2idx"),
        (["v1.2 4", lines[1], *lines[3:]], "record 1: its bytes are not one sample"),
    ]:
        index.write_text("\n".join(wrong))
        with pytest.raises(dt.DataError, match=message):
            list(dt.DataLoader(opened(path), 2, num_workers=0))


def test_a_header_is_checked_on_every_read(tmp_path):
    write_tar(path := tmp_path / "a.tar", range(30))
    write_index(path)
    flip_bit(path, int(open_shards(path)[0].offsets[3]) + 2)
    with pytest.warns(UserWarning, match="record 3: a tar header is damaged"):
        assert 3 not in labels(dt.DataLoader(opened(path, on_error="replace"), 4, num_workers=0))


@pytest.mark.parametrize("nested", [False, True])
def test_a_remote_shard_of_large_members_is_indexed_from_a_small_part_of_it(cloud, monkeypatch, nested):
    monkeypatch.setattr(listing, "_LEAST_STRETCH", 2 << 20)
    rng, inner = random.Random(0), tar_bytes({f"{n}.x": b"." * 5000 for n in range(40)})
    bodies = (inner if nested else rng.randbytes(rng.randrange(20_000, 300_000)) for _ in range(80))
    members = {
        f"{n}{'_' * 100 * (n % 2)}.{end}": data
        for n, body in enumerate(bodies)
        for end, data in (("bin", body), ("cls", b"1"))
    }
    path = saved(cloud.folder, tar_bytes(members))
    assert open_shards(cloud.uri("http", "a.tar"))[0].offsets.tolist() == open_shards(path)[0].offsets.tolist()
    assert nested or cloud.sent < path.stat().st_size / 5
    sent = cloud.sent
    assert len(open_shards(cloud.uri("http", "a.tar"))[0].offsets) == 81 and cloud.sent < sent + 10  # From the cache.


RANK = """
import json, sys, torch.distributed as dist
from dali_torch.sources.webdataset.shards import open_shards
dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
print(json.dumps([shard.offsets.tolist() for shard in open_shards(sys.argv[3])]))
dist.barrier()
"""


def test_ranks_on_several_machines_share_the_indexing(cloud, tmp_path):
    for number in range(20):
        saved(cloud.folder, tar_bytes({f"{n}.txt": b"." * 900 for n in range(100 + number)}), f"{number}.tar")
    command = [sys.executable, "-c", RANK, f"tcp://127.0.0.1:{free_port()}"]
    ranks = [
        subprocess.Popen(
            [*command, rank, cloud.uri("http", "{0..19}.tar")],
            env=os.environ | {"DALI_TORCH_CACHE": str(tmp_path / rank), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    expected = [shard.offsets.tolist() for shard in open_shards(cloud.folder / "{0..19}.tar")]
    assert [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks] == [expected] * 2
    assert cloud.sent < 1.15 * sum(each[-1] for each in expected)
