"""Ways to provoke and to notice what goes wrong on CUDA. On other devices they do nothing."""

from contextlib import contextmanager, nullcontext

import torch

MILLISECOND = 2_000_000  # Clock cycles, roughly.


def new_stream(device):
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


def delay(device, milliseconds=20):
    """Holds up the current stream, and not the host."""
    if device.type == "cuda":
        torch.cuda._sleep(milliseconds * MILLISECOND)


def churn(like):
    """Overwrites whatever memory of this size the current stream's allocator and the pinned one take to be free."""
    if like.is_cuda:
        junk = [torch.full_like(like, 77) for _ in range(2)]
        junk += [torch.empty(like.shape, dtype=like.dtype, pin_memory=True).fill_(77) for _ in range(2)]


@contextmanager
def no_host_sync(device):
    """Any thread that makes the host wait for a stream gets an error."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")
