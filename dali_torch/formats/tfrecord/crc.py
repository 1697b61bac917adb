"""CRC32C for kernels: the CPU's instruction where there is one, and tables elsewhere."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_torch.native.jit import U8, inline, load_le64
from dali_torch.native.numba_internals import cgutils, cpu_has

_POLYNOMIAL = np.uint32(0x82F63B78)
_ONES = np.uint64(0xFFFFFFFF)
_MASK_DELTA = np.uint64(0xA282EAD8)
_ZERO = np.uint64(0)
_BYTE = np.uint64(0xFF)
_STREAM = 512  # Bytes in each of three interleaved streams, which hide the instruction's three-cycle latency.


def _byte_table() -> NDArray[np.uint32]:
    states = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        states = (states >> 1) ^ ((states & 1) * _POLYNOMIAL)
    return states


def _after_zeros(states: NDArray[np.uint32], count: int) -> NDArray[np.uint32]:
    for _ in range(count):
        states = _BYTE_TABLE[states & 0xFF] ^ (states >> 8)
    return states


_BYTE_TABLE = _byte_table()
_WORD_TABLES = np.stack([_after_zeros(_BYTE_TABLE, 7 - byte) for byte in range(8)])
_STREAM_TABLES = _after_zeros(np.stack([np.arange(256, dtype=np.uint32) << 8 * byte for byte in range(4)]), _STREAM)


def _find_instruction() -> tuple[str, int] | None:
    """The LLVM intrinsic for the CPU that numba compiles for, and the bits of its state argument."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64") and cpu_has("crc32"):
        return "llvm.x86.sse42.crc32.64.64", 64
    if machine in ("aarch64", "arm64") and cpu_has("crc"):
        return "llvm.aarch64.crc32cx", 32
    return None


_INSTRUCTION = _find_instruction()


@intrinsic
def _step_by_instruction(_: Any, state: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        assert _INSTRUCTION is not None
        name, bits = _INSTRUCTION
        narrow, wide = ir.IntType(bits), ir.IntType(64)
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(narrow, [narrow, wide]), name)
        return builder.zext(builder.call(function, [builder.trunc(args[0], narrow), args[1]]), wide)

    return types.uint64(types.uint64, types.uint64), emit


@inline
def _step_by_table(state: np.uint64, word: np.uint64) -> np.uint64:
    word ^= state
    state = _ZERO
    for byte in range(8):
        state ^= _WORD_TABLES[byte, (word >> 8 * byte) & _BYTE]
    return state


# step(state, word): the state after eight more bytes.
_step: Any = _step_by_instruction if _INSTRUCTION else _step_by_table


@inline
def _skip_stream(state: np.uint64) -> np.uint64:
    """The state after a stream of zeros. The CRC is linear, so this joins streams that were summed apart."""
    skipped = _ZERO
    for byte in range(4):
        skipped ^= _STREAM_TABLES[byte, (state >> 8 * byte) & _BYTE]
    return skipped


@inline
def _mask(state: np.uint64) -> np.uint64:
    crc = state ^ _ONES
    return (((crc >> 15) | (crc << 17)) + _MASK_DELTA) & _ONES


@inline
def masked_crc_of_word(word: np.uint64) -> np.uint64:
    """TFRecord's masked CRC of eight bytes."""
    return _mask(_step(_ONES, word))


@inline
def masked_crc(data: U8, at: int, end: int) -> np.uint64:
    """TFRecord's masked CRC of `data[at:end]`. It loads whole words, so `end` must be at least 8."""
    state = _ONES
    while end - at >= 3 * _STREAM:
        second = third = _ZERO
        for word in range(at, at + _STREAM, 8):
            state = _step(state, load_le64(data, word))
            second = _step(second, load_le64(data, word + _STREAM))
            third = _step(third, load_le64(data, word + 2 * _STREAM))
        state = _skip_stream(_skip_stream(state) ^ second) ^ third
        at += 3 * _STREAM
    while end - at >= 8:
        state = _step(state, load_le64(data, at))
        at += 8
    if at < end:
        # Zeros leave a zero state alone, so the last bytes take one step as the top of a word.
        bits = 8 * (end - at)
        tail = load_le64(data, end - 8) >> (64 - bits)
        state = _step(_ZERO, (state ^ tail) << (64 - bits)) ^ (state >> bits)
    return _mask(state)
