"""`RLDS` against the episodes that TFDS itself read, and on made-up episodes whose steps are numbered."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from tfrecord import example_pb2
from tfrecord.reader import tfrecord_iterator
from torchvision import transforms as T

import dali_torch as dt
from dali_torch.cache import steps as step_cache
from dali_torch.cache.root import cache_root
from dali_torch.images import decode
from tests.records import example, write_records
from tests.sources import jpeg
from tests.tfds.episodes import write_episodes
from tests.tfds.recorded import PETS, RECORDED, ROBOT, all_samples, assert_same, plain

LENGTHS = [7, 0, 1, 30, 12, 5, 21, 4]
COUNT = sum(LENGTHS)


def expected_samples(episodes, history, horizon):
    for episode in episodes:
        steps = episode["steps"]
        for at, step in enumerate(steps):
            sample = {**step, "episode_metadata": episode["episode_metadata"]}
            if history:
                past = range(at - history + 1, at + 1)
                seen = [steps[max(each, 0)]["observation"] for each in past]
                sample["observation"] = {key: [each[key] for each in seen] for key in seen[0]}
                sample["history_mask"] = [each >= 0 for each in past]
            if horizon:
                sample["action"] = [steps[min(each, len(steps) - 1)]["action"] for each in range(at, at + horizon)]
                sample["horizon_mask"] = [each < len(steps) for each in range(at, at + horizon)]
            yield sample


@pytest.fixture
def arm(tmp_path):
    return write_episodes(tmp_path / "arm", LENGTHS, jpeg)


def ids(data, ranks=1, state=None, **options):
    found = []
    for rank in range(ranks):
        loader = dt.DataLoader(data, 8, True, seed=0, rank=rank, world_size=ranks, **{"num_workers": 0} | options)
        if state:
            loader.load_state_dict(state)
        found += [number for batch in loader for number in batch["id"].tolist()]
    return sorted(found)


@pytest.mark.parametrize(("history", "horizon", "workers"), [(None, None, 0), (1, 1, 0), (3, 4, 2), (2, None, "[i]")])
def test_steps_are_those_of_tfds(history, horizon, workers):
    data = pickle.loads(pickle.dumps(dt.RLDS(ROBOT, "train[1:]", history=history, horizon=horizon)))
    given = [plain(data[n]) for n in range(len(data))] if workers == "[i]" else all_samples(data, num_workers=workers)
    for sample, expected in zip(given, expected_samples(RECORDED["robot"][1:], history, horizon), strict=True):
        assert_same(sample, expected)
    assert data.episode_lengths.tolist() == [len(episode["steps"]) for episode in RECORDED["robot"][1:]]


def test_public_episodes(public_data):
    folder = public_data / "records/bridge/1.0.0"
    records = tfrecord_iterator(str(next(folder.glob("*tfrecord*"))))
    episodes = [example_pb2.Example.FromString(bytes(record)).features.feature for record in records]
    data = dt.RLDS(folder, "train", transform=T.RandomCrop(56), history=2, horizon=4)
    (batch,) = dt.DataLoader(data, len(data), num_workers=0)
    actions = [value for episode in episodes for value in episode["steps/action"].float_list.value]
    assert batch["action"][:, 0].flatten().tolist() == actions
    texts = [text.decode() for each in episodes for text in each["steps/language_instruction"].bytes_list.value]
    assert batch["language_instruction"] == texts and batch["is_first"].sum() == 25
    assert batch["observation"]["image_3"].shape == (len(texts), 2, 3, 56, 56)


def test_each_step_comes_once_on_any_ranks_and_after_a_resume(arm):
    data = dt.RLDS(arm, "train", ["id", "action"], horizon=3)
    assert ids(data) == ids(data, 3) == list(range(COUNT))
    assert ids(torch.utils.data.Subset(data, range(0, COUNT, 3)), 2) == list(range(0, COUNT, 3))
    batches = iter(loader := dt.DataLoader(data, 8, True, seed=0))
    seen = [number for _ in range(3) for number in next(batches)["id"].tolist()]
    state = json.loads(json.dumps(loader.state_dict()))
    moved = dt.RLDS(shutil.copytree(arm, arm.parent / "moved"), "train", "id")
    assert sorted(seen + ids(moved, 2, state)) == list(range(COUNT))
    with pytest.raises(dt.DataError, match="other data"):
        ids(dt.RLDS(write_episodes(arm.parent / "other", LENGTHS[::-1], jpeg), "train"), 1, state)
    theirs = torch.utils.data.DataLoader(dt.RLDS(arm, "train", "id", shuffle=True), 8, num_workers=2)
    assert sorted(number for batch in theirs for number in batch["id"].tolist()) == list(range(COUNT))


def test_a_cameras_frames_share_a_draw_and_only_chosen_cameras_are_decoded(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    frame = decode.simplejpeg.encode_jpeg(pixels)
    folder = write_episodes(tmp_path / "arm", [8, 8], lambda _: frame, ("a", "b", "c"))
    data, decoded = dt.RLDS(folder, "train", ["observation/a", "steps/observation/b"], T.RandomCrop(8), 3), []
    real = decode.jpeg.read_header
    monkeypatch.setattr(decode.jpeg, "read_header", lambda data: decoded.append(1) or real(data))
    a, b = next(iter(dt.DataLoader(data, 16, num_workers=0)))["observation"].values()
    assert (a == a[:, :1]).all() and len(a[:, 0].unique(dim=0)) > 8 and not torch.equal(a, b)
    assert len(decoded) <= 16 * 3 * 2


def test_a_mix_joins_sets_that_have_the_chosen_keys(arm):
    options = {"transform": T.CenterCrop(2), "history": 2, "horizon": 2}
    first = dt.RLDS(arm, "train", {"camera": "observation/image", "action": "action", "id": "id"}, **options)
    second = dt.RLDS(ROBOT, "train", {"id": "id", "action": "action", "camera": "observation/wrist"}, **options)
    (batch,) = dt.DataLoader(dt.Mix([first, second], [1, 3], 40), 40, shuffle=True, num_workers=0)
    assert batch["camera"].shape == (40, 2, 3, 2, 2)
    assert (batch["action"][:, 0] == batch["id"][:, None]).all(1).sum() == 10


def test_statistics(monkeypatch):
    data = dt.RLDS(ROBOT, "train", history=2, horizon=3)
    found = data.statistics()
    assert set(found) == {"action", "id", "reward", "observation/cloud", "observation/state"}
    values = np.array([step["observation"]["state"] for episode in RECORDED["robot"] for step in episode["steps"]])
    expected = {name: getattr(np, name)(values, 0) for name in ("mean", "std", "min", "max", "median")}
    expected |= {"q01": np.quantile(values, 0.01, 0), "q99": np.quantile(values, 0.99, 0)}
    monkeypatch.setattr("dali_torch.sources.tfds.reader._GRAIN_PIECES", 10)
    for each in (found, data.statistics(["observation/state"])):
        torch.testing.assert_close(each["observation/state"], {k: torch.tensor(v).float() for k, v in expected.items()})
    renamed = dt.RLDS(ROBOT, "train", {"a": "action"})
    assert renamed.statistics().keys() == renamed.statistics(["a"]).keys() == {"a"}
    monkeypatch.setattr("dali_torch.sources.tfds.statistics.MOST_VALUES", 3)
    sampled = data.statistics(["observation/state"])["observation/state"]
    assert sampled["median"].tolist() in values.tolist() and torch.allclose(
        sampled["std"], found["observation/state"]["std"]
    )


def test_episodes_are_read_once_and_a_step_reads_only_its_own_bytes(arm, monkeypatch):
    dt.RLDS(arm, "train")
    monkeypatch.setattr(step_cache.StepCache, "_build", lambda *_: pytest.fail("The episodes were read again."))
    data, shard = dt.RLDS(arm, "train", history=2), next(arm.glob("*-00000-of-*"))
    status, content = shard.stat(), bytearray(shard.read_bytes())
    content[content.index(jpeg(20)) + 300] ^= 1
    shard.write_bytes(content)
    os.utime(shard, ns=(0, status.st_mtime_ns))
    assert [int(data[number]["id"]) for number in (19, 22)] == [19, 22]
    for number in (20, 21):
        with pytest.raises(dt.DataError, match=rf"00000-of-00002, record 3: at step {number - 8} .*the checksum"):
            data[number]
    data.on_error = "replace"
    with pytest.warns(UserWarning, match="record 3"):
        assert set(range(COUNT)) - set(ids(data)) == {20, 21}


@pytest.mark.parametrize("damage", ["deleted", "cut", "zeroed", "noise"])
def test_a_lost_table_is_made_again(arm, damage):
    data = dt.RLDS(arm, "train", horizon=2)
    for path in cache_root().glob("steps/*"):
        size = path.stat().st_size
        path.write_bytes({"zeroed": bytes(size), "noise": np.random.default_rng(0).bytes(size)}.get(damage, b"cut"))
    if damage == "deleted":
        shutil.rmtree(cache_root())
    assert ids(data) == ids(dt.RLDS(arm, "train")) == list(range(COUNT))


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (None, "checksum of its payload"),
        (b"\xff", "not a valid tf.train.Example"),
        (
            example(**{"steps/action": [1.0] * 14, "steps/id": [1, 2, 3]}),
            "'steps/id' does not hold.*2 steps as in 'steps/action'",
        ),
        (example(**{"steps/action": [1] * 7}), "'steps/action' does not hold"),
    ],
)
def test_a_bad_episode_is_named_or_left_out(tmp_path, payload, cause):
    folder = write_episodes(tmp_path / "arm", [20, 5], shards=2)
    shard = folder / "arm-train.tfrecord-00001-of-00002"
    write_records(shard, [payload]) if payload else shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(dt.DataError, match=f"00001-of-00002, record 0: .*{cause}"):
        dt.RLDS(folder, "train")
    data = dt.RLDS(folder, "train", on_error="replace")
    with pytest.warns(UserWarning, match=cause):
        assert set(ids(data)) == set(range(20))
    assert data.statistics()["id"]["mean"] == 9.5 and len(dt.RLDS(folder, "train[:1]")) == 20


def test_a_frame_that_cannot_be_decoded_is_named_by_its_step_and_camera(tmp_path):
    frames = iter([jpeg(0)] * 15 + [b"junk"] + [jpeg(0)] * 2)  # Each episode has one camera's, and then the other's.
    folder = write_episodes(tmp_path / "arm", [4, 5], lambda _: next(frames), ("image", "wrist"), shards=1)
    with pytest.raises(dt.DataError, match=r"record 1: at step 2, under 'steps/observation/wrist', it is not a pic"):
        list(dt.DataLoader(dt.RLDS(folder, "train"), 4, num_workers=0))


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        (PETS, {}, "Use dt.TFDS"),
        (ROBOT, {"horizon": 2, "keys": {"horizon_mask": "action"}}, "another name"),
        (ROBOT, {"history": 0}, "1 to 10,000"),
        (ROBOT, {"horizon": 2, "keys": "reward"}, "none of them is chosen"),
        (ROBOT, {"keys": ["observation/imag"]}, "Did you mean 'observation/image'"),
    ],
)
def test_bad_arguments(folder, options, message):
    with pytest.raises((ValueError, dt.DataError), match=message):
        dt.RLDS(folder, "train", **options)


@pytest.mark.s3
@pytest.mark.parametrize(("workers", "cached"), [(0, False), (2, False), (0, True)])
def test_remote_steps_are_the_local_ones(arm, bucket, proxy, tmp_path, monkeypatch, workers, cached):
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "0.1")
    monkeypatch.setattr("dali_torch.sources.tfds.reader._RUN_BYTES", 8000)
    uri, options = bucket.upload(arm, "arm/"), {"history": 2, "horizon": 3}
    remote = dt.RLDS(uri, "train", cache_dir=tmp_path / "blocks" if cached else None, **options)
    expected = all_samples(dt.RLDS(arm, "train", **options), num_workers=0)
    rule = proxy.inject("flip", 2)
    given = all_samples(remote, shuffle=True, num_workers=workers)
    assert sorted(given, key=lambda sample: sample["id"]) == expected and plain(remote[9]) == expected[9]
    assert rule.fired == 2 and ids(remote, 2) == list(range(COUNT))
    proxy.reset()
    assert ids(dt.RLDS(uri, "train", ["id", "action"])) == list(range(COUNT)) and not proxy.count("GET", "00002")
