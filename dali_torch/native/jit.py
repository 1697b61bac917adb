"""How byte-level loops are compiled, and the unaligned loads and stores that they use.

numba checks no bounds, so every kernel checks its own. `NUMBA_BOUNDSCHECK=1` turns numba's checks on for
fuzzing, and the loads and stores here obey it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_torch.native.code_cache import CodeCache
from dali_torch.native.numba_internals import HELPER_OPTIONS, KERNEL_OPTIONS, Kernel, Piece, cgutils, config

U8 = NDArray[np.uint8]
I16 = NDArray[np.int16]
I32 = NDArray[np.int32]
U32 = NDArray[np.uint32]
I64 = NDArray[np.int64]
U64 = NDArray[np.uint64]
F32 = NDArray[np.float32]
F64 = NDArray[np.float64]
Mask = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])


def _options(**options: Any) -> dict[str, Any]:
    return {"nopython": True, "error_model": "numpy", **options}


def kernel(function: Function) -> Function:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    if config.DISABLE_JIT:
        return function
    compiled = Kernel(function, targetoptions=_options(nogil=True, **KERNEL_OPTIONS))
    compiled.piece = Piece(function, targetoptions=_options(**HELPER_OPTIONS | {"_nrt": True}))
    compiled.keep_in(CodeCache(function))
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """A piece of a kernel, which LLVM always inlines and which cannot allocate.

    That compiles far quicker than numba's own inlining.
    """
    if config.DISABLE_JIT:
        return function
    return cast(Function, Piece(function, targetoptions=_options(forceinline=True, **HELPER_OPTIONS)))


def address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, count: int, pointee: Any) -> Any:
    """For intrinsics: a pointer to `count` items of a contiguous 1-D array, starting at `at`."""
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for index in (at, builder.add(at, at.type(count - 1))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [at]), pointee.as_pointer())


def _load(size: int, *, big_endian: bool) -> Any:
    @intrinsic
    def load(_: Any, data: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = address(context, builder, signature.args[0], args[0], args[1], size, ir.IntType(8 * size))
            word = builder.load(pointer, align=1)
            return builder.zext(builder.bswap(word) if big_endian else word, ir.IntType(64))

        return types.uint64(data, types.int64), emit

    return load


@intrinsic
def _store(_: Any, data: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], address(context, builder, data, args[0], args[1], 8, ir.IntType(64)), align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), emit


# load(data, at) -> uint64 and store(data, at, word), on a contiguous uint8 array.
load_le32 = _load(4, big_endian=False)
load_le64 = _load(8, big_endian=False)
load_be64 = _load(8, big_endian=True)
store_le64: Any = _store


@intrinsic
def _prefetch(_: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(args[0], pointer), flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


prefetch: Any = _prefetch  # prefetch(address): a hint that never faults.


@intrinsic
def _memcpy(_: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def pointer(array: int, at: Any) -> Any:
            return address(context, builder, signature.args[array], args[array], at, 1, ir.IntType(8))

        if context.enable_boundscheck:
            for array in (0, 2):
                pointer(array, builder.add(args[array + 1], builder.sub(args[4], args[4].type(1))))
        cgutils.raw_memcpy(builder, pointer(0, args[1]), pointer(2, args[3]), args[4], 1)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.int64), emit


copy_bytes: Any = _memcpy  # copy_bytes(target, to, source, at, size), for a size above zero.


@intrinsic
def _borrowed(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = context.make_array(array)(context, builder, args[0])
        fields.meminfo = fields.meminfo.type(None)
        return fields._getvalue()

    return array(array), emit


# borrowed(array): the same array without reference counting. Use it on a kernel's arguments, which its caller holds.
borrowed: Any = _borrowed
