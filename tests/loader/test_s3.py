"""The loader over an S3 server. Every record holds its own number, so each sample is checked against its id."""

import gc
import io
import json
import multiprocessing
import os
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, pairwise, product

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler

import dali_torch as dt
from dali_torch.storage import requests
from tests.records import example, write_index, write_records
from tests.s3 import SECRET_KEY, Bucket, free_port
from tests.s3_proxy import TRANSIENT_FAULTS

pytestmark = pytest.mark.s3

FEATURES = (dt.Int64("number"), dt.Bytes("blob"))
MB = 2**20
SMALL, LARGE = 203, 1600


def blob(number, size):
    return (number.to_bytes(4, "little") * (size // 4 + 1))[:size]


def write(folder, counts, size, first=0):
    """Shards in `folder`/data, and their indexes in `folder`/idx."""
    for shard, ends in enumerate(pairwise(np.cumsum([first, *counts]).tolist())):
        records = (example(number=number, blob=blob(number, size(number))) for number in range(*ends))
        path = write_records(folder / "data" / f"part-{shard}.tfrecord", records)
        write_index(path, folder / "idx" / f"{path.name}.idx")
    return folder


def opened(root, index_root=None, **options):
    return dt.TFRecordDataset(f"{root}/data/part-*", f"{index_root or root}/idx/{{name}}.idx", FEATURES, **options)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    write(root / "small", [70, 0, 1, 132], lambda number: 500 + number * 37 % 1000)
    write(root / "large", [500, 420, 680], lambda number: 20_000 + number * 997 % 12_000)
    return root


@pytest.fixture(scope="module")
def uploaded(s3_server, local):
    with Bucket(s3_server) as bucket:
        yield bucket.upload(local).rstrip("/")


@pytest.fixture
def remote(uploaded, proxy):
    return uploaded


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    """By default a window holds about 40 of the small records."""
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", "0.1")
    return lambda megabytes: monkeypatch.setenv("DALI_TORCH_READ_AHEAD_MB", str(megabytes))


@pytest.fixture
def short_loads(monkeypatch):
    """Loads that are far shorter than a window, as they are with real sizes."""
    monkeypatch.setattr("dali_torch.sources.tfrecord.reader._GRAIN_RECORDS", 8)


def checked(batches):
    steps = []
    for (numbers, blobs), info in batches:
        assert numbers.tolist() == info.ids.tolist()
        assert blobs == [blob(number, len(data)) for number, data in zip(numbers.tolist(), blobs, strict=True)]
        steps.append(numbers.tolist())
    return steps


def epoch(dataset, batch_size=8, **options):
    with dt.DataLoader(dataset, batch_size, **{"num_workers": 0, "seed": 1, **options}) as loader:
        steps = checked(loader.with_info())
        assert len(steps) == len(loader)
        return steps


def flat(steps):
    return [number for step in steps for number in step]


def ranks(dataset, world_size, **options):
    return [epoch(dataset, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def test_data_and_index_in_every_mix_give_the_same_samples(local, remote):
    for data, index in product([local / "small", f"{remote}/small"], repeat=2):
        assert flat(epoch(opened(data, index))) == list(range(SMALL))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_each_sample_comes_once_in_equal_steps(remote, short_loads, world_size, shuffle):
    shares = ranks(opened(f"{remote}/small"), world_size, shuffle=shuffle)
    assert len(set(map(len, shares))) == 1
    numbers = flat(map(flat, shares))
    assert sorted(numbers) == list(range(SMALL))
    assert (numbers != sorted(numbers)) == shuffle


def test_workers_and_the_cache_do_not_change_the_output(remote, short_loads, tmp_path):
    expected = epoch(opened(f"{remote}/small"), shuffle=True)
    for workers, cache_dir in [(1, None), (3, None), (2, tmp_path), (0, tmp_path)]:
        assert epoch(opened(f"{remote}/small", cache_dir=cache_dir), shuffle=True, num_workers=workers) == expected


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_worker_processes_decode_staged_pictures(bucket, tmp_path, context):
    pictures = np.random.default_rng(0).integers(256, size=(150, 16, 16, 3), dtype=np.uint8)

    def record(pixels):
        PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
        return example(image=stream.getvalue())

    uri = bucket.put("pictures", write_records(tmp_path / "pictures", map(record, pictures)).read_bytes())
    dataset, seen = dt.TFRecordDataset(uri, features=(dt.Image("image"),)), []
    with dt.DataLoader(
        dataset, 16, True, num_workers=1 + (context == "fork"), multiprocessing_context=context
    ) as loader:
        for (images,), info in loader.with_info():
            assert np.array_equal(images.permute(0, 2, 3, 1), pictures[info.ids.numpy()])
            seen += info.ids.tolist()
        assert "processes" in loader.stats()["workers"]
    assert sorted(seen) == list(range(len(pictures)))


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_faults_do_not_change_the_output(remote, proxy, short_loads, monkeypatch, fault):
    dataset = opened(f"{remote}/small")
    expected = epoch(dataset, shuffle=True)
    if fault == "stall":
        monkeypatch.setenv("DALI_TORCH_S3_TIMEOUT", "0.3")
    rule = proxy.inject(fault, 2, match="/data/", after=2, every=2)
    assert epoch(dataset, shuffle=True, num_workers=1) == expected
    assert rule.fired == 2


def test_credentials_that_expire_in_mid_epoch_are_read_again(remote, proxy, short_loads, monkeypatch, tmp_path):
    def log_in(token):
        keys = f"aws_access_key_id=testing\naws_secret_access_key={SECRET_KEY}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}aws_session_token={token}\n")

    if os.environ.get("DALI_TORCH_TEST_S3"):
        pytest.skip("only moto takes any session token")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    log_in("first-token")
    with dt.DataLoader(opened(f"{remote}/small"), 8, num_workers=1) as loader:
        batches = loader.with_info()
        steps = checked(islice(batches, 2))
        log_in("second-token")
        rule = proxy.inject("expired", None, match="first-token")
        assert flat(steps + checked(batches)) == list(range(SMALL))
    assert rule.fired


@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_requests_are_large_and_ranks_fetch_only_their_share(local, remote, proxy, budget, world_size):
    budget(32)
    size, dataset = sum(path.stat().st_size for path in local.glob("large/data/*")), opened(f"{remote}/large")
    proxy.reset()
    assert sorted(flat(map(flat, ranks(dataset, world_size, shuffle=True)))) == list(range(LARGE))
    assert proxy.count("GET") <= size / 10**6
    assert proxy.bytes() <= 1.1 * size


def test_the_next_epoch_is_fetched_ahead_once_a_forecast_has_come_true(local, remote, proxy, budget):
    budget(1024)
    size, dataset = sum(path.stat().st_size for path in local.glob("small/data/*")), opened(f"{remote}/small")
    proxy.reset()
    with dt.DataLoader(dataset, 8, True, num_workers=1, seed=1) as loader:
        for number, epochs_fetched in [(0, 1), (1, 3), (2, 4), (7, 5)]:
            loader.set_epoch(number)
            assert sorted(flat(checked(loader.with_info()))) == list(range(SMALL))
            eventually(lambda: proxy.bytes() == epochs_fetched * size)  # noqa: B023


def test_a_fetch_that_failed_between_epochs_is_made_again(local, remote, proxy, budget):
    budget(1024)
    size, dataset = sum(path.stat().st_size for path in local.glob("small/data/*")), opened(f"{remote}/small")
    proxy.reset()
    with dt.DataLoader(dataset, 8, True, num_workers=1, seed=1) as loader:
        list(loader), list(loader)
        eventually(lambda: proxy.bytes() == 3 * size)  # So the third epoch asks only for the fourth's bytes.
        proxy.inject("denied", None, match="part-3")
        list(loader)
        eventually(lambda: next(iter(loader._loader.engines.started))._ahead._early[1].failed)
        proxy.reset()
        assert sorted(flat(checked(loader.with_info()))) == list(range(SMALL))


def test_blocks_take_turns_and_their_state_resumes_on_other_ranks(remote, budget, short_loads, monkeypatch):
    monkeypatch.setattr("dali_torch.sources.records.BLOCK_BYTES", 90_000)  # Four records.
    budget(18)
    dataset, numbers = opened(f"{remote}/large"), []
    for rank in range(2):
        with dt.DataLoader(dataset, 50, True, num_workers=0, rank=rank, world_size=2) as loader:
            steps = checked(islice(loader.with_info(), 7))
            assert len({number // 4 for number in steps[0]}) >= 48  # A plain shuffle of the window gives about 38.
            numbers, state = numbers + flat(steps), json.loads(json.dumps(loader.state_dict()))
    assert state["version"] == 4
    with dt.DataLoader(dataset, 64, True, num_workers=0) as loader:
        loader.load_state_dict(state)
        assert sorted(numbers + flat(checked(loader.with_info()))) == list(range(LARGE))


def test_requests_are_under_way_together(remote, proxy, budget):
    budget(1024)
    rule = proxy.inject("stall", None, match="data/part-2")
    with dt.DataLoader(opened(f"{remote}/large"), 8, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: rule.fired >= 8)


def test_scattered_records_are_fetched_in_few_requests(remote, proxy, budget):
    budget(1)
    dataset = opened(f"{remote}/small")
    dataset.fingerprint()  # It reads a few records, once.
    proxy.reset()
    assert sorted(flat(epoch(Subset(dataset, range(0, SMALL, 3)), shuffle=True))) == list(range(0, SMALL, 3))
    assert proxy.count("GET") <= 3


def test_the_second_epoch_comes_from_the_cache(remote, proxy, budget, tmp_path):
    budget(32)
    dataset = opened(f"{remote}/large", cache_dir=tmp_path)
    first = epoch(dataset, shuffle=True)
    proxy.reset()
    second = flat(map(flat, ranks(dataset, 3, shuffle=True, seed=2, num_workers=1)))
    assert second != flat(first)
    assert sorted(second) == list(range(LARGE))
    assert proxy.count() == 0


def test_a_state_resumes_on_other_ranks(remote, short_loads):
    dataset, numbers = opened(f"{remote}/small"), []
    for rank in range(2):
        with dt.DataLoader(dataset, 8, True, num_workers=0, rank=rank, world_size=2) as loader:
            numbers += flat(checked(islice(loader.with_info(), 3)))
            state = json.dumps(loader.state_dict())
    assert SECRET_KEY not in state
    for rank in range(3):
        with dt.DataLoader(dataset, 5, True, num_workers=0, rank=rank, world_size=3) as loader:
            loader.load_state_dict(json.loads(state))
            numbers += flat(checked(loader.with_info()))
    assert sorted(numbers) == list(range(SMALL))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("harm", "cause"), [("replace", "changed|replaced"), ("delete", "404|changed|replaced"), ("deny", "403.*denied")]
)
def test_a_lost_object_is_an_error_that_names_it(bucket, proxy, local, harm, cause, workers):
    dataset = opened(bucket.upload(local / "small").rstrip("/"), on_error="replace")
    key = "data/part-3.tfrecord"
    if harm == "replace":
        bucket.put(key, (local / "small" / key).read_bytes()[::-1])
    elif harm == "delete":
        bucket.delete(key)
    else:
        proxy.inject("denied", None, match=key)
    with pytest.raises(dt.DataError, match=cause) as raised:
        epoch(dataset, num_workers=workers)
    assert bucket.uri(key) in str(raised.value)


def test_errors_hold_no_secret(remote, proxy, monkeypatch):
    dataset, token = opened(f"{remote}/small"), "token-" + os.urandom(8).hex()
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    for fault, workers in product(["denied", "expired"], [0, 1]):
        proxy.reset()
        monkeypatch.setenv("DALI_TORCH_S3_ATTEMPTS", "2")
        proxy.inject(fault, None)
        with pytest.raises(dt.DataError) as raised:
            epoch(dataset, num_workers=workers)
        text = "".join(traceback.format_exception(raised.value))
        assert not any(secret in text for secret in (token, SECRET_KEY, "Signature="))


def test_a_wrong_path_or_endpoint_is_an_error_at_construction(remote, monkeypatch):
    with pytest.raises(dt.DataError, match=f"{remote}/absent"):
        opened(f"{remote}/absent")
    endpoint = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    with pytest.raises(dt.DataError, match=f"{remote}/small.*{endpoint} cannot be reached"):
        opened(f"{remote}/small")


def count_records(path):
    return len(dt.TFRecordDataset(path, features=FEATURES))


def test_processes_build_a_missing_index_once(local, remote, proxy):
    size = sum(path.stat().st_size for path in local.glob("large/data/*"))
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(count_records, [f"{remote}/large/data/"] * 3)) == [LARGE] * 3
    assert size <= proxy.bytes() <= 1.1 * size


def test_many_shards_take_one_listing(bucket, proxy, tmp_path):
    for path in write(tmp_path, [2] * 40, lambda number: 8).glob("idx/*"):
        path.rename(tmp_path / "data" / path.name)
    dataset = dt.TFRecordDataset(bucket.upload(tmp_path) + "data/*.tfrecord", features=FEATURES)
    assert len(dataset) == 80
    assert (proxy.count("LIST"), proxy.count("HEAD"), proxy.count("GET")) == (1, 0, 40)


def staged_bytes(loader):
    return os.fstat(next(iter(loader._loader.engines.started))._runner.staging.descriptor).st_blocks * 512


def test_staging_stays_in_the_budget_with_records_larger_than_it(bucket, tmp_path, budget, short_loads):
    budget(0.25)
    write(tmp_path, [60, 60], lambda number: MB if number in (0, 50, 51, 119) else 9000)
    dataset = opened(bucket.upload(tmp_path).rstrip("/"))
    for workers in (0, 2):
        with dt.DataLoader(dataset, 4, True, num_workers=workers, seed=0) as loader:
            assert sorted(flat(checked(loader.with_info()))) == list(range(120))
            assert 0 < staged_bytes(loader) <= MB / 4


def test_staging_stays_in_the_budget_over_epochs(remote, budget, short_loads):
    budget(8)
    with dt.DataLoader(opened(f"{remote}/large"), 32, True, num_workers=4, seed=0) as loader:
        first, second = (flat(checked(loader.with_info())) for _ in range(2))
        assert 4 * MB < staged_bytes(loader) <= 8 * MB
    assert first != second
    assert sorted(first) == sorted(second) == list(range(LARGE))


def test_samplers_choose_the_same_samples_as_from_disk(local, remote, short_loads):
    here, there = opened(local / "small"), opened(f"{remote}/small")
    for sampler in (DistributedSampler(here, 2, 1), WeightedRandomSampler([1, 0, 9] * 60, 100), [5, 5, 202, 5, 0]):
        assert epoch(there, sampler=sampler) == epoch(here, sampler=sampler)


def test_a_subset_is_dealt_to_ranks(remote, short_loads):
    chosen = np.random.default_rng(0).permutation(SMALL)[:150].tolist()
    part = Subset(opened(f"{remote}/small"), chosen)
    assert flat(epoch(part)) == chosen
    assert sorted(flat(map(flat, ranks(part, 2, shuffle=True)))) == sorted(chosen)


@pytest.mark.parametrize("weights", [None, [SMALL, 90]])
def test_a_mix_of_s3_and_local_data(remote, short_loads, tmp_path, weights):
    more = opened(write(tmp_path, [90], lambda number: 100, first=SMALL))
    mix = dt.Mix([opened(f"{remote}/small"), more], weights)
    assert sorted(flat(map(flat, ranks(mix, 2, shuffle=True)))) == list(range(SMALL + 90))


def test_one_dataset_of_s3_and_local_files(local, remote, short_loads):
    roots = [local, remote, local, remote]
    paths = [f"{root}/small/data/part-{shard}.tfrecord" for shard, root in enumerate(roots)]
    assert sorted(flat(epoch(dt.TFRecordDataset(paths, features=FEATURES), shuffle=True))) == list(range(SMALL))


def test_a_damaged_record_raises_or_is_replaced(bucket, local, short_loads):
    root, key = bucket.upload(local / "small").rstrip("/"), "data/part-0.tfrecord"
    data = bytearray((local / "small" / key).read_bytes())
    data[-20] ^= 1
    bucket.put(key, bytes(data))
    with pytest.raises(dt.DataError) as raised:
        epoch(opened(root))
    assert (raised.value.file, raised.value.record) == (bucket.uri(key), 69)
    with pytest.warns(UserWarning, match="Replaced"):
        alone, helped = (epoch(opened(root, on_error="replace"), num_workers=workers) for workers in (0, 2))
    assert alone == helped
    assert [place for place, number in enumerate(flat(alone)) if place != number] == [69]


def test_torchs_loader_gives_each_sample_once(remote, short_loads):
    loader = torch.utils.data.DataLoader(opened(f"{remote}/small", shuffle=True), 8, num_workers=2)
    assert sorted(flat(numbers.tolist() for numbers, _ in loader)) == list(range(SMALL))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def holdings():
    threads = {thread for thread in threading.enumerate() if "process_request" not in thread.name}  # the proxy's
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return threads, set(psutil.Process().children()), sum("memfd:dali_torch" in link for link in links)


@pytest.mark.parametrize("ending", ["close", "break"])
@pytest.mark.parametrize("workers", [0, 2, "no loader"])
def test_ending_while_fetches_are_stalled_leaves_nothing(remote, proxy, budget, monkeypatch, workers, ending):
    budget(32)
    monkeypatch.setenv("DALI_TORCH_S3_TIMEOUT", "60")
    dataset = opened(f"{remote}/large")
    gc.collect()
    before, rule = holdings(), proxy.inject("stall", None, match="data/part-1")
    loader = dataset if workers == "no loader" else dt.DataLoader(dataset, 8, num_workers=workers)
    batches = iter(loader)
    next(batches)
    eventually(lambda: rule.fired > 1)
    if ending == "close" and loader is not dataset:
        loader.close()
        assert holdings()[:2] == before[:2]
    del batches, loader
    gc.collect()
    assert holdings() == before
