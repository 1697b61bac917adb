import pytest
from tfrecord.reader import tfrecord_loader
from torchvision.datasets import ImageFolder

import dali_torch as dt
from tests.records import write_index


def unpacked(shards):
    return [
        (bytes(record["image/filename"]).decode(), int(record["image/class/label"][0]), bytes(record["image/encoded"]))
        for shard in shards
        for record in tfrecord_loader(str(shard), None)
    ]


def test_pack_holds_each_file_once_unchanged_and_shuffled(photos, tmp_path, cli):
    shards = cli("pack", photos, tmp_path / "out", "--shards", 5, "--json")["shards"]
    expected = [
        (name := path.removeprefix(f"{photos}/"), label, (photos / name).read_bytes())
        for path, label in ImageFolder(photos).samples
    ]
    assert sorted(unpacked(shards)) == expected != unpacked(shards)
    assert len(shards) == 5
    for shard in shards:
        assert (tmp_path / f"{shard}.idx").read_bytes() == write_index(shard, tmp_path / "oracle").read_bytes()
    assert (tmp_path / "out" / "data-classes.txt").read_text() == "ant\nbee\ncat\n"
    assert unpacked(cli("pack", photos, tmp_path / "same", "--json")["shards"]) == unpacked(shards)
    assert unpacked(cli("pack", photos, tmp_path / "other", "--seed", 1, "--json")["shards"]) != unpacked(shards)


def test_the_line_that_pack_prints_opens_its_shards(photos, tmp_path, cli):
    assert len(eval(cli("pack", photos, tmp_path / "out", "--shards", 99).splitlines()[-1], {"dt": dt})) == 12


def test_pack_never_leaves_too_few_or_too_many_shards(photos, tmp_path, cli):
    cli("pack", photos, tmp_path / "out")
    assert "already there" in cli("pack", photos, tmp_path / "out", "--shards", 2, code=2)
    cli("pack", photos, tmp_path / "out", "--name", "val")
    (photos / "cat" / "08.jpg").write_bytes(b"junk")
    assert "08.jpg" in cli("pack", photos, tmp_path / "failed", "--shards", 12, code=1)
    assert not list((tmp_path / "failed").iterdir())


@pytest.mark.s3
def test_commands_read_and_write_s3(photos, tmp_path, bucket, cli, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", bucket.endpoint)  # The fault-injecting proxy handles only reads.

    def stored(key):
        return bucket.client.get_object(Bucket=bucket.name, Key=key)["Body"].read()

    folder, name = bucket.upload(photos, "photos/"), "data-00000-of-00001.tfrecord"
    cli("pack", folder, bucket.uri("out"))
    (tmp_path / name).write_bytes(stored(f"out/{name}"))
    assert unpacked([tmp_path / name]) == unpacked(cli("pack", photos, tmp_path / "out", "--json")["shards"])
    cli("index", bucket.uri("out"), "--out", bucket.uri("indexes"))
    assert stored(f"indexes/{name}.idx") == stored(f"out/{name}.idx") == write_index(tmp_path / name).read_bytes()
    assert cli("inspect", bucket.uri("out"), "--json")["records"] == 12
    assert cli("verify", bucket.uri("out"), "--json")["pictures"] == cli("verify", folder, "--json")["pictures"] == 12
    source = f"{{type: tfrecord, path: '{bucket.uri('out')}', features: [{{type: Image, key: image/encoded}}]}}"
    config = bucket.put("config.yaml", f"data: {{train: {{source: {source}}}}}".encode())
    cli("preview", config, "--out", bucket.uri("grid.png"))
    assert stored("grid.png").startswith(b"\x89PNG")
    bucket.put("photos/cat/junk.jpg", b"junk")
    cli("pack", folder, bucket.uri("failed"), "--shards", 13, code=1)
    assert "Contents" not in bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="failed")
