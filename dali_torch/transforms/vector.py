"""A vector of 16 int32s for numba kernels: four RGBX pixels. LLVM maps it to whatever SIMD the CPU has."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, register_model

from dali_torch.jit import address
from dali_torch.transforms.window import WEIGHT_BITS

intrinsic: Any = extending.intrinsic

LANES = 16
_INTS = ir.VectorType(ir.IntType(32), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="dali_torch.vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _INTS)


_vector = _Vector()


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_INTS, lanes))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(_INTS, None), args[0], ir.IntType(32)(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return _vector(types.int32), emit


@intrinsic
def load_ints(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, data, args[0], args[1], LANES, _INTS), align=4)

    return _vector(data, types.int64), emit


@intrinsic
def load_bytes(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(address(context, builder, data, args[0], args[1], LANES, _BYTES), align=1)
        return builder.zext(loaded, _INTS)

    return _vector(data, types.int64), emit


@intrinsic
def store_bytes(_: Any, data: Any, at: Any, vector: Any) -> Any:
    """Round weighted sums to the nearest of 0 to 255, and store."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half, bits = (ir.Constant(_INTS, [value] * LANES) for value in (1 << WEIGHT_BITS - 1, WEIGHT_BITS))
        whole = builder.ashr(builder.add(args[2], half), bits)
        for beyond, bound in (("<", 0), (">", 255)):
            limit = ir.Constant(_INTS, [bound] * LANES)
            whole = builder.select(builder.icmp_signed(beyond, whole, limit), limit, whole)
        pointer = address(context, builder, data, args[0], args[1], LANES, _BYTES)
        builder.store(builder.trunc(whole, _BYTES), pointer, align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, _vector), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, total: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(builder.mul(args[0], args[1]), args[2])

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def add_pairs(_: Any, left: Any, right: Any) -> Any:
    """Of the eight pixels of two vectors, the four sums of neighbours."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even, odd = ([8 * (lane // 4) + lane % 4 + shift for lane in range(LANES)] for shift in (0, 4))
        return builder.add(_shuffle(builder, args[0], args[1], even), _shuffle(builder, args[0], args[1], odd))

    return _vector(_vector, _vector), emit
