"""The training process's half of decode="device": a load's cuts cross in one copy, and four kernels make pictures."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from dali_torch.jit import I64
from dali_torch.storage.readahead import copy_ranges
from dali_torch.transforms import cuts
from dali_torch.transforms.cuts import BLOCK_WORDS, BLOCKS, FILTER, PIXELS, START, TILES, WORDS, Cuts

# Each kernel's lanes a program. Tiles differ in length, so those that wait for one another are one warp's.
LANES = {"tiles": 32, "rows": 128, "pixels": 256}
_MOST_PROGRAMS = 128  # For one picture.
_MOST_PICTURES = 1 << 12  # In a group.
_HEAD_WORDS = 64 + 8 * _MOST_PICTURES  # Room for the cosines and the places, and to align the blocks.


@dataclass(frozen=True)
class DeviceDecoder:
    """The `Source` of `Cuts`. It never waits for the device."""

    shape: tuple[int, int, int]
    fill: int
    channels_last: bool

    def __call__(self, column: Cuts, device: torch.device) -> Tensor:
        words, sizes = column
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Always of one size, and taken first, so that torch's allocator has it ready and carves nothing out of it.
        space = torch.empty(_HEAD_WORDS + cuts.WORKSPACE_WORDS, dtype=torch.int32, device=device)
        out = torch.empty((len(words), *self.shape), dtype=torch.uint8, device=device, memory_format=layout)
        starts = sizes[:, START] + words.shape[1] * np.arange(len(words))
        try:
            from dali_torch.transforms import gpu_kernels

            for rows in _groups(sizes):
                self._decode(gpu_kernels, words, starts[rows], sizes[rows], space, out[rows])
        except (ImportError, OSError, RuntimeError) as error:
            if isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
                raise
            raise RuntimeError(
                f"decode='device' could not run its kernels ({error}). It needs Triton, which needs a C compiler and"
                " Python's headers. Install those, or pass decode='host'."
            ) from error
        return out

    def _decode(self, kernels: ModuleType, words: Tensor, starts: I64, sizes: I64, space: Tensor, out: Tensor) -> None:
        """`space` takes, in turn: the cosines, the places, the cuts, the blocks and the pixels."""
        count, (channels, height, width) = len(sizes), self.shape
        packs, sent = _laid_out(sizes[:, WORDS], 64 + 6 * count)
        blocks, blocks_end = _laid_out(sizes[:, BLOCKS] * BLOCK_WORDS, -(-sent // BLOCK_WORDS) * BLOCK_WORDS)
        pixels = np.where(sizes[:, TILES], _laid_out(sizes[:, PIXELS], blocks_end)[0], packs)
        columns = packs, packs + sizes[:, FILTER], sizes[:, TILES], blocks, pixels, sizes[:, PIXELS]

        staging = torch.empty(sent, dtype=torch.int32, pin_memory=space.is_cuda)
        staging.numpy()[: packs[0]] = np.append(kernels.COSINES, np.stack(columns, 1))
        source, target = (each.numpy().reshape(-1).view(np.uint8) for each in (words, staging))
        copy_ranges(source, 4 * starts, 4 * sizes[:, WORDS], target, 4 * packs)
        space[:sent].copy_(staging, non_blocking=True)

        def grid(most: int, lanes: str) -> tuple[int, int]:
            return min(-(-int(most) // LANES[lanes]), _MOST_PROGRAMS), count

        places, halves = space[64:], space.view(torch.int16)
        if total := int(sizes[:, BLOCKS].sum()):
            coefficients = halves[2 * blocks[0] : 2 * blocks_end].zero_()
            launch = kernels.read_coefficients[grid(sizes[:, TILES].max(), "tiles")]
            launch(space, halves, places, LANES["tiles"], num_warps=1)
            kernels.inverse_dct[(-(-8 * total // LANES["rows"]),)](coefficients, space, total, LANES["rows"])
            kernels.to_pixels[grid(sizes[:, PIXELS].max(), "pixels")](space, halves, places, LANES["pixels"])
        launch = kernels.resize[-(-height * width // LANES["pixels"]), count]
        launch(space, places, out, self.fill, height, width, channels, self.channels_last, LANES["pixels"])


def _laid_out(lengths: I64, start: int) -> tuple[I64, int]:
    """Where each part begins, and where the last ends."""
    ends = start + lengths.cumsum()
    return ends - lengths, int(ends[-1])


def _groups(sizes: I64) -> Iterator[slice]:
    """As many pictures at a time as the workspace holds. Each fits alone."""
    needs, first = sizes[:, WORDS] + sizes[:, BLOCKS] * BLOCK_WORDS + sizes[:, PIXELS], 0
    while first < len(needs):
        count = int(np.searchsorted(needs[first : first + _MOST_PICTURES].cumsum(), cuts.WORKSPACE_WORDS, "right"))
        assert count
        yield slice(first, first + count)
        first += count
