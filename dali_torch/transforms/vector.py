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


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * LANES)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0])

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


@intrinsic
def stream_channel(_: Any, out: Any, pixels: Any, at: Any, channel: Any, scale: Any, shift: Any) -> Any:
    """Store `value * scale + shift` for one channel of 16 packed pixels, past the caches. `out[at]` starts a line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = ir.VectorType(ir.FloatType(), LANES)
        packed = builder.load(address(context, builder, pixels, args[1], args[2], LANES, _INTS), align=4)
        bits = _splat(builder, builder.mul(args[3], args[3].type(8)))
        values = builder.sitofp(builder.and_(builder.lshr(packed, bits), ir.Constant(_INTS, [0xFF] * LANES)), floats)
        values = builder.fadd(builder.fmul(values, _splat(builder, args[4])), _splat(builder, args[5]))
        store = builder.store(values, address(context, builder, out, args[0], args[2], LANES, floats), align=4 * LANES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(out, pixels, types.int64, types.int32, types.float32, types.float32), emit


@intrinsic
def pack_rgb(_: Any, pixels: Any, to: Any, source: Any, at: Any, reverse: Any) -> Any:
    """Store 16 pixels of three bytes each as packed pixels."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triples, quads = ir.VectorType(ir.IntType(8), 3 * LANES), ir.VectorType(ir.IntType(32), 4 * LANES)
        loaded = builder.load(address(context, builder, source, args[2], args[3], 3 * LANES, triples), align=1)
        lanes = [3 * (byte // 4) + min(byte % 4, 2) for byte in range(4 * LANES)]
        packed = builder.bitcast(builder.shuffle_vector(loaded, loaded, ir.Constant(quads, lanes)), _INTS)
        packed = builder.select(args[4], _shuffle(builder, packed, packed, list(range(LANES))[::-1]), packed)
        builder.store(packed, address(context, builder, pixels, args[0], args[1], LANES, _INTS), align=4)
        return context.get_dummy_value()

    return types.void(pixels, types.int64, source, types.int64, types.boolean), emit
