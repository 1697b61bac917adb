"""Each stream is delayed in turn. The last two tests show that these delays do expose a missing safeguard."""

import itertools

import pytest
import torch

from dali_torch.loader.transfer import LEAD, Transfer
from tests.gpu.probes import churn, delay, new_stream, no_host_sync

pytestmark = pytest.mark.gpu

SIZE = 1 << 20
_values = itertools.count(1000)  # Never repeated, so that stale memory cannot pass for a finished copy.


def wrong_checksums(device, late):
    transfer, sums = Transfer(device, pin=False), {}
    for _ in range(3):  # Two streams may share a hardware queue, which would hide a race between them.
        with new_stream(device):
            for value in itertools.islice(_values, 8):
                with torch.cuda.stream(transfer._copy_stream()):
                    delay(device, 20 * (late == "copy"))
                batch = transfer.receive(transfer.send(torch.full((SIZE,), value)))
                delay(device, 20 * (late == "consumer"))
                sums[value], like = batch.sum(), torch.empty_like(batch)
                del batch
                churn(like)
                with torch.cuda.stream(transfer._copy_stream()):
                    churn(like)
    torch.cuda.synchronize(device)
    return [value for value, total in sums.items() if total.item() != value * SIZE]


def test_the_probe_notices_a_sync(cuda):
    one = torch.ones(1, device=cuda)
    with pytest.raises(RuntimeError, match="synchroniz"), no_host_sync(cuda):
        one.item()


def test_a_caller_far_ahead_of_its_stream_holds_few_batches(cuda):
    transfer, passed = Transfer(cuda, pin=False), []
    for _ in range(4 * LEAD):
        transfer.receive(transfer.send(torch.ones(SIZE)))
        delay(cuda)
        passed.append(torch.cuda.current_stream().record_event())
        assert sum(not event.query() for event in passed) <= LEAD + 1


@pytest.mark.parametrize("late", ["copy", "consumer"])
def test_batches_are_right_whichever_stream_is_late(cuda, late):
    assert wrong_checksums(cuda, late) == []


def test_without_the_wait_batches_are_wrong(cuda, monkeypatch):
    monkeypatch.setattr(Transfer, "_wait", lambda *_: None)
    assert wrong_checksums(cuda, "copy")


def test_without_record_stream_batches_are_wrong(cuda, monkeypatch):
    monkeypatch.setattr(Transfer, "_hold", lambda *_: None)
    assert wrong_checksums(cuda, "consumer")
