"""The training process's half of decode="device": packed crops cross in one copy, and four kernels decode them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dali_torch.batch.columns import describe
from dali_torch.batch.deferred import Target
from dali_torch.batch.memory import Allocate
from dali_torch.errors import CannotDecode
from dali_torch.formats.jpeg.dct import COSINES
from dali_torch.images.gpu import packing
from dali_torch.images.gpu.packing import (
    BLOCK_WORDS,
    BLOCKS,
    FILTER,
    PIXELS,
    START,
    TILES,
    WORDS,
    Packable,
    PackedCrops,
    pack_crops,
)
from dali_torch.images.window import Window
from dali_torch.native.jit import I64, U32
from dali_torch.storage.readahead import copy_ranges

# The tiles, block rows or pixels that one Triton program takes at once. Tiles differ in length, and all of a program's
# wait for the longest, so a program takes only one warp of them.
LANES = {"tiles": 32, "rows": 128, "pixels": 256}
_MOST_PROGRAMS = 128  # For one picture.
_MOST_PICTURES = 1 << 12  # In a group.
_HEAD_WORDS = COSINES.size + 8 * _MOST_PICTURES  # Room for the places too, and to align the blocks.
_CHECKS, _CHECKED_CALLS = 4, 3  # Several calls, since a bad sample has a call's work done again.
_one_workspace = threading.Lock()


class _Group(NamedTuple):
    staging: Tensor  # What is copied to the start of the workspace.
    sizes: I64
    blocks: int  # Where in the workspace the blocks of coefficients begin.


@dataclass(frozen=True)
class DeviceDecoder:
    """Turns `PackedCrops` into a uint8 batch on the device, and waits for the device only to check pixels."""

    shape: tuple[int, int, int]
    fill: int
    channels_last: bool

    def __call__(self, column: PackedCrops, device: torch.device) -> Tensor:
        words, sizes, expected = column
        groups = staged_groups(words, sizes, device.type == "cuda")
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        with _one_workspace:
            # Always of one size and allocated before `out`, so that torch reuses one cached block and never splits it.
            space = torch.empty(_HEAD_WORDS + packing.WORKSPACE_WORDS, dtype=torch.int32, device=device)
            out = torch.empty((len(words), *self.shape), dtype=torch.uint8, device=device, memory_format=layout)
            try:
                for group, rows in zip(groups, out.split([len(group.sizes) for group in groups]), strict=True):
                    self._decode(group, space, rows)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:  # Triton and its compilers raise all sorts.
                raise CannotDecode(
                    f"The GPU cannot run the kernels that decode pictures ({error}). That needs Triton, which needs a C"
                    " compiler and Python's headers. Install those, or pass decode='host'."
                ) from error
            del space
        _check(out, expected)
        return out

    def __str__(self) -> str:
        return describe(self.shape, torch.uint8)

    def _decode(self, group: _Group, space: Tensor, out: Tensor) -> None:
        from dali_torch.images.gpu import kernels

        (staging, sizes, blocks), (channels, height, width) = group, self.shape
        places, halves, total = space[COSINES.size :], space.view(torch.int16), int(sizes[:, BLOCKS].sum())
        space[: len(staging)].copy_(staging, non_blocking=True)

        def grid(work: int, lanes: str) -> tuple[int, int]:
            return min(-(-int(sizes[:, work].max()) // LANES[lanes]), _MOST_PROGRAMS), len(sizes)

        if total:
            coefficients = halves[2 * blocks : 2 * (blocks + total * BLOCK_WORDS)].zero_()
            kernels.read_coefficients[grid(TILES, "tiles")](space, halves, places, LANES["tiles"], num_warps=1)
            kernels.inverse_dct[(-(-8 * total // LANES["rows"]),)](coefficients, space, total, LANES["rows"])
            kernels.to_pixels[grid(PIXELS, "pixels")](space, halves, places, LANES["pixels"])
        launch = kernels.resize[-(-height * width // LANES["pixels"]), len(sizes)]
        launch(space, places, out, self.fill, height, width, channels, self.channels_last, LANES["pixels"])


def _check(out: Tensor, expected: list[U32 | None]) -> None:
    pairs = [(out[row].to("cpu", non_blocking=True), own) for row, own in enumerate(expected) if own is not None]
    if pairs and out.is_cuda:
        (copied := torch.cuda.Event()).record()
        copied.synchronize()
    for picture, pixels in pairs:
        if not np.array_equal(picture.flatten(1).numpy().T, pixels.view(np.uint8).reshape(-1, 4)[:, : len(picture)]):
            raise CannotDecode("The GPU's pixels differ from the host's. Please report this, with the GPU's name.")


class Packer:
    """A worker's way to the device's decoder. With decode="auto", its first pictures bring the host's pixels along."""

    def __init__(self, target: Target) -> None:
        self._channels_last, self._checked_calls = target.channels_last, _CHECKED_CALLS * (target.decode == "auto")

    def __call__(
        self, pictures: Packable, window: Window, fill: int, channels: int, allocate: Allocate
    ) -> tuple[PackedCrops, DeviceDecoder]:
        crops = pack_crops(pictures, window, fill, allocate, _CHECKS * (self._checked_calls > 0))
        self._checked_calls -= bool(crops.sizes[:, TILES].any())
        height, width = window.sizes[0].tolist()
        return crops, DeviceDecoder((channels, height, width), fill, self._channels_last)


def staged_groups(words: Tensor, sizes: I64, pin: bool) -> list[_Group]:
    starts = sizes[:, START] + words.shape[1] * np.arange(len(words))
    return [_staged(words, starts[rows], sizes[rows], pin) for rows in _groups(sizes)]


def _staged(words: Tensor, starts: I64, sizes: I64, pin: bool) -> _Group:
    """Gather a group's packed crops in one buffer, ready to be copied to the start of the workspace.

    The workspace holds, in turn: the cosines, the `places` that say where each picture's parts are, the packed crops,
    the blocks of coefficients, and the decoded pixels.
    """
    packs, sent = _laid_out(sizes[:, WORDS], COSINES.size + 6 * len(sizes))
    blocks, blocks_end = _laid_out(sizes[:, BLOCKS] * BLOCK_WORDS, -(-sent // BLOCK_WORDS) * BLOCK_WORDS)
    pixels = np.where(sizes[:, TILES], _laid_out(sizes[:, PIXELS], blocks_end)[0], packs)
    places = packs, packs + sizes[:, FILTER], sizes[:, TILES], blocks, pixels, sizes[:, PIXELS]
    staging = torch.empty(sent, dtype=torch.int32, pin_memory=pin)
    staging.numpy()[: packs[0]] = np.append(COSINES, np.stack(places, 1))
    source, target = (tensor.numpy().reshape(-1).view(np.uint8) for tensor in (words, staging))
    copy_ranges(source, 4 * starts, 4 * sizes[:, WORDS], target, 4 * packs)
    return _Group(staging, sizes, int(blocks[0]))


def _laid_out(lengths: I64, start: int) -> tuple[I64, int]:
    """Where each part begins, and where the last ends."""
    ends = start + lengths.cumsum()
    return ends - lengths, int(ends[-1])


def _groups(sizes: I64) -> Iterator[slice]:
    """As many pictures at a time as the workspace holds. Each fits alone."""
    needs, first = sizes[:, WORDS] + sizes[:, BLOCKS] * BLOCK_WORDS + sizes[:, PIXELS], 0
    while first < len(needs):
        count = int(np.searchsorted(needs[first : first + _MOST_PICTURES].cumsum(), packing.WORKSPACE_WORDS, "right"))
        assert count
        yield slice(first, first + count)
        first += count
