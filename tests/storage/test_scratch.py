import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import dali_torch as dt
from dali_torch.native.scratch import PrivateMemory, Scratch
from dali_torch.native.shared import SharedMemory
from dali_torch.storage.local import read_buffer
from tests.records import example, write_records


@pytest.fixture(params=[PrivateMemory, SharedMemory])
def scratch(request):
    return Scratch(request.param)


def test_a_thread_reuses_its_own_memory(scratch):
    (address,) = {scratch.take(size).ctypes.data for size in (1000, 900, 1100)}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scratch.take, 1000).result().ctypes.data != address


def test_memory_is_not_reused_while_a_view_of_it_lives(scratch):
    kept = scratch.take(1000)[10:20][2:]
    kept[:] = 7
    scratch.take(1000)[:] = 0
    assert (kept == 7).all()


def test_an_outliers_memory_is_dropped(scratch):
    scratch.take(100 << 20)
    large = weakref.ref(scratch.memory)
    assert len(scratch.take(1 << 20)) == 1 << 20
    assert large() is None


def test_a_loader_reads_large_records_into_one_buffer(tmp_path):
    blobs = [bytes([number]) * (3 << 20) for number in range(8)]
    path = write_records(tmp_path / "large", (example(blob=blob) for blob in blobs))
    loader = dt.DataLoader(dt.TFRecordDataset(path, features=(dt.Bytes("blob"),)), 2, num_workers=0)
    batches, memories = zip(*((batch, read_buffer.memory) for (batch,) in loader), strict=True)
    assert [blob for batch in batches for blob in batch] == blobs
    assert len(set(memories)) == 1
